"""Writes JSON without losing a Decimal's digits, which the standard library cannot do."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any


def dumps(
    value: Any,
    default: Callable[[Any], Any] | None = None,
    *,
    ascii: bool = False,
    text_keys_only: bool = True,
) -> str:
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
        if isinstance(name, str):
            return scalar(name)
        if text_keys_only or not (name is None or isinstance(name, (int, float))):
            raise TypeError(f"the key {name!r} is not text")
        return scalar(scalar(name))

    scalar = json.JSONEncoder(ensure_ascii=ascii, allow_nan=False).encode
    return written(value)
