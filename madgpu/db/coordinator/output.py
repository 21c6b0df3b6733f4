"""The table that predict writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from madgpu import errors
from madgpu.db.coordinator import store
from madgpu.db.coordinator.cluster import SECRET, Cluster
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.model.columns import Column
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.names import quote
from madgpu.protocol import requests


async def require_exact(session: Session, kept: Sequence[Column]) -> None:
    """Greenplum does not pass a call's settings to every process that reads the literals back."""
    at_risk = session.greenplum and any(column.type.element for column in kept)
    if at_risk and await session.callers_setting("array_nulls") == "off":
        raise MadgpuError("a kept array would lose its NULLs; SET array_nulls = on")


async def column_list(session: Session, kept: Sequence[Column], encoding: Encoding) -> str:
    columns = [(column.name, column.declared) for column in kept]
    for label in encoding.labels:
        suffix = f"_{label.name}" if len(encoding.labels) > 1 else ""
        label_type = await catalog.named_type(session, label.type_schema, label.type_name)
        if label_type is None:
            session.notice(f"the label's type, {label.type_name}, is gone: predictions are text")
        columns.append((f"prediction{suffix}", label_type or "text"))
        if isinstance(label, Categories):
            columns += [(f"confidence{suffix}", "real"), (f"probabilities{suffix}", "real[]")]
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise MadgpuError(
                f"the output would have two columns called {quote(name)}; list the others in keep"
            )
    return ", ".join(f"{quote(name)} {declared}" for name, declared in columns)


async def create(
    cluster: Cluster, name: str | None, columns: str, replace: bool, source: Table
) -> Table:
    session = cluster.session
    table = await catalog.target(session, name, "output")
    await store.require_writable(session, table)
    if table.oid is not None:
        if not replace:
            raise MadgpuError(
                f'output {table.sql} already exists; drop it, or give {{"replace": true}}',
                errors.DUPLICATE_TABLE,
            )
        if table.oid == source.oid or await store.model_tables(session, table):
            raise MadgpuError(f"output {table.sql} is the source or a model; choose another name")
        await session.change(f"DROP TABLE {table.sql}")
    await session.change(f"CREATE TABLE {table.sql} ({columns}){cluster.distribution}")
    return table


async def fill(group: WorkerGroup, table: Table, keeps: bool) -> int:
    """Stores the workers' predictions, a piece from each at a time, and counts the rows."""
    each, worker = group.cluster.on_each(sorted(group.workers))
    # OFFSET 0 keeps the planner from repeating a step for each of the row's columns.
    insert = (
        f"INSERT INTO {table.sql} SELECT (r).* FROM (SELECT line::{table.sql} AS r FROM"
        " (SELECT pg_catalog.unnest(lines) AS line FROM"
        f" (SELECT madgpu._predictions($1, {worker}, {keeps}) AS lines"
        f" FROM {each} OFFSET 0) AS pieces OFFSET 0) AS lines OFFSET 0) AS records"
    )
    # Each literal is read as it was written: a kept regclass, for one, depends on the path.
    settings = {**group.session.callers_path(), "array_nulls": "on", "xmloption": "content"}
    rows = 0
    while stored := await group.session.change(insert, SECRET, settings=settings):
        rows += stored
    await _report_unanswered(group)
    return rows


async def _report_unanswered(group: WorkerGroup) -> None:
    replies = (await group.ask(requests.CountUnanswered())).values()
    for column in sorted({column for reply in replies for column in reply.bad_ids}):
        found = [reply.bad_ids[column] for reply in replies if column in reply.bad_ids]
        group.session.notice(
            f"{sum(count for count, _ in found)} rows have no prediction, because column "
            f"{quote(column)} has an id outside its embedding, such as {found[0][1]}"
        )
    if count := sum(reply.not_finite for reply in replies):
        group.session.notice(
            f"{count} rows have no prediction, because the model's output is not finite for them; "
            "look for features far outside the training rows' range"
        )
