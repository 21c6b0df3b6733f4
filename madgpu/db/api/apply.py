"""madgpu.apply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from madgpu.common import limits
from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError
from madgpu.common.options import Rule, boolean, choice, column_names, integer, parse_options
from madgpu.common.placement_options import PLACEMENT_RULES
from madgpu.db.coordinator.functions import signature
from madgpu.db.coordinator.functions.arguments import typed_arguments
from madgpu.db.coordinator.functions.function_run import FunctionRun
from madgpu.db.coordinator.functions.group_run import GroupRun
from madgpu.db.coordinator.functions.scanning import Scanning
from madgpu.db.coordinator.functions.wire import Wire
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.jobs.result_table import ResultTable
from madgpu.db.coordinator.jobs.row_feed import RowFeed
from madgpu.db.coordinator.jobs.worker_group import running_job
from madgpu.db.coordinator.sources.opening import open_source
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime.session import Session
from madgpu.devices.placement.options import Placement
from madgpu.worker.workloads.function import PROGRAM

_RULES: dict[str, Rule] = {
    **PLACEMENT_RULES,
    "replace": boolean,
    "append": boolean,
    "columns": column_names,
    "batch_rows": integer(1, limits.BATCH_SIZE),
    "distributed": boolean,
    "on_error": choice("fail", "skip"),
}


def _check_combination(options: Mapping[str, Any], group_by: str | None) -> None:
    if group_by is None and options.get("on_error") == "skip":
        raise MadgpuError(
            '"on_error" skips groups, so it needs group_by; give that, or leave it out'
        )
    if group_by is not None and options.get("distributed"):
        raise MadgpuError(
            '"distributed" runs one program over all rows, and group_by runs one for each group; '
            "give only one of them"
        )


def _columns(source: Source, names: str | list[str] | None) -> list[Column]:
    if names is None:
        if not source.columns:
            raise MadgpuError(f"source {source.table.sql} has no columns; choose another table")
        return list(source.columns.values())
    return source.chosen(names, "columns")


async def apply(
    session: Session,
    function: str | None,
    source: str | None,
    output: str | None,
    arguments: str | None,
    group_by: str | None,
    options: str | None,
) -> int:
    given = parse_options(options, _RULES)
    _check_combination(given, group_by)
    placement = Placement.from_options(given)
    found, wire = await signature.find(session, function), await Wire.of(session)
    values = await typed_arguments(session, wire, found, arguments)
    cluster = await cluster_for(session, placement.workers)
    cluster.prepare_scans()
    opened = await open_source(session, source, "source")
    keys = [] if group_by is None else opened.listed(group_by, "group_by")
    scanning = Scanning(opened, wire, _columns(opened, given.get("columns")), keys)
    await scanning.require_readable()
    feed = None if keys else await RowFeed.of(cluster, opened)
    groups = await scanning.count_groups() if keys else None
    results = {column.name: column.declared for column in found.results}
    table = await ResultTable.claim(cluster, output, results, given, opened.table)
    if feed.is_empty if feed else not groups:
        await table.clear()
        return 0
    async with running_job(cluster, placement, PROGRAM, found.name, groups) as group:
        run = FunctionRun(group, found, values, scanning, table, given)
        if feed:
            return await run.over_shards(feed)
        return await GroupRun(run, groups or 0, given.get("workers", limits.GROUPS)).over_groups()
