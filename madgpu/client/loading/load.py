"""Loads a file or data from memory into a table. The caller holds the transaction."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from madgpu.client.loading import appending
from madgpu.client.loading import table as tables
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import Dataset, Note
from madgpu.client.loading.files import read_file
from madgpu.client.names import existing_table, table_identifier
from madgpu.client.spelling import option
from madgpu.client.statements import execute
from madgpu.common.errors import DUPLICATE_TABLE, MadgpuError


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
    to_replace, to_append = option("replace", True), option("append", True)
    if replace and append:
        raise MadgpuError(f"{to_replace} and {to_append} contradict each other; give one")
    existing = existing_table(connection, name)
    if existing and not (replace or append):
        raise MadgpuError(
            f"table {name} already exists; use {to_replace}, {to_append} or another name",
            DUPLICATE_TABLE,
        )
    if existing and append:
        # The table's types say whether 1.10 in a CSV file is a code or a number.
        types = {n.lower(): t.sql_type for n, t in appending.targets(connection, existing).items()}
        options = dataclasses.replace(
            options,
            text_in_table={n for n in types if types[n] in appending.TEXT_TYPES},
            numbers_in_table={n for n in types if types[n] in appending.NUMBER_TYPES},
        )
    dataset = tables.with_storable_names(read(data, columns, options, note), note)
    table = existing or table_identifier(name)
    if existing and append:
        if key is not None:
            note(f"{option('key')} has no effect, because table {name} already exists")
        rows = appending.append_to_table(connection, table, dataset)
    else:
        if existing:
            execute(connection, sql.SQL("DROP TABLE {}").format(table))
        rows = tables.create_table(connection, table, dataset, key)
    return {"table": name, "rows": rows, "columns": tables.column_types(connection, table)}


def read(
    data: Any,
    columns: Sequence[str] | None,
    options: CsvOptions,
    note: Note,
    *,
    restore_index: bool = True,
) -> Dataset:
    """Without `restore_index`, a Parquet file gives only the named columns that it stores."""
    if isinstance(data, (str, os.PathLike)):
        return read_file(
            Path(data).expanduser(), columns, options, note, restore_index=restore_index
        )
    from madgpu.client.loading.in_memory import read_in_memory

    options.require_unused()
    return read_in_memory(data, columns)
