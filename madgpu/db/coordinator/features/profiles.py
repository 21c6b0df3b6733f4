"""Profiles many columns in few scans. The order of the rows has no effect on the result."""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.common import limits
from madgpu.common.columns import DOUBLE, Column
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.autofit.profile import Profile
from madgpu.model.encoders.base import LARGEST

# Each column takes four aggregates, and one step of a query plan can have at most 1,664.
_COLUMNS_OF_A_SCAN = 400
# The size of one column's sample, of all columns' samples together, and of the smallest sample.
_SAMPLE, _ALL_SAMPLES, _SMALLEST_SAMPLE = 2_000, 100_000, 200


async def measured(source: Source, columns: Sequence[Column]) -> list[Profile]:
    """Counts the rows that have a value in each column, and finds each `DOUBLE` column's range."""
    profiles = []
    for start in range(0, len(columns), _COLUMNS_OF_A_SCAN):
        values, aggregates = [], []
        for n, column in enumerate(columns[start : start + _COLUMNS_OF_A_SCAN]):
            if column.type != DOUBLE:
                values.append(f"pg_catalog.pg_column_size({column.sql}) AS v{n}")
                aggregates += [f"pg_catalog.count(v{n})", "NULL", "NULL", "NULL"]
                continue
            values.append(f"{column.sql} AS v{n}")
            x = f"CASE WHEN pg_catalog.abs(v{n}) < {LARGEST}::float8 THEN v{n} END"
            aggregates += [f"pg_catalog.{each}({x})" for each in ("count", "min", "max")]
            aggregates.append(f"pg_catalog.bool_and({x} = pg_catalog.floor(v{n}))::int4")
        (row,) = await source.session.scan(
            f"SELECT pg_catalog.count(*), ARRAY[{', '.join(aggregates)}]::float8[] AS found"
            f" FROM (SELECT {', '.join(values)} FROM {source.sql} OFFSET 0) AS t"
        )
        for n in range(len(values)):
            filled, low, high, whole = row["found"][4 * n : 4 * n + 4]
            profiles.append(Profile(row["count"], int(filled), low, high, bool(whole)))
    return profiles


def _text(column: Column) -> str:
    if column.type.builtin_name in ("float4", "float8"):
        # A whole number then has the same digits under any settings.
        finite = f"pg_catalog.abs({column.sql}::float8) < {LARGEST}::float8"
        return f"CASE WHEN {finite} THEN {column.sql}::float8::numeric::text END"
    return f'{column.sql}::text COLLATE "C"'


async def count_values(source: Source, profiled: Sequence[tuple[Column, Profile]]) -> None:
    """Adds the counts of distinct values, and a sample of them, to the profiles in one scan."""
    if not profiled:
        return
    size = max(_SMALLEST_SAMPLE, min(_SAMPLE, _ALL_SAMPLES // len(profiled)))
    for _, profile in profiled:
        # If an earlier count found few distinct values, the sample now takes all of them.
        profile.step = 1 if 0 < profile.distinct <= size else max(1, profile.filled / size)
        profile.distinct = profile.shared = 0
    texts = ", ".join(_text(column) for column, _ in profiled)
    pairs = f"pg_catalog.generate_series(1, {len(profiled)}), pg_catalog.unnest(ARRAY[{texts}])"
    # A long text is shortened to its hash and its two ends. Both ends are kept, because either may
    # be boilerplate.
    end = limits.CATEGORY_CHARACTERS
    short = (
        f"CASE WHEN pg_catalog.length(v) <= {2 * end} THEN v ELSE pg_catalog.concat("
        f"pg_catalog.left(v, {end}), pg_catalog.md5(v), pg_catalog.right(v, {end})) END"
    )
    counted = (
        f'SELECT i, {short} COLLATE "C" AS v, pg_catalog.count(*) AS n'
        f" FROM (SELECT {pairs} FROM {source.sql}) AS t(i, v) WHERE v IS NOT NULL GROUP BY 1, 2"
    )
    steps = ", ".join(str(profile.step) for _, profile in profiled)
    draw = "(pg_catalog.hashtext(v)::float8 / 4294967296::float8 + 0.5::float8)"
    sampled = f"CASE WHEN {draw} * (ARRAY[{steps}]::float8[])[i] < n::float8 THEN v END"
    # The values that are not in the sample form one group for each column.
    for row in await source.session.scan(
        f"SELECT i, {sampled} AS v, pg_catalog.count(*) AS different, pg_catalog.max(n) AS n,"
        " pg_catalog.sum(CASE WHEN n > 1 THEN n ELSE 0 END) AS shared"
        f" FROM ({counted}) AS counted GROUP BY 1, 2"
    ):
        _, profile = profiled[row["i"] - 1]
        profile.distinct += row["different"]
        profile.shared += row["shared"]
        if row["v"] is not None:
            profile.sample[row["v"]] = row["n"]


async def of_column(source: Source, column: Column) -> Profile:
    """Profiles one column. If it has few distinct values, the sample includes even the rarest."""
    (profile,) = await measured(source, [column])
    await count_values(source, [(column, profile)])
    if len(profile.sample) < profile.distinct <= _SAMPLE:
        await count_values(source, [(column, profile)])
    return profile
