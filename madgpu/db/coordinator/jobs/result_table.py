"""The table that predict or embed writes."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu import errors
from madgpu.db.coordinator import store
from madgpu.db.coordinator.cluster import SECRET, Cluster
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.model.columns import Column
from madgpu.model.description import Json
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.names import quote
from madgpu.protocol import requests
from madgpu.protocol.replies import Unanswered

# Each one's type as SQL, by its name.
Columns = dict[str, str]


def kept_columns(source: Source, encoding: Encoding, keep: str | None) -> list[Column]:
    if keep is not None:
        return source.listed(keep, "keep") if keep.strip() else []
    features = encoding.by_column()
    return [column for column in source.columns.values() if column.name not in features]


async def columns_for(session: Session, kept: Sequence[Column], encoding: Encoding) -> Columns:
    columns = [(column.name, column.declared) for column in kept]
    for label in encoding.labels:
        suffix = f"_{label.name}" if len(encoding.labels) > 1 else ""
        label_type = await catalog.named_type(session, label.type_schema, label.type_name)
        if label_type is None:
            session.notice(f"the label's type, {label.type_name}, is gone: predictions are text")
        columns.append((f"prediction{suffix}", label_type or "text"))
        if isinstance(label, Categories):
            columns += [(f"confidence{suffix}", "real"), (f"probabilities{suffix}", "real[]")]
    return distinct(columns)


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
    """A cast might round a prediction."""
    for name, declared in columns.items():
        if present.get(name) != declared:
            found = f"has it as {present[name]}" if name in present else "lacks it"
            raise MadgpuError(
                f"the predictions have a column {quote(name)} of type {declared}, but output "
                f"{table.sql} {found}; alter the table, change keep, or give replace instead",
                errors.WRONG_OBJECT if name in present else errors.UNDEFINED_COLUMN,
            )


@dataclass
class Output:
    """It is locked ahead of the job, which must not wait for a lock once it has a GPU."""

    session: Session
    table: Table
    columns: Columns
    # A table that has just these columns, in this order.
    row_type: Table
    is_outdated: bool = False

    @classmethod
    async def claim(
        cls, cluster: Cluster, name: str | None, columns: Columns, options: Json, source: Table
    ) -> Output:
        session, replace, append = cluster.session, options.get("replace"), options.get("append")
        if replace and append:
            raise MadgpuError("give either replace, to start afresh, or append, to add rows")
        found = await catalog.find(session, name, "output") if append else None
        table = found or await catalog.target(session, name, "output")
        await store.require_writable(session, table)
        if table.oid is None:
            await _create(cluster, table, columns)
            return cls(session, table, columns, table)
        if not (replace or append):
            raise MadgpuError(
                f'output {table.sql} already exists; drop it, or give {{"replace": true}} or '
                '{"append": true}',
                errors.DUPLICATE_TABLE,
            )
        if table.oid == source.oid or await store.is_model(session, table):
            raise MadgpuError(f"output {table.sql} is the source or a model; choose another name")
        if table.kind not in ("r", "p"):
            raise MadgpuError(
                f"output {table.sql} is not a table; choose another name", errors.WRONG_OBJECT
            )
        present = {n: c.declared for n, c in (await catalog.columns_of(session, table)).items()}
        output, same = cls(session, table, columns, table), [*present.items()] == [*columns.items()]
        if append:
            _require_room(table, present, columns)
            if not same:
                output.row_type = Table("pg_temp", f"madgpu_row_{secrets.token_hex(8)}")
                await _create(cluster, output.row_type, columns, " ON COMMIT DROP")
            # LOCK would take more than the right to insert.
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
        """Only once the source has been read, since that may be a view of this table."""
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

    async def fill(self, group: WorkerGroup, keeps: bool) -> int:
        """Stores the workers' predictions, a piece from each at a time, and counts the rows."""
        each, worker = group.cluster.on_each(sorted(group.workers))
        # OFFSET 0 keeps the planner from repeating a step for each of the row's columns.
        row = f"line::{self.row_type.sql}"
        # Greenplum does not pass a call's settings to every process that reads the literals back.
        if self.session.greenplum and await self.session.callers_setting("array_nulls") == "off":
            row = f"madgpu._exact_row(line, NULL::{self.row_type.sql})"
        records = (
            f"SELECT {row} AS r FROM"
            " (SELECT pg_catalog.unnest(lines) AS line FROM"
            f" (SELECT madgpu._predictions($1, {worker}, {keeps}) AS lines"
            f" FROM {each} OFFSET 0) AS pieces OFFSET 0) AS lines OFFSET 0"
        )
        rows, handed = 0, None
        while True:
            while stored := await self._insert(records):
                rows += stored
            # A trigger may have taken a whole piece elsewhere.
            replies = [*(await group.ask(requests.CountUnanswered())).values()]
            if all(reply.finished for reply in replies):
                _report_unanswered(self.session, replies)
                return rows
            if handed == (handed := sum(reply.pieces for reply in replies)):
                raise MadgpuError(
                    f"a rule on output {self.table.sql} discards inserts; choose another table",
                    errors.WRONG_OBJECT,
                )


def _report_unanswered(session: Session, replies: Sequence[Unanswered]) -> None:
    for column in sorted({column for reply in replies for column in reply.bad_ids}):
        found = [reply.bad_ids[column] for reply in replies if column in reply.bad_ids]
        session.notice(
            f"{sum(count for count, _ in found)} rows have no prediction, because column "
            f"{quote(column)} has an id outside its embedding, such as {found[0][1]}"
        )
    if count := sum(reply.not_finite for reply in replies):
        session.notice(
            f"{count} rows have no prediction, because the model's output is not finite for them; "
            "look for features far outside the training rows' range"
        )
