"""Opens a source: locks it, and finds a way to scan it."""

from __future__ import annotations

import secrets
from dataclasses import replace

from madgpu.common import errors
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.sources import madlib
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.db.runtime.statements import DatabaseError


async def open_source(session: Session, name: str | None, what: str) -> Source:
    """Opens any table or view. It takes a new snapshot, so open all sources before reading one."""
    table = await catalog.existing(session, name, what)
    copy = await _lock(session, table)
    await session.new_snapshot()
    source = await Source.of(session, await catalog.existing(session, table.sql, what))
    if copy:
        source = replace(source, relation=copy.sql, spread=True)
    return await madlib.unpacked(source)


async def _lock(session: Session, table: Table) -> Table | None:
    """Locks all that the source reads, such as partitions and a view's tables, by planning a query.

    madgpu's own scans do not use ORCA, which cannot be made to leave rows on their segments. So a
    view that only ORCA can plan is copied to a temporary table, and that table is returned.
    """
    if not (session.greenplum and table.kind == "v"):
        await session.scan(f"SELECT 1 FROM {table.sql} LIMIT 0")
        return None
    columns = (await catalog.columns_of(session, table)).values()
    readable = ", ".join(quote(column.name) for column in columns if column.readable)
    query, settings = f"SELECT {readable or 1} FROM {table.sql}", session.callers_path()
    try:
        await session.rows(f"{query} LIMIT 0", settings=settings, guarded=True)
        return None
    except DatabaseError as error:
        if error.sqlstate not in (errors.NOT_SUPPORTED, errors.INTERNAL_ERROR):
            raise
    copy = Table("pg_temp", f"madgpu_source_{secrets.token_hex(8)}")
    await session.change(
        f"CREATE TEMPORARY TABLE {copy.sql} ON COMMIT DROP AS {query} DISTRIBUTED RANDOMLY",
        settings={**settings, "optimizer": await session.callers_setting("optimizer")},
    )
    session.notice(f"only ORCA can plan {table.sql}, so its rows are copied to a temporary table")
    return copy
