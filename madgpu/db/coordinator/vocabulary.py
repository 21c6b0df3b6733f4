"""A column's categories or classes, told apart as SQL tells its values apart."""

from __future__ import annotations

from collections.abc import Sequence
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
from madgpu.model.names import quote

_SAMPLE_ROWS = 2 * limits.CLASSES
_MOST_SPELLINGS = 4 * limits.CLASSES


async def _texts(
    source: Source, encoders: Sequence[Categories], most: int, sample: str = ""
) -> list[list[str]]:
    """Each column's distinct texts; `most` in all."""
    columns = [source.column(each.name) for each in encoders]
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


async def _equal_groups(source: Source, column: Column, texts: Sequence[str]) -> list[list[str]]:
    """Each text alone if the type cannot read them all, or has no equality."""
    value = f"given::{quote(column.type.schema, column.type.name)}"
    value += f" COLLATE {column.collation}" if column.collation else ""
    try:
        rows = await source.session.rows(
            "SELECT pg_catalog.array_agg(given) AS texts"
            f" FROM pg_catalog.unnest($1::text[]) AS t(given) GROUP BY {value}",
            texts,
            settings=source.session.callers_path(),
            guarded=True,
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


async def learn_values(source: Source, encoding: Encoding) -> list[Categories]:
    """Gives each encoder of categories its values, in their type's order, and returns them all."""
    encoders = [each for each in encoding.columns(True) if isinstance(each, Categories)]
    if source.packed_classes or not encoders:
        for each in encoders:
            each.values = source.packed_classes[each.name]
        return encoders
    most = [limits.CLASSES if each in encoding.labels else limits.CATEGORIES for each in encoders]
    # A column of identifiers is refused after a sample, before a large table is grouped.
    for sample in [f"LIMIT {_SAMPLE_ROWS}"] * (source.table.kind != "v") + [""]:
        found = await _texts(source, encoders, sum(most) + 1, sample)
        for each, texts, limit in zip(encoders, found, most):
            if len(texts) > limit:
                raise MadgpuError(
                    f"column {quote(each.name)} has more than {limit} distinct values, the limit; "
                    "leave it out of features, group its rare values or, for a label that is a "
                    'quantity, give the option {"task": "regression"}',
                    errors.LIMIT_EXCEEDED,
                )
    for each, texts in zip(encoders, found):
        each.values = await _ordered(source, source.column(each.name), texts)
    return encoders


async def other_spellings(source: Source, encoders: Sequence[Encoder]) -> dict[str, dict[str, int]]:
    """By column: each text that the model lacks but that equals a value of its, with the code."""
    spellings: dict[str, dict[str, int]] = {}
    for each in encoders:
        column = source.column(each.name)
        if not isinstance(each, Categories) or has_one_spelling(column):
            continue
        codes = {value: code for code, value in enumerate(each.values) if value is not None}
        (texts,) = await _texts(source, [each], _MOST_SPELLINGS)
        spellings[each.name] = own = {}
        for group in await _equal_groups(source, column, list({*texts, *codes})):
            for known in [text for text in group if text in codes][:1]:
                own.update({text: codes[known] for text in group if text not in codes})
    return spellings
