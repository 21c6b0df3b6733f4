"""Runs `predict` or `embed` on a table or on data from memory, and reads the result."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from psycopg import sql

from madgpu.client import few_rows, sources
from madgpu.client.loading.dataset import Note
from madgpu.client.names import table_identifier
from madgpu.client.results import Result
from madgpu.client.session import Session
from madgpu.client.sources import ROW_NUMBER


def run(
    session: Session,
    note: Note,
    function: str,
    model: str,
    source: Any,
    output: str | None,
    keep: str | None,
    options: Mapping[str, Any],
) -> Result | int:
    """Return the rows. With `output`, store them in that table and return their number."""
    data = sources.with_model_names(session, model, source)
    if function == "predict" and output is None and not options:
        with session.atomic():
            small = few_rows.as_small_dataset(sources.without_index(data), note)
            result = few_rows.predict(session, model, small, keep) if small else None
        if result is not None:
            return result
    with sources.scoring_table(session, model, data, note, numbered=True) as table:
        if table.is_temporary and keep is not None:
            keep = f"{ROW_NUMBER}, {keep}" if keep else ROW_NUMBER
        call = partial(session.call, function, model=model, source=table.table, keep=keep)
        if output is not None:
            return int(call(output=output, options=options).rows[0][function])
        with sources.temporary_table(session) as temporary:
            call(output=temporary, options=options)
            return read(session, temporary, is_numbered=table.is_temporary)


def read(session: Session, output: str, *, is_numbered: bool) -> Result:
    order = sql.SQL(f"ORDER BY {ROW_NUMBER}" if is_numbered else "")
    result = session.query(sql.SQL("SELECT * FROM {} {}").format(table_identifier(output), order))
    if is_numbered:
        result.columns.remove(ROW_NUMBER)
        for row in result.rows:
            del row[ROW_NUMBER]
    return result
