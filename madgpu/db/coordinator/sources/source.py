"""A table or view that rows come from, and its columns."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Protocol

from madgpu.common import errors, sql_names
from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.sql_names import quote
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session


class ColumnReader(Protocol):
    """Takes a value out of one column, such as a key out of its JSON."""

    @property
    def column_name(self) -> str: ...

    def read(self, column: Column) -> Column: ...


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
        zone = await session.callers_setting("TimeZone")
        columns = {name: replace(each, zone=zone) for name, each in columns.items()}
        spread = await catalog.is_spread_over_segments(session, table)
        return cls(session, table, columns, table.sql, spread)

    @property
    def sql(self) -> str:
        """A FROM item called s."""
        return f"{self.relation} AS s"

    def column(self, name: str) -> Column:
        if name not in self.columns:
            listed = f"; it has {', '.join(list(self.columns)[:20])}"
            remedy = suggestion(name, self.columns) or listed
            raise MadgpuError(
                f"{self.table.sql} has no column {quote(name)}{remedy}",
                errors.UNDEFINED_COLUMN,
            )
        return self.columns[name]

    def read_by(self, reader: ColumnReader) -> Column:
        return reader.read(self.column(reader.column_name))

    @property
    def binary_columns(self) -> list[str]:
        return [name for name, each in self.columns.items() if each.type.builtin_name == "bytea"]

    def named(self, text: str) -> Column:
        """One column, written exactly or by SQL's rules."""
        return self.column(text if text in self.columns else sql_names.parse_name(text) or text)

    def sample(self, rows: int) -> Source:
        """A source that has only the first rows of this one."""
        readable = ", ".join(quote(each.name) for each in self.columns.values() if each.readable)
        return replace(
            self, relation=f"(SELECT {readable} FROM {self.sql} LIMIT {rows})", spread=False
        )

    def listed(self, text: str, what: str) -> list[Column]:
        """The columns of a comma-separated list. A name may also be written exactly, unquoted."""
        if sql_names.parse_name(text) not in self.columns and text in self.columns:
            return [self.columns[text]]
        columns = []
        for part in sql_names.split(text, ","):
            name, exact = sql_names.parse_name(part), part.strip()
            if name not in self.columns and (name is None or exact in self.columns):
                name = exact
            columns.append(self.column(str(name)))
        if len(set(columns)) < len(columns):
            raise MadgpuError(f"{what} lists a column twice: {text}")
        return columns

    def chosen(self, names: str | list[str], what: str) -> list[Column]:
        """The columns of an option, which is a comma-separated text or a list of names."""
        if isinstance(names, str):
            return self.listed(names, what)
        if len(set(columns := list(map(self.named, names)))) < len(names):
            raise MadgpuError(f"{what} lists a column twice: {', '.join(names)}")
        return columns

    def literal(self, values: list[str]) -> str:
        """The SQL of these values as the text of one row, which reads back as the same values."""
        row = f"ROW({', '.join(values)})"
        # Greenplum does not pass a call's settings to every process that may scan.
        if self.session.greenplum:
            return f"pg_catalog.textin(madgpu._exact_literal({row}))"
        return f"{row}::text"

    def key(self) -> list[Column]:
        """The columns that identify a row: the primary key, the serial ones, or one called id."""
        columns = self.columns.values()
        return (
            [column for column in columns if column.primary]
            or [column for column in columns if column.generated_key]
            or [column for column in columns if column.name.lower() == "id"]
        )

    async def count_up_to(self, most: int) -> int:
        sql = f"SELECT pg_catalog.count(*) FROM (SELECT 1 FROM {self.sql} LIMIT {most}) AS t"
        return int((await self.session.scan(sql))[0]["count"])

    async def stored_bytes(self) -> int:
        """This is 0 for a view, and for a table whose rows are all in its partitions."""
        size = "SELECT pg_catalog.pg_table_size($1::pg_catalog.regclass)"
        return int(await self.session.value(size, self.table.sql) or 0)

    async def shape_of(self, column: Column) -> list[int] | None:
        """The shape of the first array that has elements; None if there is no such array."""
        if column.type.element is None:
            return []
        dims = f"pg_catalog.array_dims({column.sql})"
        sql = f"SELECT {dims} FROM {self.sql} WHERE {dims} IS NOT NULL LIMIT 1"
        rows = await self.session.scan(sql)
        return parse_dims(rows[0]["array_dims"]) if rows else None


def parse_dims(dims: str) -> list[int]:
    return [int(high) - int(low) + 1 for low, high in re.findall(r"\[(-?\d+):(-?\d+)\]", dims)]
