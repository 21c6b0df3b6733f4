"""Python's values as the arguments of predict_class and its kin."""

from __future__ import annotations

import datetime
import decimal
import json
import sys
from typing import Any

from madgpu.errors import MadgpuError


def _plain(value: Any) -> Any:
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if hasattr(value, "items"):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        # In nanoseconds, a time would become a plain number.
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(value.dtype.kind)
        return _plain((value.astype(unit) if unit else value).tolist())
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, (float, decimal.Decimal)):
        # JSON has neither NaN nor infinity, and both count as missing.
        return float(value) if abs(float(value)) <= sys.float_info.max else None
    if isinstance(value, (bytes, bytearray, memoryview)):
        return f"\\x{value.hex()}"
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f} seconds"
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return value if value is None or isinstance(value, (int, str)) else str(value)


def as_json(row: Any) -> str:
    if not hasattr(row, "items") or hasattr(row, "columns"):
        raise MadgpuError(
            f"a row is a dict or a Series, not a {type(row).__name__}; predict takes many rows"
        )
    return json.dumps(_plain(row), ensure_ascii=False)


def class_text(value: Any) -> str | None:
    """As SQL spells it."""
    plain = _plain(value)
    if isinstance(plain, float) and plain.is_integer():
        plain = int(plain)
    return plain if plain is None or isinstance(plain, str) else json.dumps(plain)
