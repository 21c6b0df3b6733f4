"""Converts Python values to the arguments of predict_class and the other one-row functions."""

from __future__ import annotations

import datetime
import decimal
import sys
from typing import Any

from madgpu.client import exact_json
from madgpu.common.errors import MadgpuError

_MICROSECOND = datetime.timedelta(microseconds=1)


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
        if not abs(float(value)) <= sys.float_info.max:
            return None
        return float(value) if decimal.Decimal(repr(float(value))) == value else value
    if isinstance(value, (bytes, bytearray, memoryview)):
        return f"\\x{value.hex()}"
    if isinstance(value, datetime.timedelta):
        return f"{decimal.Decimal(value // _MICROSECOND).scaleb(-6):f} seconds"
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return value if value is None or isinstance(value, (int, str)) else str(value)


def as_json(row: Any) -> str:
    if isinstance(row, (str, bytes)):
        # It is a pretrained model's text or picture.
        return exact_json.dumps(_plain(row))
    if not hasattr(row, "items") or hasattr(row, "columns"):
        raise MadgpuError(
            f"a row is a dict or a Series, not a {type(row).__name__}; predict takes many rows"
        )
    # A Series may have a name twice. Both are sent, and refused if the model needs that name.
    pairs = (exact_json.dumps({str(name): _plain(value)})[1:-1] for name, value in row.items())
    return f"{{{', '.join(pairs)}}}"


def class_text(value: Any) -> str | None:
    """Return a class's name as SQL writes it, such as "true" for True and "1" for 1.0."""
    plain = _plain(value)
    if isinstance(plain, float) and plain.is_integer():
        plain = int(plain)
    return plain if plain is None or isinstance(plain, str) else exact_json.dumps(plain)
