"""madgpu.reserve, which holds GPUs for a program outside the database."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.options import Rule, integer, parse_options, short_text
from madgpu.common.placement_options import PLACEMENT_RULES
from madgpu.db.coordinator.jobs import reservations
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.jobs.worker_group import running_job
from madgpu.db.runtime import process
from madgpu.db.runtime.session import Row, Session
from madgpu.db.segment.host_settings import host_settings
from madgpu.devices.placement.cluster import Segment
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.reservations import Reservation
from madgpu.protocol import Program

_RULES: dict[str, Rule] = {
    "gpus": integer(1, 1_000_000),
    "hostname": short_text,
    **{key: PLACEMENT_RULES[key] for key in ("gpu_fraction", "same_gpu_model", "wait_seconds")},
}
_PID = integer(1, 2**31 - 1)
# What the views `jobs` and `usage` show in the place of a model.
_LABEL = "reservation"
# Each of these would end a reservation that is merely long. A server has only some of them.
_TIMEOUTS = (
    "idle_in_transaction_session_timeout",
    "idle_session_timeout",
    "transaction_timeout",
    "gp_vmem_idle_resource_timeout",
)


async def reserve(
    session: Session, options: str | None, past_commit: bool = False, held_for: int | None = None
) -> list[Row]:
    """The last two arguments, and the last two keys of a row, are for `madgpu._reserve`."""
    chosen = parse_options(options, _RULES)
    placement = replace(
        Placement.from_options(chosen), device="gpu", max_gpus=chosen.get("gpus", 1)
    )
    cluster = await cluster_for(session)
    segments, first = _one_of_each_host(cluster.segments, chosen), reservations.next_holder()
    for name in _TIMEOUTS:
        if process.setting(name) not in (None, "0"):
            await session.value(f"SELECT set_config($1, '0', {not past_commit})", name)
    async with running_job(cluster, placement, Program(), _LABEL) as group:
        group.job.hold_for(_PID("held_for", held_for or os.getpid()))
        await group.start_for(lambda now: Reservation(segments, now, first_holder=first))
        hosts = {cluster.coordinator, *(cluster.hostnames[holder] for holder in group.workers)}
        orphan_seconds = min([(await host_settings(session, h)).orphan_seconds for h in hosts])
        await reservations.keep(group, bool(past_commit), orphan_seconds)
    rows = [
        {**holder.row(), "simulated": holder.gpu.simulated, "orphan_seconds": orphan_seconds}
        for holder in group.workers.values()
        if holder.gpu
    ]
    return sorted(rows, key=lambda row: (row["hostname"], row["gpu_index"]))


def _one_of_each_host(segments: Sequence[Segment], options: dict[str, Any]) -> list[Segment]:
    """A segment of each host that the options allow. A name may have or lack its domain."""
    by_host: dict[str, Segment] = {}
    for segment in segments:
        by_host.setdefault(segment.hostname, segment)
    hostname = options.get("hostname")
    if hostname is None:
        return list(by_host.values())
    alike = [name for name in by_host if _is_same_host(name.lower(), hostname.lower())]
    if hostname not in by_host and len(alike) != 1:
        raise MadgpuError(
            f'the database has no segment on a host "{hostname}", so it has no GPUs there'
            + suggestion(hostname, by_host)
        )
    return [by_host.get(hostname) or by_host[alike[0]]]


def _is_same_host(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or second.startswith(f"{first}.")


async def confirm(session: Session) -> None:
    await reservations.confirm(await cluster_for(session))


async def release(session: Session) -> None:
    await reservations.release(await cluster_for(session))
