"""The table that receives the result rows of a job's workers."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.jobs.cluster import SECRET, Cluster
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.protocol import requests

# Each column's type as SQL, by the column's name.
Columns = dict[str, str]


def distinct(columns: Sequence[tuple[str, str]]) -> Columns:
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise MadgpuError(
                f"the output would have two columns called {quote(name)}; list the others in keep"
            )
    return dict(columns)


async def _create(cluster: Cluster, table: Table, columns: Columns, more: str = "") -> None:
    listed = ", ".join(f"{quote(name)} {declared}" for name, declared in columns.items())
    await cluster.session.change(f"CREATE TABLE {table.sql} ({listed}){more}{cluster.distribution}")


def _require_room(table: Table, present: Columns, columns: Columns) -> None:
    """Requires the table to have each column with its exact type, since a cast might round."""
    for name, declared in columns.items():
        if present.get(name) != declared:
            found = f"has it as {present[name]}" if name in present else "lacks it"
            raise MadgpuError(
                f"the results have a column {quote(name)} of type {declared}, but output "
                f"{table.sql} {found}; alter the table, or give replace instead",
                errors.WRONG_OBJECT if name in present else errors.UNDEFINED_COLUMN,
            )


@dataclass
class ResultTable:
    """The table is locked before the job starts, since a job must not wait once it has a GPU."""

    session: Session
    table: Table
    columns: Columns
    # A table that has just these columns, in this order.
    row_type: Table
    is_outdated: bool = False

    @classmethod
    async def claim(
        cls,
        cluster: Cluster,
        name: str | None,
        columns: Columns,
        options: Mapping[str, Any],
        source: Table,
        hash_column: str | None = None,
    ) -> ResultTable:
        """With `hash_column`, an existing table is kept for a refresh, and gains that column."""
        session, replace, append = cluster.session, options.get("replace"), options.get("append")
        if replace and append:
            raise MadgpuError("give either replace, to start afresh, or append, to add rows")
        append = append or (hash_column is not None and not replace)
        found = await catalog.find(session, name, "output") if append else None
        table = found or await catalog.target(session, name, "output")
        await catalog.require_writable(session, table)
        if table.oid is None:
            await _create(cluster, table, columns)
            return cls(session, table, columns, table)
        if not (replace or append):
            raise MadgpuError(
                f'output {table.sql} already exists; drop it, or give {{"replace": true}} or '
                '{"append": true}',
                errors.DUPLICATE_TABLE,
            )
        if table.oid == source.oid or await catalog.is_model(session, table):
            raise MadgpuError(f"output {table.sql} is the source or a model; choose another name")
        if table.kind not in ("r", "p"):
            raise MadgpuError(
                f"output {table.sql} is not a table; choose another name", errors.WRONG_OBJECT
            )
        if append and hash_column:
            # Refreshes take turns. On Greenplum their DELETE needs the stronger lock in any case.
            mode = "EXCLUSIVE" if session.greenplum else "SHARE ROW EXCLUSIVE"
            await session.change(f"LOCK TABLE {table.sql} IN {mode} MODE")
            await session.new_snapshot()
        present = {n: c.declared for n, c in (await catalog.columns_of(session, table)).items()}
        if append and hash_column and hash_column not in present:
            present[hash_column] = columns[hash_column]
            _require_room(table, present, columns)
            session.notice(f"output {table.sql} was made without a key, so all its rows are redone")
            await session.change(
                f"ALTER TABLE {table.sql} ADD {hash_column} {columns[hash_column]}"
            )
        output, same = cls(session, table, columns, table), [*present.items()] == [*columns.items()]
        if append:
            _require_room(table, present, columns)
            if not same:
                output.row_type = Table("pg_temp", f"madgpu_row_{secrets.token_hex(8)}")
                await _create(cluster, output.row_type, columns, " ON COMMIT DROP")
            # This locks the table. LOCK itself would need more than the right to insert.
            await output._insert(f"SELECT NULL::{output.row_type.sql} AS r LIMIT 0")
        elif same:
            await session.change(f"LOCK TABLE {table.sql} IN ACCESS EXCLUSIVE MODE")
            output.is_outdated = True
        else:
            session.notice(
                f"output {table.sql} has other columns, so it loses its grants and indexes"
            )
            await session.change(f"DROP TABLE {table.sql}")
            await _create(cluster, table, columns)
        return output

    async def clear(self) -> None:
        """Removes the old rows. Call it after the source is read, which may be a view of this
        table.
        """
        if self.is_outdated:
            await self.session.change(f"TRUNCATE {self.table.sql}")

    async def _insert(self, records: str) -> int:
        listed = ", ".join(map(quote, self.columns))
        # Each literal is read as it was written: a kept regclass, for one, depends on the path.
        settings = {**self.session.callers_path(), "xmloption": "content"}
        return await self.session.change(
            f"INSERT INTO {self.table.sql} ({listed}) SELECT (r).* FROM ({records}) AS records",
            SECRET,
            settings=settings,
        )

    async def store_next(self, group: WorkerGroup, workers: Collection[int]) -> int:
        """Stores the next piece of each of these workers' result rows, and counts the rows."""
        each, worker = group.cluster.on_each(sorted(workers))
        # OFFSET 0 keeps the planner from repeating a step for each of the row's columns.
        row = f"line::{self.row_type.sql}"
        # Greenplum does not pass a call's settings to every process that reads the literals back.
        if self.session.greenplum and await self.session.callers_setting("array_nulls") == "off":
            row = f"madgpu._exact_row(line, NULL::{self.row_type.sql})"
        return await self._insert(
            f"SELECT {row} AS r FROM"
            " (SELECT pg_catalog.unnest(lines) AS line FROM"
            f" (SELECT madgpu._fetch_rows($1, {worker}) AS lines"
            f" FROM {each} OFFSET 0) AS pieces OFFSET 0) AS lines OFFSET 0"
        )

    async def fill(self, group: WorkerGroup) -> int:
        """Stores all the workers' result rows, and counts them."""
        rows, handed = 0, None
        while True:
            while stored := await self.store_next(group, group.workers):
                rows += stored
            # A trigger may have sent a whole piece to another table, so a count of zero is not the
            # end.
            replies = [*(await group.ask(requests.CountFetched())).values()]
            if all(reply.finished for reply in replies):
                return rows
            if handed == (handed := sum(reply.pieces for reply in replies)):
                raise self.discarding_error()

    def discarding_error(self) -> MadgpuError:
        """The error for an insert that fetched nothing from the workers."""
        return MadgpuError(
            f"a rule on output {self.table.sql} discards inserts; choose another table",
            errors.WRONG_OBJECT,
        )
