"""Adding a dataset to a table whose types differ from its own, without changing a value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from madgpu.client.exact_numbers import shortest_real
from madgpu.client.loading import table as tables
from madgpu.client.loading.dataset import Batch, Column, Dataset, bad_data
from madgpu.client.spelling import option
from madgpu.client.statements import execute
from madgpu.common.errors import UNDEFINED_COLUMN, MadgpuError, suggestion

TEXT_TYPES = ("text", "character varying", "bpchar")
_FLOATS = ("real", "double precision")
NUMBER_TYPES = ("smallint", "integer", "bigint", "numeric", *_FLOATS)
_JSON_TYPES = ("json", "jsonb")
# These conversions lose a part of the value in a way that converting back would not reveal.
_LOSSES = {
    ("timestamptz", "timestamp"): "time zone",
    ("timetz", "time"): "time zone",
    **{(moment, "time"): "date" for moment in ("timestamp", "timestamptz")},
    ("timestamptz", "timetz"): "date",
}
# The numbers of digits with which a float may have been written.
_DIGITS = {"real": range(6, 10), "double precision": range(15, 20)}


class Target(NamedTuple):
    """The type of a column of the table. For a domain, it is the type that the domain limits."""

    # This has no length or precision, because a cast to varchar(n) would silently cut a value.
    sql_type: str
    declared: str

    @property
    def element(self) -> str:
        return tables.short_type_name(self.sql_type.removesuffix("[]"))


def targets(connection: psycopg.Connection[Any], table: sql.Identifier) -> dict[str, Target]:
    columns = execute(
        connection,
        "SELECT attname, format_type(base, -1), format_type(base, greatest(atttypmod, typtypmod))"
        " FROM (SELECT attname, attnum, atttypmod, typtypmod,"
        " CASE typtype WHEN 'd' THEN typbasetype ELSE atttypid END AS base"
        " FROM pg_attribute JOIN pg_type t ON t.oid = atttypid"
        " WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped) c ORDER BY attnum",
        [table.as_string(connection)],
    )
    return {name: Target(sql_type, declared) for name, sql_type, declared in columns}


def append_to_table(
    connection: psycopg.Connection[Any], table: sql.Identifier, dataset: Dataset
) -> int:
    by_name = targets(connection, table)
    names = [_matching_name(column.name, list(by_name)) for column in dataset.columns]
    columns = [Column(name, column.sql_type) for column, name in zip(dataset.columns, names)]
    wanted = [by_name[name] for name in names]
    dataset = _with_floats_as_digits(Dataset(columns, dataset.batches), wanted)
    if all(_is_same_type(column, target) for column, target in zip(dataset.columns, wanted)):
        return tables.copy_rows(connection, table, dataset)
    # Binary COPY converts nothing, so other types go through a table of their own.
    staging = sql.Identifier(*tables.temporary_name().split("."))
    rows = tables.create_table(connection, staging, dataset)
    for column, target in zip(dataset.columns, wanted):
        _refuse_changes(connection, staging, column, target)
    casts = sql.SQL(", ").join(map(_cast, dataset.columns, wanted))
    insert = sql.SQL("INSERT INTO {} ({}) SELECT {} FROM {}")
    # Without a savepoint, a Greenplum segment that refuses a row also takes the staging table away
    # from its other processes. Their error may then arrive first, and hide the real one.
    with connection.transaction():
        execute(connection, insert.format(table, tables.name_list(columns), casts, staging))
    execute(connection, sql.SQL("DROP TABLE {}").format(staging))
    return rows


def _matching_name(name: str, present: Sequence[str]) -> str:
    matches = [name] if name in present else [n for n in present if n.lower() == name.lower()]
    if len(matches) != 1:
        raise MadgpuError(
            f'the table has no column "{name}"{suggestion(name, present)}\n'
            f"Rename that column, or choose the columns to load with {option('columns')}",
            UNDEFINED_COLUMN,
        )
    return matches[0]


def _is_same_type(column: Column, target: Target) -> bool:
    return column.sql_type == tables.short_type_name(target.declared)


def _with_floats_as_digits(dataset: Dataset, wanted: Sequence[Target]) -> Dataset:
    """The server would keep only 15 digits of a float that it turns into a numeric or a text."""
    columns = list(dataset.columns)
    writers: dict[int, Callable[[float], Any]] = {}
    for position, (column, target) in enumerate(zip(columns, wanted)):
        if column.sql_type in _FLOATS and target.sql_type in ("numeric", *TEXT_TYPES):
            sql_type = "numeric" if target.sql_type == "numeric" else "text"
            writers[position] = _digit_writer(column.sql_type, sql_type)
            columns[position] = Column(column.name, sql_type)

    def batches() -> Iterator[Batch]:
        for batch in dataset.batches:
            yield [
                [None if v is None else writers[n](v) for v in values] if n in writers else values
                for n, values in enumerate(batch)
            ]

    return Dataset(columns, batches())


def _digit_writer(source: str, target: str) -> Callable[[float], Any]:
    def write(number: float) -> Any:
        digits = repr(shortest_real(number) if source == "real" else number).removesuffix(".0")
        exact = Decimal(digits)
        if target == "numeric":
            return exact
        # Decimal spells NaN and Infinity as SQL does.
        return digits if exact.is_finite() else str(exact)

    return write


def _cast(column: Column, target: Target) -> sql.Composed:
    value: sql.Composable = sql.Identifier(column.name)
    if target.sql_type in _JSON_TYPES and column.sql_type not in ("text", "jsonb"):
        # A list or a number that came from a JSON column goes back into one.
        value = sql.SQL("madgpu._as_json({})").format(value)
    return sql.SQL("{}::{}").format(value, sql.SQL(target.sql_type))


def _refuse_changes(
    connection: psycopg.Connection[Any], staging: sql.Identifier, column: Column, target: Target
) -> None:
    source = column.sql_type.removesuffix("[]")
    # The server reads text by the rules of the column's type, and text or JSON hold any value.
    if source == "text" or target.element in (*TEXT_TYPES, *_JSON_TYPES):
        return
    if _is_same_type(column, target):
        return
    values = sql.SQL("{}").format(sql.Identifier(column.name))
    stored = sql.SQL("value::{}").format(sql.SQL(target.declared.removesuffix("[]")))
    if column.sql_type.endswith("[]"):
        if not target.sql_type.endswith("[]"):
            return  # A type such as pgvector's vector checks values in its cast.
        values = sql.SQL("unnest({})").format(values)
    if loss := _LOSSES.get((source, target.element)):
        is_changed, change = sql.SQL("value IS NOT NULL").format(), f"drop the {loss} of"
    else:
        is_changed, change = _differs(stored, source, target.element), "round"
    query = sql.SQL("SELECT value::text FROM (SELECT {} AS value FROM {}) v WHERE {} LIMIT 1")
    if changed := execute(connection, query.format(values, staging, is_changed)):
        raise bad_data(
            f'column "{column.name}" is {tables.short_type_name(target.declared)} in the table, '
            f"which would {change} {changed[0][0][:40]}; convert the data first, change the "
            f"column's type with ALTER TABLE, or load with {option('replace', True)}"
        )


def _differs(stored: sql.Composed, source: str, target: str) -> sql.Composed:
    """The condition that `value`, of the source type, is not what would be stored."""
    if not (target in _FLOATS and source in NUMBER_TYPES):
        return sql.SQL("{}::{} <> value").format(stored, sql.SQL(source))
    # No float is exactly 0.1, but one that prints as 0.1 has kept it.
    compared_as = "float8" if source in _FLOATS else "numeric"
    differs = sql.SQL(" AND ").join(
        sql.SQL("value <> to_char({}::float8, {})::numeric::{}").format(
            stored, f"9.{'9' * (digits - 1)}EEEE", sql.SQL(compared_as)
        )
        for digits in _DIGITS[target]
    )
    is_kept = "{0}::float8 = value" if source in _FLOATS else "{0} IN ('NaN', 'inf', '-inf')"
    return sql.SQL(f"CASE WHEN {is_kept} THEN false ELSE {{1}} END").format(stored, differs)
