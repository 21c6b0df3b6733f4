"""Tells pictures and sequences from other columns of their types, by their values."""

from __future__ import annotations

from madgpu.common.columns import Column
from madgpu.common.sql_names import literal
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.encoders.pictures import SIGNATURE, Pictures
from madgpu.model.encoders.sequences import Sequences

_SAMPLE_ROWS = 2_000
# If a smaller share of the arrays differ from the usual length, those are more likely mistakes than
# sequences.
_VARYING = 0.05


def _first(source: Source, column: Column, value: str) -> str:
    rows = f"SELECT {value} FROM {source.sql} WHERE {column.sql} IS NOT NULL LIMIT {_SAMPLE_ROWS}"
    return f"({rows}) AS t(v)"


async def has_pictures(source: Source, column: Column) -> bool:
    if not Pictures.reads(column):
        return False
    start = f"pg_catalog.encode(pg_catalog.substr({column.sql}, 1, 12), 'hex')"
    (found,) = await source.session.scan(
        f"SELECT pg_catalog.bool_or(pg_catalog.textregexeq(v, {literal(SIGNATURE)})) AS any"
        f" FROM {_first(source, column, start)}"
    )
    return bool(found["any"])


async def has_sequences(source: Source, column: Column) -> bool:
    if not Sequences.reads(column):
        return False
    found = await source.session.scan(
        f"SELECT pg_catalog.count(*) FROM {source.sql} WHERE pg_catalog.array_ndims({column.sql})"
        f" <= 2 GROUP BY pg_catalog.array_length({column.sql}, 1)"
    )
    counts = [row["count"] for row in found]
    return bool(counts) and max(counts) < (1 - _VARYING) * sum(counts)
