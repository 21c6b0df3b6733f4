"""Finds the SQL type that holds all the Python values of a column, and converts them to it.

Arrow would choose the type by the first value, and cut the others to fit it.
"""

from __future__ import annotations

import ipaddress
import math
import sys
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from psycopg.adapt import PyFormat, Transformer
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

from madgpu.client.loading.dataset import bad_data, finer_than_microseconds, no_sql_type

Convert = Callable[[Any], Any]

# A class comes before the one that it inherits from.
_SQL_TYPES: list[tuple[type | tuple[type, ...], str]] = [
    (bool, "boolean"),
    (int, "bigint"),
    (float, "double precision"),
    (Decimal, "numeric"),
    ((str, Range, Multirange), "text"),
    ((bytes, bytearray, memoryview), "bytea"),
    (datetime, "timestamp"),
    (date, "date"),
    (time, "time"),
    (timedelta, "interval"),
    (UUID, "uuid"),
    ((ipaddress.IPv4Address, ipaddress.IPv6Address), "inet"),
    ((ipaddress.IPv4Network, ipaddress.IPv6Network), "cidr"),
]
_NUMBERS = {"bigint", "double precision", "numeric"}
_FLOATS = (float, np.floating)


def with_nulls(cells: Sequence[Any], *, nan_is_null: bool) -> list[Any]:
    """The cells, with None for each marker of a missing value.

    NaN is such a marker in pandas, and wherever it is the only float among other values.
    """
    pandas = sys.modules.get("pandas")
    markers = {type(np.ma.masked), *((type(pandas.NA), type(pandas.NaT)) if pandas else ())}
    types = set(map(type, cells))
    if types & markers:
        cells = [None if type(cell) in markers else cell for cell in cells]
    if any(issubclass(each, _FLOATS) for each in types):
        others = [None if isinstance(cell, _FLOATS) and cell != cell else cell for cell in cells]
        left = set(map(type, others)) - {type(None)}
        if nan_is_null or (left and not any(issubclass(each, _FLOATS) for each in left)):
            return others
    return list(cells)


def plain_value(name: str, value: Any) -> Any:
    """Convert a value of NumPy or pandas to the corresponding built-in type."""
    if isinstance(value, (np.datetime64, np.timedelta64)):
        if np.isnat(value):
            return None
        if not isinstance(value.item(), (date, timedelta)):
            value = _in_microseconds(name, value)
        return value.item()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (datetime, timedelta)):
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            raise finer_than_microseconds(name)
        for method in ("to_pydatetime", "to_pytimedelta"):
            if hasattr(value, method):
                return getattr(value, method)()
    return value


def common_type(name: str, values: Sequence[Any]) -> tuple[str, Convert]:
    """Return the SQL type that holds all the values, and their converter. No value may be None."""
    examples = _example_of_each_type(name, values)
    types = set(examples)
    if types and types <= _NUMBERS:
        return _number_type(types, values)
    if types == {"date", "timestamp"}:
        return "timestamp", lambda v: v if isinstance(v, datetime) else datetime.combine(v, time())
    if len(types) > 1:
        first, second, *_ = (f"{repr(v)[:80]} is {kind}" for kind, v in examples.items())
        is_zones = bool(types & {"timestamptz", "timetz"})
        remedy = "give all of them a time zone, or none" if is_zones else "convert them to one type"
        raise bad_data(f'column "{name}" has no single SQL type: {first}, and {second}; {remedy}')
    sql_type = next(iter(types), "text")
    return sql_type, _as_text if sql_type == "text" else lambda value: value


def _example_of_each_type(name: str, values: Sequence[Any]) -> dict[str, Any]:
    by_class = {(type(v), getattr(v, "tzinfo", None) is not None): v for v in values}
    examples = {}
    for (kind, has_zone), value in by_class.items():
        sql_type = next((each for classes, each in _SQL_TYPES if issubclass(kind, classes)), None)
        if sql_type is None:
            raise no_sql_type(name, kind.__name__)
        examples[sql_type + "tz" if has_zone else sql_type] = value
    return examples


def _number_type(types: set[str], values: Sequence[Any]) -> tuple[str, Convert]:
    integers = [value for value in values if isinstance(value, int)]
    if types == {"bigint"} and min(integers) >= -(2**63) and max(integers) < 2**63:
        return "bigint", int
    if types - {"bigint"} == {"double precision"} and all(map(_is_double, integers)):
        return "double precision", float
    return "numeric", lambda value: Decimal(repr(value) if isinstance(value, float) else value)


def _is_double(integer: int) -> bool:
    return abs(integer) <= sys.float_info.max and math.trunc(float(integer)) == integer


def _as_text(value: Any) -> str:
    """A range does not say which of SQL's range types it has, so it is written as SQL's text."""
    if isinstance(value, str):
        return value
    return bytes(Transformer().get_dumper(value, PyFormat.TEXT).dump(value) or b"").decode()


def _in_microseconds(name: str, value: Any) -> Any:
    """NumPy gives a plain number for a time that Python's own types cannot hold."""
    if np.datetime_data(value.dtype)[0] not in ("ns", "ps", "fs", "as"):
        raise bad_data(f'column "{name}" has {value!r}, which is out of range; check its unit')
    microseconds = value.astype(f"{value.dtype.kind}8[us]")
    if microseconds != value:
        raise finer_than_microseconds(name)
    return microseconds
