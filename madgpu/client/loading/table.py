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
    require_columns,
    unused_name,
)
from madgpu.client.statements import execute
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError

_MAX_COLUMNS = 1600
_MAX_NAME_BYTES = 63
# A distribution key must fit in one row of Greenplum's catalog.
_MAX_HASHED_COLUMNS = 100
# Files of bounding boxes often have an xmin and an xmax.
_SYSTEM_COLUMNS = ("xmin", "xmax", "cmin", "cmax", "ctid", "tableoid", "gp_segment_id")
_CATALOG_NAMES = {
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "timestamptz",
    "time without time zone": "time",
    "time with time zone": "timetz",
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
    return copy_rows(connection, table, dataset)


def column_types(connection: psycopg.Connection[Any], table: sql.Identifier) -> dict[str, str]:
    columns = execute(
        connection,
        "SELECT attname, format_type(atttypid, -1) FROM pg_attribute"
        " WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        [table.as_string(connection)],
    )
    return {name: short_type_name(sql_type) for name, sql_type in columns}


def short_type_name(name: str) -> str:
    return _CATALOG_NAMES.get(name, name)


def _shortened(name: str, size: int) -> str:
    return name.encode()[:size].decode(errors="ignore")


def _is_greenplum(connection: psycopg.Connection[Any]) -> bool:
    query = "SELECT 1 WHERE to_regclass('pg_catalog.gp_segment_configuration') IS NOT NULL"
    return bool(execute(connection, query))


def _by_content(dataset: Dataset) -> sql.Composed:
    step = math.ceil(len(dataset.columns) / _MAX_HASHED_COLUMNS)
    return sql.SQL("DISTRIBUTED BY ({})").format(name_list(dataset.columns[::step]))


def name_list(columns: Sequence[Column]) -> sql.Composed:
    return sql.SQL(", ").join(sql.Identifier(column.name) for column in columns)


def copy_rows(connection: psycopg.Connection[Any], table: sql.Identifier, dataset: Dataset) -> int:
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT binary)").format(
        table, name_list(dataset.columns)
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
