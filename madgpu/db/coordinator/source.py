"""A table or view that rows come from: its columns, and what a look at its values tells."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from madgpu import errors
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Column, Table
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError, suggestion
from madgpu.model import limits, names
from madgpu.model.encoders.encoding import Field
from madgpu.model.names import quote

_SAMPLE_ROWS = 2 * limits.CLASSES


@dataclass
class Source:
    session: Session
    table: Table
    columns: dict[str, Column]
    # What a scan reads: the table, or a query that stands for it.
    relation: str
    # Whether a scan meets each row on the one segment that stores it.
    spread: bool
    # For a table that MADlib packed: its normalizing constant, and its classes in their order.
    packed_scale: float | None = None
    packed_classes: dict[str, list[str | None]] = field(default_factory=dict)

    @classmethod
    async def of(cls, session: Session, table: Table) -> Source:
        columns = await catalog.columns_of(session, table)
        spread = await catalog.is_spread_over_segments(session, table)
        return cls(session, table, columns, table.sql, spread)

    @property
    def sql(self) -> str:
        """A FROM item called s."""
        return f"{self.relation} AS s"

    def column(self, name: str) -> Column:
        if name not in self.columns:
            nearest = suggestion(name, self.columns, likeness=0.6)
            remedy = nearest or f"; it has {', '.join(list(self.columns)[:20])}"
            raise MadgpuError(
                f"{self.table.sql} has no column {quote(name)}{remedy}",
                errors.UNDEFINED_COLUMN,
            )
        return self.columns[name]

    def listed(self, text: str, what: str) -> list[Column]:
        """The columns of a comma-separated list. A name may also be written exactly, unquoted."""
        if names.parse_name(text) not in self.columns and text in self.columns:
            return [self.columns[text]]
        columns = []
        for part in names.split(text, ","):
            name, exact = names.parse_name(part), part.strip()
            if name not in self.columns and (name is None or exact in self.columns):
                name = exact
            columns.append(self.column(str(name)))
        if len(set(columns)) < len(columns):
            raise MadgpuError(f"{what} lists a column twice: {text}")
        return columns

    def key(self) -> list[Column]:
        """The primary key; failing that the serial columns; failing that a column called id."""
        columns = self.columns.values()
        return (
            [column for column in columns if column.primary]
            or [column for column in columns if column.generated_key]
            or [column for column in columns if column.name.lower() == "id"]
        )

    async def count_up_to(self, most: int) -> int:
        sql = f"SELECT pg_catalog.count(*) FROM (SELECT 1 FROM {self.sql} LIMIT {most}) AS t"
        return int((await self.session.scan(sql))[0]["count"])

    async def shape_of(self, column: Column) -> list[int] | None:
        """The shape of the first array that has elements; None if there is no such array."""
        if column.type.element is None:
            return []
        dims = f"pg_catalog.array_dims(s.{quote(column.name)})"
        sql = f"SELECT {dims} FROM {self.sql} WHERE {dims} IS NOT NULL LIMIT 1"
        rows = await self.session.scan(sql)
        return parse_dims(rows[0]["array_dims"]) if rows else None

    async def distinct_values(self, most: dict[str, int]) -> dict[str, list[str | None]]:
        """Each named column's values as text, in their type's order, if there are few enough."""
        columns = [self.column(name) for name in most]
        if self.packed_classes or not columns:
            return self.packed_classes
        texts = ", ".join(map(as_text, columns))
        pairs = f"pg_catalog.generate_series(1, {len(columns)}), pg_catalog.unnest(ARRAY[{texts}])"
        if len(columns) == 1:
            pairs = f"1, {texts}"
        # A column of identifiers is refused after a sample, before a large table is grouped.
        for sample in [f"LIMIT {_SAMPLE_ROWS}"] * (self.table.kind != "v") + [""]:
            found: dict[str, list[str]] = {name: [] for name in most}
            rows = f"{self.sql} {sample}"
            if len(columns) == 1 and columns[0].type.scalar_name in catalog.INTEGERS:
                # Grouping the numbers first spares making a text of each.
                numbers = f"SELECT s.{quote(columns[0].name)} FROM {rows}"
                rows = f"(SELECT DISTINCT * FROM ({numbers}) AS t) AS s"
            for row in await self.session.scan(
                f"SELECT DISTINCT i, v FROM (SELECT {pairs} FROM {rows}) AS t(i, v)"
                f" WHERE v IS NOT NULL LIMIT {sum(most.values()) + 1}"
            ):
                found[columns[row["i"] - 1].name].append(row["v"])
            for name, values in found.items():
                if len(values) > most[name]:
                    raise MadgpuError(
                        f"column {quote(name)} has more than {most[name]} distinct values, the "
                        "limit; leave it out of features, group its rare values or, for a label "
                        "that is a quantity, give a regression loss such as mse",
                        errors.LIMIT_EXCEEDED,
                    )
        return {column.name: await self._ordered(column, found[column.name]) for column in columns}

    async def _ordered(self, column: Column, values: list[str]) -> list[str | None]:
        if column.type.is_enum:
            present = set(values)
            return [v for v in await catalog.enum_order(self.session, column.type) if v in present]
        numbers = column.type.scalar_name in (*catalog.INTEGERS, *catalog.FLOATS)
        ordered = sorted(values, key=Decimal) if numbers else sorted(values)
        return [*ordered]

    async def check_fits(self, fields: Sequence[Field]) -> dict[str, list[int]]:
        """Each numeric field's shape here. Fields of an imported model learn theirs."""
        shapes = {}
        for each in fields:
            column = self.column(each.name)
            if each.values is not None:
                if column.type.element:
                    raise MadgpuError(f"the model takes one value, not an array, in {column.name}")
                continue
            if not column.type.is_numeric:
                raise MadgpuError(
                    f"column {quote(column.name)} is {column.declared}, but the model takes "
                    "numbers there; cast it in a view"
                )
            shape = await self.shape_of(column)
            shapes[each.name] = shape if shape is not None else each.shape or [1]
            if each.shape is None:
                each.shape = shapes[each.name]
            size = Field(each.name, shapes[each.name]).size
            if size != each.size:
                raise MadgpuError(
                    f"column {quote(column.name)} of {self.table.sql} has {size} values a row, but "
                    f"the model takes {each.size}",
                    errors.BAD_DATA,
                )
        return shapes


def parse_dims(dims: str) -> list[int]:
    return [int(high) - int(low) + 1 for low, high in re.findall(r"\[(-?\d+):(-?\d+)\]", dims)]


def as_text(column: Column) -> str:
    """A category or class as text. NaN and infinity count as NULL."""
    value = f"s.{quote(column.name)}"
    if column.type.scalar_name not in catalog.FLOATS:
        return f"{value}::text"
    # Through numeric and float8, 1.0 and 1.00 are one class, and 0.1 is the same in any float.
    finite = f"pg_catalog.abs({value}::float8) < 'Infinity'::float8"
    return f"CASE WHEN {finite} THEN {value}::numeric::float8::numeric::text END"


def as_numbers(column: Column, type_name: str = "float8") -> str:
    brackets = "[]" * bool(column.type.element)
    through = f"::int4{brackets}" * (column.type.scalar_name == "bool")
    return f"s.{quote(column.name)}{through}::{type_name}{brackets}"
