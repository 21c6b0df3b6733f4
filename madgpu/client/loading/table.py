"""Writing a dataset into a table by binary COPY. The caller holds the transaction."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psycopg
from psycopg import sql

from madgpu.client.loading.dataset import (
    Column,
    Dataset,
    Note,
    bad_data,
    require_columns,
    unused_name,
)
from madgpu.client.statements import execute
from madgpu.errors import LIMIT_EXCEEDED, UNDEFINED_COLUMN, MadgpuError, suggestion

_MAX_COLUMNS = 1600
_MAX_NAME_BYTES = 63
# A distribution key must fit in one row of Greenplum's catalog.
_MAX_HASHED_COLUMNS = 100
# Files of bounding boxes often have an xmin and an xmax.
_SYSTEM_COLUMNS = ("xmin", "xmax", "cmin", "cmax", "ctid", "tableoid", "gp_segment_id")
# A cast to one of these rounds without complaint.
_ROUNDING_TYPES = ("smallint", "integer", "bigint", "date")
_CATALOG_NAMES = {
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "timestamptz",
    "time without time zone": "time",
}


def temporary_name() -> str:
    return f"pg_temp.madgpu_{uuid.uuid4().hex}"


def with_storable_names(dataset: Dataset, note: Note) -> Dataset:
    if len(dataset.columns) > _MAX_COLUMNS:
        raise MadgpuError(
            f"the data has {len(dataset.columns)} columns and a table holds {_MAX_COLUMNS}; "
            "load the features as one array, from NumPy or a .npz file",
            LIMIT_EXCEEDED,
        )
    columns: dict[str, Column] = {}
    for number, column in enumerate(dataset.columns, 1):
        name = _shortened(column.name, _MAX_NAME_BYTES) or f"column_{number}"
        if name in _SYSTEM_COLUMNS:
            name += "_"
        if name in columns:
            taken = {*columns, *(each.name for each in dataset.columns)}
            name = unused_name(_shortened(name, _MAX_NAME_BYTES - 5), number, taken)
        if name != column.name:
            note(f'the database does not allow the column name "{column.name}"; it is "{name}"')
        columns[name] = replace(column, name=name)
    return Dataset(list(columns.values()), dataset.batches)


def create_table(
    connection: psycopg.Connection[Any],
    table: sql.Identifier,
    dataset: Dataset,
    key: str | None = None,
    *,
    repeatable: bool = False,
) -> int:
    """With `repeatable`, the same rows go to the same segments of Greenplum each time."""
    definitions = [
        sql.SQL("{} {}").format(sql.Identifier(column.name), sql.SQL(column.sql_type))
        for column in dataset.columns
    ]
    distribution: sql.Composable = sql.SQL("")
    if key is not None:
        require_columns([key], [column.name for column in dataset.columns])
        definitions.append(sql.SQL("PRIMARY KEY ({})").format(sql.Identifier(key)))
    elif _is_greenplum(connection):
        # The default, a hash of the first column, could put each class on a segment of its own.
        distribution = _by_content(dataset) if repeatable else sql.SQL("DISTRIBUTED RANDOMLY")
    execute(
        connection,
        sql.SQL("CREATE TABLE {} ({}) {}").format(
            table, sql.SQL(", ").join(definitions), distribution
        ),
    )
    return _copy(connection, table, dataset)


def append_to_table(
    connection: psycopg.Connection[Any], table: sql.Identifier, dataset: Dataset
) -> int:
    types = column_types(connection, table)
    names = [_matching_name(column.name, list(types)) for column in dataset.columns]
    columns = [replace(column, name=name) for column, name in zip(dataset.columns, names)]
    dataset = Dataset(columns, dataset.batches)
    if all(column.sql_type == types[column.name] for column in columns):
        return _copy(connection, table, dataset)
    # Binary COPY converts nothing, so other types go through a table of their own.
    staging = sql.Identifier(*temporary_name().split("."))
    rows = create_table(connection, staging, dataset)
    for column in columns:
        _refuse_rounding(connection, staging, column, types[column.name])
    casts = [sql.SQL("{}::{}").format(sql.Identifier(n), sql.SQL(types[n])) for n in names]
    execute(
        connection,
        sql.SQL("INSERT INTO {} ({}) SELECT {} FROM {}").format(
            table, _name_list(columns), sql.SQL(", ").join(casts), staging
        ),
    )
    execute(connection, sql.SQL("DROP TABLE {}").format(staging))
    return rows


def column_types(connection: psycopg.Connection[Any], table: sql.Identifier) -> dict[str, str]:
    # Without the length, a cast to varchar(n) cannot cut a value short.
    columns = execute(
        connection,
        "SELECT attname, format_type(atttypid, -1) FROM pg_attribute"
        " WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        [table.as_string(connection)],
    )
    return {name: _CATALOG_NAMES.get(sql_type) or sql_type for name, sql_type in columns}


def _shortened(name: str, size: int) -> str:
    return name.encode()[:size].decode(errors="ignore")


def _is_greenplum(connection: psycopg.Connection[Any]) -> bool:
    query = "SELECT 1 WHERE to_regclass('pg_catalog.gp_segment_configuration') IS NOT NULL"
    return bool(execute(connection, query))


def _by_content(dataset: Dataset) -> sql.Composed:
    step = math.ceil(len(dataset.columns) / _MAX_HASHED_COLUMNS)
    return sql.SQL("DISTRIBUTED BY ({})").format(_name_list(dataset.columns[::step]))


def _name_list(columns: Sequence[Column]) -> sql.Composed:
    return sql.SQL(", ").join(sql.Identifier(column.name) for column in columns)


def _matching_name(name: str, present: Sequence[str]) -> str:
    matches = [name] if name in present else [n for n in present if n.lower() == name.lower()]
    if len(matches) != 1:
        raise MadgpuError(
            f'the table has no column "{name}"{suggestion(name, present)} '
            "Rename it, or name the others with --columns",
            UNDEFINED_COLUMN,
        )
    return matches[0]


def _refuse_rounding(
    connection: psycopg.Connection[Any], staging: sql.Identifier, column: Column, target: str
) -> None:
    if target.removesuffix("[]") not in _ROUNDING_TYPES or column.sql_type in ("text", target):
        return
    query = sql.SQL("SELECT {0}::text FROM {1} WHERE {0}::{2}::{3} <> {0} LIMIT 1").format(
        sql.Identifier(column.name), staging, sql.SQL(target), sql.SQL(column.sql_type)
    )
    if rounded := execute(connection, query):
        raise bad_data(
            f'column "{column.name}" is {target} in the table, which would round '
            f"{rounded[0][0][:40]}; change its type with ALTER TABLE, or load with --replace"
        )


def _copy(connection: psycopg.Connection[Any], table: sql.Identifier, dataset: Dataset) -> int:
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT binary)").format(
        table, _name_list(dataset.columns)
    )
    rows = 0
    with connection.cursor() as cursor, cursor.copy(statement) as copy:
        # Arrays are encoded already, and bytea passes bytes through as they are.
        copy.set_types(
            ["bytea" if c.sql_type.endswith("[]") else c.sql_type for c in dataset.columns]
        )
        for batch in dataset.batches:
            for row in zip(*batch):
                copy.write_row(row)
            rows += len(batch[0])
    return rows
