"""Tells pictures, free text and sequences from other columns of their types, by their values."""

from __future__ import annotations

from madgpu.db.coordinator.source import Source
from madgpu.model.columns import Column
from madgpu.model.encoders.pictures import SIGNATURE, Pictures
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.names import literal

_SAMPLE_ROWS = 2_000
_WORDS_OF_A_TEXT = 3
# A script without spaces has two bytes or more beyond each character's first.
_EXTRA_BYTES_OF_A_TEXT = 16
# If fewer arrays than this differ from the usual length, they are more likely mistakes.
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


async def has_free_text(source: Source, column: Column) -> bool:
    """Several words, which most rows do not share with another."""
    if not column.type.is_text or column.type.element:
        return False
    start = f'pg_catalog.btrim(pg_catalog.left({column.sql}::text, 200)) COLLATE "C"'
    spaces = "pg_catalog.length(v) - pg_catalog.length(pg_catalog.replace(v, ' ', ''))"
    extra = "pg_catalog.octet_length(pg_catalog.convert_to(v, 'UTF8')) - pg_catalog.length(v)"
    (found,) = await source.session.scan(
        f"SELECT pg_catalog.avg({spaces})::float8 AS spaces, pg_catalog.count(*),"
        f" pg_catalog.avg({extra})::float8 AS extra, pg_catalog.count(DISTINCT v) AS different"
        f" FROM {_first(source, column, start)} WHERE pg_catalog.length(v) > 0"
    )
    return bool(2 * found["different"] > found["count"]) and (
        found["spaces"] + 1 >= _WORDS_OF_A_TEXT or found["extra"] >= _EXTRA_BYTES_OF_A_TEXT
    )


async def has_sequences(source: Source, column: Column) -> bool:
    if not Sequences.reads(column):
        return False
    found = await source.session.scan(
        f"SELECT pg_catalog.count(*) FROM {source.sql} WHERE pg_catalog.array_ndims({column.sql})"
        f" <= 2 GROUP BY pg_catalog.array_length({column.sql}, 1)"
    )
    counts = [row["count"] for row in found]
    return bool(counts) and max(counts) < (1 - _VARYING) * sum(counts)
