"""Reads and writes JSON without losing digits, as the standard library would by default."""

from __future__ import annotations

import json
from typing import Any

from madgpu.client.exact_numbers import float_or_decimal
from madgpu.common.exact_json_text import dumps

__all__ = ["dumps", "loads"]


def loads(text: str | bytes) -> Any:
    """A number that has too many digits for a float becomes a Decimal."""
    return json.loads(text, parse_float=float_or_decimal)
