"""Writes an Arrow table as literals of the result's row type, a column at a time.

No literal depends on a setting of the process that reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from madgpu.worker.workloads.function.fields import (
    JSON,
    NUMBER_KINDS,
    NUMERIC,
    OTHER,
    TEXT,
    VECTOR,
    Field,
)
from madgpu.worker.workloads.function.records import FIXED, INTERVAL, offsets_of
from madgpu.worker.workloads.function.results import naming

_SLICE_BYTES, _SLICE_ROWS = 2**20, 16_384
_HOUR = 3600 * 10**6
_DAY = 24 * _HOUR
_JULIAN_1970 = 2_440_588
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
_STRINGS = (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
_BYTES = (
    *(pa.types.is_binary, pa.types.is_large_binary),
    *(pa.types.is_binary_view, pa.types.is_fixed_size_binary),
)
_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)

Test = Callable[[pa.DataType], bool]


def _is(values: pa.Array, tests: Sequence[Test]) -> bool:
    return any(test(values.type) for test in tests)


def _require(values: pa.Array, *tests: Test) -> None:
    if not _is(values, tests):
        raise TypeError(f"it has the type {values.type}")


def _joined(*parts: Any) -> pa.Array:
    """It is NULL where any part is."""
    return pc.binary_join_element_wise(*parts, "")


def _bytes_of(texts: pa.Array) -> bytes:
    """The texts' bytes, one after the other."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, texts.offset * 4)
    return bytes(data[bounds[0] : bounds[-1]] if data else b"")


def _may_have(texts: pa.Array, part: bytes) -> bool:
    """This is many times faster than a search in each text."""
    return bool(len(texts)) and part in _bytes_of(texts)


def _text(numbers: Any, like: pa.Array) -> pa.Array:
    """NumPy's numbers as text, with the NULLs of `like`."""
    return pa.array(numbers, mask=like.is_null().to_numpy(zero_copy_only=False)).cast(pa.string())


def _booleans(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_boolean, *_NUMBERS, *_STRINGS)
    if _is(values, _NUMBERS) and not pc.all(pc.is_in(values.drop_null(), pa.array([0, 1]))).as_py():
        raise ValueError("it has numbers other than 0 and 1")
    return pc.if_else(values.cast(pa.bool_()), "t", "f")


def _integers(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_boolean, *_NUMBERS, *_STRINGS)
    return values.cast(FIXED[kind][1]).cast(pa.string())


def _floats(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_boolean, *_NUMBERS, *_STRINGS)
    rounded = values.cast(FIXED[kind][1], safe=False)
    texts = rounded.cast(pa.string())
    if kind == "float8":
        return texts
    if values.type != rounded.type:
        was_finite = pc.is_finite(values.cast(pa.float64(), safe=False))
        if pc.any(pc.and_(was_finite, pc.is_inf(rounded))).as_py():
            raise OverflowError("it is too large")
    # Greenplum 6 reads a real as a double and then rounds it. That is wrong for this one value.
    if _may_have(texts, b"7.038531e-26"):
        texts = pc.replace_substring(texts, "7.038531e-26", "7.0385307e-26")
    return texts


def _numerics(values: pa.Array, kind: str) -> pa.Array:
    _require(values, *_NUMBERS)
    return values.cast(pa.string())


def _strings(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_boolean, pa.types.is_temporal, *_NUMBERS)
    return values.cast(pa.string())


def _bytes(values: pa.Array, kind: str) -> pa.Array:
    _require(values, *_BYTES)
    return pa.array([None if each is None else f"\\x{each.hex()}" for each in values.to_pylist()])


def _with_infinities(texts: pa.Array, numbers: pa.Array) -> pa.Array:
    bounds = np.iinfo(numbers.type.to_pandas_dtype())
    for bound, word in ((bounds.min, "-infinity"), (bounds.max, "infinity")):
        if pc.any(is_bound := pc.equal(numbers, bound)).as_py():
            texts = pc.if_else(is_bound, word, texts)
    return texts


def _dates(values: pa.Array, kind: str) -> pa.Array:
    """A Julian day covers every date that PostgreSQL has, also those before the year 1."""
    _require(values, pa.types.is_date, pa.types.is_timestamp)
    if pa.types.is_timestamp(values.type):
        values = pc.local_timestamp(values)
        if pc.any(pc.not_equal(values, pc.floor_temporal(values, unit="day"))).as_py():
            raise ValueError("it has a time of day")
    days = values.cast(pa.date32()).cast(pa.int32())
    julian = pc.add(days.cast(pa.int64()), _JULIAN_1970).cast(pa.string())
    return _with_infinities(_joined("J", julian), days)


def _times(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_time)
    times = values.cast(pa.time64("us"))
    return pc.if_else(pc.equal(times.cast(pa.int64()), _DAY), "24:00", times.cast(pa.string()))


def _timestamps(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_timestamp, pa.types.is_date)
    has_zone = bool(getattr(values.type, "tz", None))
    if has_zone != (kind == "timestamptz"):
        raise ValueError("it has a time zone" if has_zone else "it has no time zone")
    numbers = values.cast(FIXED[kind][1]).cast(pa.int64())
    days, within = np.divmod(numbers.fill_null(0).to_numpy(), _DAY)
    time = pa.array(within, pa.time64("us")).cast(pa.string())
    texts = _joined("J", _text(days + _JULIAN_1970, values), " ", time, "+00" if has_zone else "")
    return _with_infinities(texts, numbers)


def _towards_zero(numbers: Any, unit: int) -> tuple[Any, Any]:
    rest = np.fmod(numbers, unit)
    return (numbers - rest) // unit, rest


def _intervals(values: pa.Array, kind: str) -> pa.Array:
    _require(values, pa.types.is_duration, pa.types.is_interval)
    if pa.types.is_duration(values.type):
        total = values.cast(pa.duration("us")).cast(pa.int64()).fill_null(0).to_numpy()
        months, (days, microseconds) = np.zeros_like(total), _towards_zero(total, _DAY)
    else:
        parts = np.frombuffer(values.buffers()[1], INTERVAL, len(values), values.offset * 16)
        months, days = parts["months"], parts["days"]
        microseconds, _ = _towards_zero(parts["nanoseconds"], 1000)
    hours, rest = _towards_zero(microseconds, _HOUR)
    month, day, hour, second = (_text(n, values) for n in (months, days, hours, rest / 10**6))
    return _joined("P", month, "M", day, "DT", hour, "H", second, "S")


def _vectors(values: pa.Array, kind: str) -> pa.Array:
    _require(values, *_LISTS)
    return _joined("[", _listed(values, _scalars(values.flatten(), "float4")), "]")


_WRITERS: dict[str, Callable[[pa.Array, str], pa.Array]] = {
    **dict.fromkeys(("int2", "int4", "int8"), _integers),
    **dict.fromkeys(("float4", "float8"), _floats),
    **dict.fromkeys(("timestamp", "timestamptz"), _timestamps),
    **dict.fromkeys((TEXT, JSON, OTHER), _strings),
    "bool": _booleans,
    "bytea": _bytes,
    "date": _dates,
    "time": _times,
    "interval": _intervals,
    NUMERIC: _numerics,
    VECTOR: _vectors,
}


def _unwrapped(values: pa.Array) -> pa.Array:
    if values.type == pa.uuid():
        return pa.array([each and str(each) for each in values.to_pylist()], pa.string())
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def _scalars(values: pa.Array, kind: str) -> pa.Array:
    values = _unwrapped(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    if kind in NUMBER_KINDS or not _is(values, _STRINGS):
        return _WRITERS[kind](values, kind)
    if kind == "bytea":
        return _bytes(values.cast(pa.binary()), kind)
    # The server reads a string as it would read a constant of the column's type.
    texts = values.cast(pa.string())
    if _may_have(texts, b"\0") and pc.any(pc.match_substring(texts, "\0")).as_py():
        raise ValueError("it has a zero character, which PostgreSQL cannot store in text")
    return texts


def _quoted(texts: pa.Array) -> pa.Array:
    """The rule is the same in a row's literal and in an array's."""
    for special in '\\"':
        if _may_have(texts, special.encode()):
            texts = pc.replace_substring(texts, special, f"\\{special}")
    return _joined('"', texts, '"')


def _listed(lists: pa.Array, elements: pa.Array) -> pa.Array:
    """Joins each list's elements with commas."""
    offsets = offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())
    texts = pa.ListArray.from_arrays(offsets, elements.fill_null("NULL"), mask=lists.is_null())
    return pc.binary_join(texts, ",")


def _arrays(values: pa.Array, kind: str) -> pa.Array:
    values = _unwrapped(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    _require(values, *_LISTS)
    inner = _unwrapped(values.flatten())
    if _is(inner, _LISTS) and kind != VECTOR:
        elements = _arrays(inner, kind)
    else:
        elements = _scalars(inner, kind)
        elements = elements if kind in NUMBER_KINDS else _quoted(elements)
    return _joined("{", _listed(values, elements), "}")


def _column(values: pa.Array, field: Field) -> pa.Array:
    with naming(field):
        texts = (_arrays if field.is_array else _scalars)(values, field.kind)
    return texts if field.kind in NUMBER_KINDS and not field.is_array else _quoted(texts)


def row_literals(table: pa.Table, fields: Sequence[Field]) -> Iterator[bytes]:
    """Yields the literals in pieces of a bounded size. A zero byte follows each literal."""
    rows = table.num_rows * _SLICE_BYTES // max(1, table.nbytes)
    for batch in table.to_batches(min(max(1, rows), _SLICE_ROWS)):
        if batch.num_rows:
            columns = map(_column, batch.columns, fields)
            inner = pc.binary_join_element_wise(*columns, ",", null_handling="replace")
            yield _bytes_of(_joined("(", inner, ")\0"))
