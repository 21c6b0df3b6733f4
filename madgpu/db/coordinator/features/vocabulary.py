"""A column's categories or classes, told apart as SQL tells its values apart."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from madgpu import errors
from madgpu.db.coordinator.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.statements import DatabaseError
from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.columns import FLOATS, INTEGERS, Column
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories, has_one_spelling
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.frequent import EmbeddedCategories, FrequentCategories
from madgpu.model.encoders.tags import Tags
from madgpu.model.names import ALL_NAMED, quote, some_of

_SAMPLE_ROWS = 2 * limits.CLASSES
_MOST_SPELLINGS = 4 * limits.CLASSES


async def _texts(
    source: Source, encoders: Sequence[Categories], most: int, sample: str = ""
) -> list[list[str]]:
    """Each column's distinct texts; `most` in all."""
    columns = list(map(source.read_by, encoders))
    texts = ", ".join(each.sql(column) for each, column in zip(encoders, columns))
    pairs = f"pg_catalog.generate_series(1, {len(columns)}), pg_catalog.unnest(ARRAY[{texts}])"
    rows = f"{source.sql} {sample}"
    if len(columns) == 1:
        pairs = f"1, {texts}"
        if columns[0].type.scalar_name in INTEGERS:
            # Grouping the numbers first spares making a text of each.
            rows = f"(SELECT DISTINCT * FROM (SELECT {columns[0].sql} FROM {rows}) AS t) AS s"
    found: list[list[str]] = [[] for _ in columns]
    for row in await source.session.scan(
        f"SELECT DISTINCT i, v FROM (SELECT {pairs} FROM {rows}) AS t(i, v)"
        f" WHERE v IS NOT NULL LIMIT {most}"
    ):
        found[row["i"] - 1].append(row["v"])
    return found


def equal_groups_sql(column: Column) -> str:
    """Groups the texts in $1 by the equality of the column's type."""
    value = f"given::{quote(column.type.schema, column.type.name)}"
    value += f" COLLATE {column.collation}" if column.collation else ""
    return (
        "SELECT pg_catalog.array_agg(given) AS texts"
        f" FROM pg_catalog.unnest($1::text[]) AS t(given) GROUP BY {value}"
    )


async def _equal_groups(source: Source, column: Column, texts: Sequence[str]) -> list[list[str]]:
    """Each text alone if the type cannot read them all, or has no equality."""
    session = source.session
    try:
        rows = await session.rows(
            equal_groups_sql(column), texts, settings=session.callers_path(), guarded=True
        )
    except DatabaseError:
        return [[text] for text in texts]
    return [sorted(row["texts"]) for row in rows]


async def _ordered(source: Source, column: Column, texts: list[str]) -> list[str | None]:
    if column.type.is_enum:
        present = set(texts)
        return [v for v in await catalog.enum_order(source.session, column.type) if v in present]
    if not has_one_spelling(column):
        texts = [group[0] for group in await _equal_groups(source, column, texts)]
    numbers = column.type.scalar_name in (*INTEGERS, *FLOATS)
    return [*(sorted(texts, key=Decimal) if numbers else sorted(texts))]


async def _too_many(
    source: Source, encoding: Encoding, most: dict[str, int], over: list[Categories]
) -> MadgpuError:
    """One column may have used up the query's limit, and so have hidden the others."""
    names = []
    for each in encoding.columns(True):
        if isinstance(each, Categories) and each.name in most:
            sample, limit = f"LIMIT {_SAMPLE_ROWS}", most[each.name]
            if each in over or len((await _texts(source, [each], limit + 1, sample))[0]) > limit:
                names.append(each.name)
    labels = [label.name for label in encoding.labels if label.name in names]
    remedy = 'leave it out with the option "exclude", give it an embedding with {"encode": '
    remedy += f'{{{json.dumps(names[0], ensure_ascii=False)}: "id"}}}}, or use autofit'
    remedy += ', or for free text the kind "text"'
    if labels:
        remedy = 'for a label that is a quantity, give the option {"task": "regression"}'
    return MadgpuError(
        f"column {some_of(labels or names, ALL_NAMED)} has more than {most[(labels or names)[0]]} "
        f"distinct values, the limit; group its rare values, or {remedy}",
        errors.LIMIT_EXCEEDED,
    )


async def learn_values(source: Source, encoding: Encoding) -> list[Categories]:
    """Gives each plain `Categories` all its column's values, in their type's order."""
    encoders = [each for each in encoding.columns(True) if type(each) is Categories]
    if source.packed_classes or not encoders:
        for each in encoders:
            each.values = source.packed_classes[each.name]
        return encoders
    most = [limits.CLASSES if each in encoding.labels else limits.CATEGORIES for each in encoders]
    # A column of identifiers is refused after a sample, before a large table is grouped.
    for sample in [f"LIMIT {_SAMPLE_ROWS}"] * (source.table.kind != "v") + [""]:
        found = await _texts(source, encoders, sum(most) + 1, sample)
        if over := [e for e, texts, limit in zip(encoders, found, most) if len(texts) > limit]:
            raise await _too_many(
                source, encoding, dict(zip((e.name for e in encoders), most)), over
            )
    for each, texts in zip(encoders, found):
        each.values = await _ordered(source, source.column(each.column_name), texts)
    return encoders


@dataclass
class Frequent:
    """A column's values that at least so many rows have, the most frequent first."""

    texts: list[str]
    # How many rows have such a value, whether or not it is listed.
    rows: int


async def frequent_values(
    source: Source, encoders: Sequence[FrequentCategories], least: int
) -> dict[str, Frequent]:
    """The grouping runs on the segments, and spills to disk as any other does."""
    found = {each.name: Frequent([], 0) for each in encoders}
    scalars = [each for each in encoders if not isinstance(each, Tags)]
    queries = []
    if scalars:
        texts = ", ".join(each.sql(source.read_by(each)) for each in scalars)
        pairs = f"pg_catalog.generate_series(1, {len(scalars)}), pg_catalog.unnest(ARRAY[{texts}])"
        queries.append((scalars, pairs, limits.EMBEDDED_CATEGORIES))
    for each in encoders:
        if isinstance(each, Tags):
            queries.append(
                ([each], f"1, pg_catalog.unnest({source.read_by(each).sql}::text[])", limits.TAGS)
            )
    for own, pairs, most in queries:
        counted = (
            f'SELECT i, v COLLATE "C" AS v, pg_catalog.count(*) AS n FROM (SELECT {pairs}'
            f" FROM {source.sql})"
            f" AS t(i, v) WHERE pg_catalog.length(v) <= {limits.CATEGORY_CHARACTERS}"
            f" GROUP BY 1, 2 HAVING pg_catalog.count(*) >= {least}"
        )
        ranked = (
            "SELECT i, v, pg_catalog.row_number() OVER (PARTITION BY i ORDER BY n DESC, v)"
            " AS place,"
            f" pg_catalog.sum(n) OVER (PARTITION BY i) AS total FROM ({counted}) AS counted"
        )
        for row in await source.session.scan(
            "SELECT i, pg_catalog.array_agg(v ORDER BY place) AS texts, pg_catalog.max(total) FROM"
            f" (SELECT * FROM ({ranked}) AS ranked WHERE place <= {most}"
            f" ORDER BY place, i LIMIT {limits.ALL_FREQUENT_CATEGORIES}) AS kept GROUP BY i"
        ):
            found[own[row["i"] - 1].name] = Frequent(row["texts"], row["max"])
    return found


async def give_values(source: Source, encoder: FrequentCategories, frequent: Frequent) -> None:
    texts = frequent.texts
    if isinstance(encoder, Tags):
        encoder.values = [*sorted(texts)]
    else:
        most = None if isinstance(encoder, EmbeddedCategories) else limits.CATEGORIES
        encoder.values = await _ordered(source, source.read_by(encoder), texts[:most])


async def other_spellings(source: Source, encoders: Sequence[Encoder]) -> dict[str, dict[str, int]]:
    """By column: each text that the model lacks but that equals a value of its, with the code."""
    spellings: dict[str, dict[str, int]] = {}
    for each in encoders:
        column = source.read_by(each)
        if not isinstance(each, Categories) or isinstance(each, Tags) or has_one_spelling(column):
            continue
        codes = {value: code for code, value in enumerate(each.values) if value is not None}
        (texts,) = await _texts(source, [each], _MOST_SPELLINGS)
        spellings[each.name] = own = {}
        for group in await _equal_groups(source, column, list({*texts, *codes})):
            for known in [text for text in group if text in codes][:1]:
                own.update({text: codes[known] for text in group if text not in codes})
    return spellings
