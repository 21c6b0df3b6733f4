"""Predicts for a few rows from memory without making a table, so it also works on a standby."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sized
from typing import Any

from psycopg import sql

from madgpu.client.loading.dataset import Dataset, Note
from madgpu.client.loading.table import with_storable_names
from madgpu.client.results import Result
from madgpu.client.session import EncodedArray, Session
from madgpu.common import errors
from madgpu.common.errors import MadgpuError

_MOST_ROWS = 1000
# Each cell is a parameter, and a statement may have at most 65,535 parameters.
_MOST_CELLS = 30_000
# These errors mean that no scoring process can run the model. A worker may still be able to.
_NO_SCORER = (errors.OUT_OF_MEMORY, errors.WORKER_FAILED, errors.DISK_FULL, errors.NOT_READY)


def as_small_dataset(data: Any, note: Note) -> Dataset | None:
    if isinstance(data, (str, os.PathLike)):
        return None
    from madgpu.client.loading.in_memory import named_columns, read_in_memory

    columns = list(named_columns(data).values())
    rows = len(columns[0]) if columns and isinstance(columns[0], Sized) else 0
    if not 0 < rows <= min(_MOST_ROWS, _MOST_CELLS // max(1, len(columns))):
        return None
    dataset = read_in_memory(data)
    first, *more = itertools.islice(dataset.batches, 2)
    return None if more else with_storable_names(Dataset(dataset.columns, [first]), note)


def _echo(session: Session, dataset: Dataset) -> Result:
    """Send the rows to the server and read them back, each with its JSON in a last column."""
    (batch,), columns = dataset.batches, dataset.columns
    arrays = [column.sql_type.endswith("[]") for column in columns]
    casts = ", ".join(f"%s::{column.sql_type}" for column in columns)
    parameters = [
        EncodedArray(value) if is_array and value is not None else value
        for row in zip(*batch)
        for value, is_array in zip(row, arrays)
    ]
    # psycopg would take a percent sign in a name for a placeholder.
    names = sql.SQL(", ").join(sql.Identifier(each.name.replace("%", "%%")) for each in columns)
    statement = sql.SQL(
        "SELECT madgpu_input.*, madgpu._as_json(madgpu_input.*)::text AS ctid"
        " FROM (VALUES {}) AS madgpu_input({})"
    ).format(sql.SQL(", ".join([f"({casts})"] * len(batch[0]))), names)
    return session.query(statement, parameters)


def predict(session: Session, model: str, dataset: Dataset, keep: str | None) -> Result | None:
    """Return the predictions, or None if the rows must be scored from a table instead."""
    types = json.dumps({column.name: column.sql_type for column in dataset.columns})
    given = _echo(session, dataset).rows
    try:
        # The JSON is called ctid, because no column of a dataset can have a system column's name.
        rows = [row["ctid"] for row in given]
        (row,) = session.call("_predict_rows", model=model, types=types, rows=rows, keep=keep).rows
    except MadgpuError as error:
        if error.sqlstate in _NO_SCORER:
            return None
        error.args = (str(error).replace('"pg_temp"."input"', "the data"),)
        raise
    if not row["_predict_rows"]:
        return None
    (found,) = row["_predict_rows"]
    fields = sql.SQL(", ").join(
        sql.SQL("(fields ->> {})::{} AS {}").format(n, sql.SQL(kind), sql.Identifier(name))
        for n, (name, kind) in enumerate(found["added"], 1)
    )
    # WITH ORDINALITY on this function crashes Greenplum 6's ORCA.
    numbered = [[place, *row] for place, row in enumerate(found["rows"])]
    added = session.query(
        sql.SQL(
            "SELECT {} FROM pg_catalog.json_array_elements({}) AS t(fields)"
            " ORDER BY (fields ->> 0)::integer"
        ).format(fields, json.dumps(numbered, ensure_ascii=False))
    )
    kept = found["kept"]
    return Result(
        [*kept, *added.columns],
        [{**{name: own[name] for name in kept}, **new} for own, new in zip(given, added.rows)],
    )
