"""One load, from a file or from memory into a table. The caller holds the transaction."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from madgpu.client.loading import table as tables
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import Dataset, Note
from madgpu.client.loading.files import read_file
from madgpu.client.names import existing_table, table_identifier
from madgpu.client.statements import execute
from madgpu.errors import DUPLICATE_TABLE, MadgpuError

_TEXT_TYPES = ("text", "character varying", "bpchar")


def load(
    connection: psycopg.Connection[Any],
    data: Any,
    name: str,
    *,
    replace: bool,
    append: bool,
    key: str | None,
    columns: Sequence[str] | None,
    options: CsvOptions,
    note: Note,
) -> dict[str, Any]:
    if replace and append:
        raise MadgpuError("--replace and --append contradict each other; give one")
    existing = existing_table(connection, name)
    if existing and not (replace or append):
        raise MadgpuError(
            f"table {name} already exists; use --replace, --append or another name", DUPLICATE_TABLE
        )
    if existing and append:
        # Otherwise a code such as 1.10 would be read as a number and stored as 1.1.
        types = tables.column_types(connection, existing)
        text = {column.lower() for column, sql_type in types.items() if sql_type in _TEXT_TYPES}
        options = dataclasses.replace(options, text_in_table=text)
    dataset = tables.with_storable_names(read(data, columns, options, note), note)
    table = existing or table_identifier(name)
    if existing and append:
        if key is not None:
            note(f"--key has no effect, because table {name} already exists")
        rows = tables.append_to_table(connection, table, dataset)
    else:
        if existing:
            execute(connection, sql.SQL("DROP TABLE {}").format(table))
        rows = tables.create_table(connection, table, dataset, key)
    return {"table": name, "rows": rows, "columns": tables.column_types(connection, table)}


def read(data: Any, columns: Sequence[str] | None, options: CsvOptions, note: Note) -> Dataset:
    if isinstance(data, (str, os.PathLike)):
        return read_file(Path(data).expanduser(), columns, options, note)
    from madgpu.client.loading.in_memory import read_in_memory

    options.require_unused()
    return read_in_memory(data, columns)
