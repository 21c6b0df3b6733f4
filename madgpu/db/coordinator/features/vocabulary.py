"""Finds a column's categories or classes. Two values are the same if SQL finds them equal."""

from __future__ import annotations

import json
from collections.abc import Sequence
from decimal import Decimal

from madgpu.common import errors, limits
from madgpu.common.columns import FLOATS, INTEGERS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import ALL_NAMED, quote, some_of
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.statements import DatabaseError
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories, categories_among, has_one_spelling
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoding import Encoding

_SAMPLE_ROWS = 2 * limits.CLASSES
_MOST_SPELLINGS = 4 * limits.CLASSES


async def _texts(
    source: Source, encoders: Sequence[Categories], most: int, sample: str = ""
) -> list[list[str]]:
    """Returns each column's distinct values as texts, and at most `most` of them in all."""
    columns = list(map(source.read_by, encoders))
    texts = ", ".join(each.sql(column) for each, column in zip(encoders, columns))
    pairs = f"pg_catalog.generate_series(1, {len(columns)}), pg_catalog.unnest(ARRAY[{texts}])"
    rows = f"{source.sql} {sample}"
    if len(columns) == 1:
        pairs = f"1, {texts}"
        if columns[0].type.scalar_name in INTEGERS:
            # Grouping the numbers first saves converting every row's number to text.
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
    """Groups the texts that are equal as values of the column's type.

    Each text is a group of its own if the type cannot parse them all, or has no equality operator.
    """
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
    """Returns the error that names the columns with too many distinct values.

    One column may have used up the first query's limit and hidden the others, so each of the others
    is checked again.
    """
    names = []
    for each in categories_among(encoding.columns(True)):
        if each.name in most:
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
    """Gives each encoder that keeps every value all its column's values, in their type's order."""
    encoders = [each for each in categories_among(encoding.columns(True)) if each.keeps_every_value]
    if source.packed_classes or not encoders:
        for each in encoders:
            each.values = source.packed_classes[each.name]
        return encoders
    most = [limits.CLASSES if each in encoding.labels else limits.CATEGORIES for each in encoders]
    # A column of identifiers is refused after a sample, before a large table is grouped.
    samples = [""] if source.table.kind == "v" else [f"LIMIT {_SAMPLE_ROWS}", ""]
    for sample in samples:
        found = await _texts(source, encoders, sum(most) + 1, sample)
        if over := [e for e, texts, limit in zip(encoders, found, most) if len(texts) > limit]:
            raise await _too_many(
                source, encoding, dict(zip((e.name for e in encoders), most)), over
            )
    for each, texts in zip(encoders, found):
        each.values = await _ordered(source, source.column(each.column_name), texts)
    return encoders


async def frequent_values(
    source: Source, encoders: Sequence[FrequentCategories], least: int
) -> dict[str, list[str]]:
    """Returns each column's values that occur at least `least` times, the most frequent first.

    The grouping runs on the segments, and spills to disk as any other grouping does.
    """
    found: dict[str, list[str]] = {each.name: [] for each in encoders}
    scalars = [each for each in encoders if each.gives_one_code]
    queries = []
    if scalars:
        texts = ", ".join(each.sql(source.read_by(each)) for each in scalars)
        pairs = f"pg_catalog.generate_series(1, {len(scalars)}), pg_catalog.unnest(ARRAY[{texts}])"
        queries.append((scalars, pairs, limits.EMBEDDED_CATEGORIES))
    for each in encoders:
        if elements := each.elements_sql(source.read_by(each)):
            queries.append(([each], f"1, {elements}", each.most_values))
    for own, pairs, most in queries:
        counted = (
            f'SELECT i, v COLLATE "C" AS v, pg_catalog.count(*) AS n FROM (SELECT {pairs}'
            f" FROM {source.sql})"
            f" AS t(i, v) WHERE pg_catalog.length(v) <= {limits.CATEGORY_CHARACTERS}"
            f" GROUP BY 1, 2 HAVING pg_catalog.count(*) >= {least}"
        )
        ranked = (
            "SELECT i, v, pg_catalog.row_number() OVER (PARTITION BY i ORDER BY n DESC, v)"
            f" AS place FROM ({counted}) AS counted"
        )
        for row in await source.session.scan(
            "SELECT i, pg_catalog.array_agg(v ORDER BY place) AS texts FROM"
            f" (SELECT * FROM ({ranked}) AS ranked WHERE place <= {most}"
            f" ORDER BY place, i LIMIT {limits.ALL_FREQUENT_CATEGORIES}) AS kept GROUP BY i"
        ):
            found[own[row["i"] - 1].name] = row["texts"]
    return found


async def give_values(source: Source, encoder: FrequentCategories, texts: list[str]) -> None:
    if encoder.gives_one_code:
        kept = texts[: encoder.most_values]
        encoder.values = await _ordered(source, source.read_by(encoder), kept)
    else:
        encoder.values = [*sorted(texts)]


async def other_spellings(source: Source, encoders: Sequence[Encoder]) -> dict[str, dict[str, int]]:
    """Finds texts that the model does not know, but that SQL finds equal to one of its values.

    For each column, the result maps such a text to the code of that value.
    """
    spellings: dict[str, dict[str, int]] = {}
    for each in categories_among(encoders):
        column = source.read_by(each)
        if not each.gives_one_code or has_one_spelling(column):
            continue
        codes = {value: code for code, value in enumerate(each.values) if value is not None}
        (texts,) = await _texts(source, [each], _MOST_SPELLINGS)
        spellings[each.name] = own = {}
        for group in await _equal_groups(source, column, list({*texts, *codes})):
            for known in [text for text in group if text in codes][:1]:
                own.update({text: codes[known] for text in group if text not in codes})
    return spellings
