"""Reads records in PostgreSQL's binary format into Arrow arrays, a column at a time.

A record is the number of its columns, and then each column's type, length and bytes. The arrays
that come out are in the stored form, whose type depends on the field alone: a numeric is its text,
and an array is its dimensions and a flat list of its values. `column_types.py` makes the rest.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import quote
from madgpu.worker.workloads.function.fields import BINARY_KINDS, VECTOR, Field

Positions = NDArray[np.int64]

INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
# For each kind of a fixed width: its bytes as NumPy reads them, and its Arrow type.
FIXED: dict[str, tuple[Any, pa.DataType]] = {
    "bool": ("?", pa.bool_()),
    "int2": (">i2", pa.int16()),
    "int4": (">i4", pa.int32()),
    "int8": (">i8", pa.int64()),
    "float4": (">f4", pa.float32()),
    "float8": (">f8", pa.float64()),
    "date": (">i4", pa.date32()),
    "time": (">i8", pa.time64("us")),
    "timestamp": (">i8", pa.timestamp("us")),
    "timestamptz": (">i8", pa.timestamp("us", "UTC")),
    "interval": (">i8,>i4,>i4", pa.month_day_nano_interval()),
}
# PostgreSQL counts from the year 2000, and Arrow from 1970.
_DAYS = 10_957
_EPOCHS = {
    "date": _DAYS,
    "timestamp": _DAYS * 86_400 * 10**6,
    "timestamptz": _DAYS * 86_400 * 10**6,
}
# A NULL at the end of the data is read as if it had a value of the greatest fixed width.
_PADDING = bytes(16)


def _element_kind(field: Field) -> str:
    return "float4" if field.kind == VECTOR else field.kind


def stored_type(field: Field) -> pa.DataType:
    kind = _element_kind(field)
    value = FIXED[kind][1] if kind in FIXED else pa.binary() if kind == "bytea" else pa.string()
    if field.is_array or field.kind == VECTOR:
        return pa.struct([("dimensions", pa.list_(pa.int32())), ("values", pa.list_(value))])
    return value


def _too_large(field: Field, value: str) -> MadgpuError:
    return MadgpuError(
        f"column {quote(field.name)} has {value}, which Arrow cannot hold; cast the column to text "
        'in a view, or leave it out with the option "columns"',
        BAD_DATA,
    )


def _since_1970(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    """An infinite time is the highest or the lowest integer, in Arrow as in PostgreSQL."""
    bounds, shift = np.iinfo(values.dtype), _EPOCHS[field.kind]
    is_finite = (values != bounds.min) & (values != bounds.max)
    if (is_finite & (values >= bounds.max - shift)).any():
        raise _too_large(field, "a time after the year 294246")
    return np.where(is_finite, values + shift, values)


def _intervals(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    microseconds, days, months = (values[name] for name in ("f0", "f1", "f2"))
    most = np.iinfo(np.int64).max // 1000
    if ((microseconds > most) | (microseconds < -most)).any():
        raise _too_large(field, "an interval that is infinite or has over 2,562,047 hours")
    intervals = np.empty(len(values), INTERVAL)
    intervals["months"], intervals["days"] = months, days
    intervals["nanoseconds"] = microseconds * 1000
    return intervals


def offsets_of(counts: NDArray[Any] | Sequence[int]) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), pa.int32())


def _flat(nested: Any) -> tuple[list[int], list[str | None]]:
    """The dimensions and the values of an array that came as JSON."""
    dimensions, values = [], [nested] if nested else []
    while values and isinstance(values[0], list):
        dimensions.append(len(values[0]))
        values = [value for inner in values for value in inner]
    return dimensions, values


class Records:
    def __init__(self, data: bytes) -> None:
        self._data = data + _PADDING
        self._integers = self._at_every_byte(">i4")

    def _at_every_byte(self, layout: Any) -> NDArray[Any]:
        count = len(self._data) - np.dtype(layout).itemsize + 1
        return np.ndarray((count,), layout, self._data, strides=(1,))

    def columns(self, starts: Positions, fields: Sequence[Field]) -> list[pa.Array]:
        """The columns of the records that start at these positions."""
        columns, position = [], starts + 4
        for field in fields:
            lengths = self._integers[position + 4].astype(np.int64)
            position = position + 8
            read = self._arrays if field.is_array or field.kind == VECTOR else self._values
            columns.append(read(field, position, lengths))
            position += np.maximum(lengths, 0)
        return columns

    def binary(self, starts: Positions, lengths: Positions) -> pa.Array:
        """A negative length stands for NULL."""
        if not len(starts):
            return pa.array([], pa.binary())
        # An array of both the values and the gaps between them needs no copy of the data.
        bounds = np.column_stack([starts, starts + np.maximum(lengths, 0)]).astype(np.int32)
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self._data)]
        with_gaps = pa.Array.from_buffers(pa.binary(), bounds.size - 1, buffers)
        with_gaps.validate(full=True)
        return with_gaps.take(pa.array(np.arange(0, bounds.size, 2), mask=lengths < 0))

    def _values(self, field: Field, starts: Positions, lengths: Positions) -> pa.Array:
        kind = _element_kind(field)
        if kind not in FIXED:
            values = self.binary(starts, lengths)
            return values if kind == "bytea" else values.cast(pa.string())
        layout, arrow_type = FIXED[kind]
        numbers = self._at_every_byte(layout)[starts].astype(np.dtype(layout).newbyteorder("="))
        is_null, validity = lengths < 0, None
        if is_null.any():
            numbers[is_null] = 0
            validity = pa.py_buffer(np.packbits(~is_null, bitorder="little"))
        if kind in _EPOCHS:
            numbers = _since_1970(field, numbers)
        elif kind == "interval":
            numbers = _intervals(field, numbers)
        elif kind == "bool":
            numbers = np.packbits(numbers, bitorder="little")
        return pa.Array.from_buffers(arrow_type, len(starts), [validity, pa.py_buffer(numbers)])

    def _arrays(self, field: Field, starts: Positions, lengths: Positions) -> pa.Array:
        if _element_kind(field) not in BINARY_KINDS:
            texts = self.binary(starts, lengths).to_pylist()
            flat = [None if text is None else _flat(json.loads(text)) for text in texts]
            return pa.array(flat, stored_type(field))
        # An array is the number of its dimensions, a flag, its type, each dimension's size and
        # lower bound, and then each element's length and bytes.
        ranks = np.where(lengths < 0, 0, self._integers[starts]).astype(np.int64)
        has = np.arange(min(ranks.max(initial=0), 6)) < ranks[:, None]
        places = np.where(has, starts[:, None] + 12 + 8 * np.arange(has.shape[1]), 0)
        sizes = np.where(has, self._integers[places], 1).astype(np.int64)
        counts = sizes.prod(axis=1) * (ranks > 0)
        firsts = starts + 12 + 8 * ranks
        elements = self._elements(field, firsts, counts, starts + lengths - firsts)
        parts = [
            pa.ListArray.from_arrays(offsets_of(ranks), pa.array(sizes[has], pa.int32())),
            pa.ListArray.from_arrays(offsets_of(counts), self._values(field, *elements)),
        ]
        return pa.StructArray.from_arrays(
            parts, fields=list(stored_type(field)), mask=pa.array(lengths < 0)
        )

    def _elements(
        self, field: Field, firsts: Positions, counts: Positions, sizes: Positions
    ) -> tuple[Positions, Positions]:
        """The starts and the lengths of all the arrays' elements."""
        if (kind := _element_kind(field)) in FIXED:
            width = np.dtype(FIXED[kind][0]).itemsize
            if ((counts == 0) | (sizes == counts * (4 + width))).all():
                # No element is NULL, so they lie at even distances.
                bases = firsts + 4 - (np.cumsum(counts) - counts) * (4 + width)
                starts = np.repeat(bases, counts) + np.arange(counts.sum()) * (4 + width)
                return starts, np.broadcast_to(width, starts.shape)
        found = []
        for position, count in zip(firsts.tolist(), counts.tolist()):
            for _ in range(count):
                (length,) = struct.unpack_from(">i", self._data, position)
                found.append((position + 4, length))
                position += 4 + max(length, 0)
        starts, lengths = np.array(found, np.int64).reshape(-1, 2).T
        return starts, lengths
