"""Reads and writes JSON without losing digits, as the standard library would by default."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from madgpu.client.exact_numbers import float_or_decimal


def loads(text: str | bytes) -> Any:
    """A number that has too many digits for a float becomes a Decimal."""
    return json.loads(text, parse_float=float_or_decimal)


def dumps(value: Any, default: Callable[[Any], Any] | None = None, *, ascii: bool = False) -> str:
    """Work like json.dumps, but write a Decimal as a number, and refuse NaN and non-text keys."""

    def written(item: Any) -> str:
        if isinstance(item, Mapping):
            return "{" + ", ".join(f"{key(name)}: {written(item[name])}" for name in item) + "}"
        if isinstance(item, (list, tuple)):
            return "[" + ", ".join(map(written, item)) + "]"
        if isinstance(item, Decimal):
            return str(item) if item.is_finite() else scalar(float(item))
        if default is None or item is None or isinstance(item, (str, int, float)):
            return scalar(item)
        return written(default(item))

    def key(name: object) -> str:
        if not isinstance(name, str):
            raise TypeError(f"the key {name!r} is not text")
        return scalar(name)

    scalar = json.JSONEncoder(ensure_ascii=ascii, allow_nan=False).encode
    return written(value)
