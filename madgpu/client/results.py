"""A statement's rows as exact Python values, and as a DataFrame that keeps them so."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format
from psycopg.types.datetime import IntervalLoader
from psycopg.types.json import set_json_loads

from madgpu.client import exact_json
from madgpu.client.exact_numbers import shortest_real
from madgpu.client.server_settings import SHORTEST_FLOATS_VERSION
from madgpu.common.errors import BAD_DATA, MadgpuError

Row = dict[str, Any]


class Result(NamedTuple):
    columns: list[str]
    rows: list[Row]


class _RealLoader(Loader):
    """Servers before PostgreSQL 12 print a real exactly only with more digits than it needs."""

    def load(self, data: Buffer) -> float:
        return shortest_real(float(bytes(data)))


class _BinaryRealLoader(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> float:
        return shortest_real(struct.unpack("!f", data)[0])


class _IntervalLoader(IntervalLoader):
    def load(self, data: Buffer) -> Any:
        text = bytes(data).decode()
        # psycopg would count 30 days for a month and 365 for a year.
        if "mon" in text or "year" in text:
            raise MadgpuError(
                f'the interval "{text}" has months or years, which a Python timedelta cannot '
                "hold; cast its column to text, or leave it out",
                BAD_DATA,
            )
        return super().load(data)


def use_exact_loaders(cursor: psycopg.Cursor[Any]) -> None:
    """Register the loaders on the cursor alone, so that the connection stays as it was."""
    if cursor.connection.info.server_version < SHORTEST_FLOATS_VERSION:
        cursor.adapters.register_loader("float4", _RealLoader)
    cursor.adapters.register_loader("float4", _BinaryRealLoader)
    cursor.adapters.register_loader("interval", _IntervalLoader)
    set_json_loads(exact_json.loads, cursor)


def fetch(cursor: psycopg.Cursor[tuple[Any, ...]]) -> Result:
    if cursor.description is None:
        return Result([], [])
    names, records = [column.name for column in cursor.description], cursor.fetchall()
    # A row is a dict, so a repeated name is allowed only if its values agree, as a join's keys do.
    for position, name in enumerate(names):
        first = names.index(name)
        if first != position and any(repr(r[first]) != repr(r[position]) for r in records):
            raise MadgpuError(
                f'the result has two different columns named "{name}"; rename one with AS', BAD_DATA
            )
    return Result(names, [dict(zip(names, record)) for record in records])


def as_dataframe(result: Result) -> Any:
    """Raises ImportError without pandas."""
    import pandas

    if not result.rows:
        return pandas.DataFrame(columns=result.columns)
    columns = [_series([row[name] for row in result.rows]) for name in result.columns]
    frame = pandas.DataFrame(dict(enumerate(columns)), index=range(len(result.rows)))
    return frame.set_axis(result.columns, axis="columns") if columns else frame


def _series(values: Sequence[Any]) -> Any:
    """Choose the dtype, since pandas would turn integers beside a NULL or a float into floats."""
    import numpy
    import pandas

    types = set(map(type, values))
    has_nulls = type(None) in types
    types.discard(type(None))
    if types == {int} and all(v is None or -(2**63) <= v < 2**63 for v in values):
        return pandas.Series(pandas.array(values, "Int64" if has_nulls else "int64"))
    if int in types:
        return pandas.Series(values, dtype=object)
    if types == {float} and has_nulls and any(v is not None and math.isnan(v) for v in values):
        # Only this type tells NULL from NaN.
        is_null = numpy.array([value is None for value in values])
        return pandas.Series(pandas.arrays.FloatingArray(numpy.array(values, float), is_null))
    return pandas.Series(values)
