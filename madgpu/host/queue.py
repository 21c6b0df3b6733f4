"""Admits jobs to GPUs in order of arrival.

There is no scheduler. Each job publishes a claim on the GPUs that it needs, and treats those that
jobs ahead of it claim as full. So a later job passes only on GPUs that nobody ahead is waiting for,
and the first job in line sees its GPUs drain.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from typing import Any, Callable

from madgpu.errors import LOCK_NOT_AVAILABLE, MadgpuError
from madgpu.host.jobs import Job, Jobs
from madgpu.placement.cluster import Gpu, Host, Segment
from madgpu.placement.options import Placement
from madgpu.placement.planner import Assignment, eligible_gpus, plan

POLL_SECONDS = 0.1
# How long a job that has not yet said which GPUs it needs holds up later ones.
DECIDING_SECONDS = 3.0
# How far wait_seconds is overrun while only another job's admission is in the way.
OVERRUN_SECONDS = 30.0
_NAMED_IN_A_MESSAGE = 8

# The phases of a claim.
_DECIDING = "deciding"  # has not made its first plan
_WAITING = "waiting"  # its GPUs are full, or a job ahead waits for them
_NEXT = "next"  # only another job's admission is in its way
_STARTING = "starting"  # is taking its leases


class _Line:
    """The queue as one job sees it at one moment."""

    def __init__(self, job: Job, jobs: Jobs) -> None:
        records = {record["job_id"]: record for record in jobs.with_claims()}
        self._own = records.pop(job.job_id, None)
        self._job_id = job.job_id
        self._others = list(records.values())

    def someone_decides_first(self) -> bool:
        """Newcomers plan one at a time. Otherwise they would all choose the same idle GPU."""
        oldest = time.monotonic() - DECIDING_SECONDS
        deciders = [o for o in self._others if _phase(o) == _DECIDING and o["updated"] > oldest]
        if self._own and _phase(self._own) == _DECIDING:
            # Not by job id: one that got here sooner may not have seen this job at all.
            return any(other["updated"] < self._own["updated"] for other in deciders)
        return any(other["job_id"] < self._job_id for other in deciders)

    def claimed_ahead(self, *phases: str) -> set[str]:
        ahead = (other for other in self._others if other["job_id"] < self._job_id)
        return {uuid for other in ahead if _phase(other) in phases for uuid in _gpus(other)}

    def being_leased(self) -> set[str]:
        return {uuid for o in self._others if _phase(o) == _STARTING for uuid in _gpus(o)}

    def obstacles(self, uuids: Collection[str]) -> str:
        """Who is in the way on these GPUs, as the end of a sentence."""
        holding, queued = [], []
        for other in self._others:
            if not any(uuid in uuids for uuid in _gpus(other)):
                continue
            # Never the model's name, which is its owner's business.
            name = f"job {other['job_id']} (pid {other['pid']}, user {other['username']})"
            if _phase(other) in (None, _STARTING):
                holding.append(name)
            elif other["job_id"] < self._job_id:
                queued.append(name)
        groups = (("held by", holding), ("queued behind", queued))
        known = "; ".join(f"{verb} {_some(names)}" for verb, names in groups if names)
        return known or "held by a worker that is exiting, or by another cluster's job"


async def admit(
    job: Job,
    jobs: Jobs,
    segments: Sequence[Segment],
    placement: Placement,
    idle: Collection[int],
    hosts_now: Callable[[], Awaitable[Mapping[str, Host]]],
    start: Callable[[list[Assignment]], Awaitable[bool]],
    pause: Callable[[], Awaitable[None]],
    notify: Callable[[str], None],
) -> list[Assignment]:
    """Waits for the job's turn, and returns the plan that `start` accepted.

    `hosts_now` gives inventories with current loads. `start` takes all of a plan's leases or none,
    and says which. `pause` raises to cancel.
    """

    def plan_around(claimed: Collection[str], hosts: Mapping[str, Host]) -> list[Assignment]:
        return plan(segments, _as_full(claimed, hosts), placement, idle)

    def claim(phase: str, uuids: Iterable[str] = ()) -> None:
        job.update(claim={"phase": phase, "gpus": sorted(uuids)})

    patience = _Patience(job, placement.wait_seconds, notify)
    try:
        if placement.device != "cpu":
            claim(_DECIDING)
        while True:
            # In this order, a job that starts in between shows as a claim, a load or both.
            line = _Line(job, jobs)
            hosts = await hosts_now()
            claimed = line.claimed_ahead(_WAITING, _NEXT) | line.being_leased()
            assignments = plan_around(claimed, hosts)
            planned = {a.gpu.uuid: _name(a.segment.hostname, a.gpu) for a in assignments if a.gpu}
            if planned and line.someone_decides_first():
                await pause()
                time.sleep(POLL_SECONDS / 4)
                continue

            awaited = _awaited(assignments, hosts, placement)
            if not awaited:
                claim(_STARTING, planned)
                if await start(assignments):
                    job.update(state="running", gpu_uuids=sorted(planned), reason=None, claim=None)
                    return assignments
            # Another job's admission passes in a moment, and is no reason to fail or to notify.
            blocked = awaited and any(
                each.waits for each in plan_around(line.claimed_ahead(_WAITING), hosts)
            )
            claim(_WAITING if blocked else _NEXT, {*planned, *awaited})
            if blocked or patience.overrun():
                wanted = awaited or planned
                patience.wait_for(f"{_some(wanted.values())}: {line.obstacles(wanted)}")
            await pause()
            time.sleep(POLL_SECONDS)
    except BaseException:
        with contextlib.suppress(MadgpuError):
            job.update(claim=None)
        raise


class _Patience:
    """Says why a job waits, until wait_seconds runs out."""

    def __init__(self, job: Job, seconds: float | None, notify: Callable[[str], None]) -> None:
        self._job = job
        self._seconds = math.inf if seconds is None else seconds
        self._deadline = time.monotonic() + self._seconds
        self._notify = notify
        self._told = ""

    def overrun(self) -> bool:
        return time.monotonic() >= self._deadline + OVERRUN_SECONDS

    def wait_for(self, cause: str) -> None:
        reason = f"waiting for {cause}"
        if time.monotonic() >= self._deadline:
            raise MadgpuError(
                f"wait_seconds ({self._seconds:g}) ran out while {reason}. Raise wait_seconds,"
                ' ask for less with max_gpus or gpu_fraction, or set device to "cpu"',
                LOCK_NOT_AVAILABLE,
            )
        if reason != self._told:
            self._told = reason
            self._job.update(reason=reason)
            self._notify(reason)


def _phase(job: Mapping[str, Any]) -> str | None:
    return str(job["claim"]["phase"]) if job["claim"] else None


def _gpus(job: Mapping[str, Any]) -> list[str]:
    return list(job["claim"]["gpus"] if job["claim"] else job["gpu_uuids"] or ())


def _as_full(uuids: Collection[str], hosts: Mapping[str, Host]) -> Mapping[str, Host]:
    if not uuids:
        return hosts
    return {
        name: host.with_loads({g.uuid: 1.0 if g.uuid in uuids else g.load for g in host.gpus})
        for name, host in hosts.items()
    }


def _awaited(
    assignments: Sequence[Assignment], hosts: Mapping[str, Host], placement: Placement
) -> dict[str, str]:
    """Every GPU that the job could use on a host where it is blocked: UUID to name."""
    blocked = {a.segment.hostname: a.gpu.name for a in assignments if a.waits and a.gpu}
    return {
        gpu.uuid: _name(hostname, gpu)
        for hostname, model in blocked.items()
        for gpu in eligible_gpus(hosts[hostname], placement)
        if gpu.name == model or not placement.same_gpu_model
    }


def _name(hostname: str, gpu: Gpu) -> str:
    return f"GPU {gpu.index} on {hostname} ({gpu.uuid})"


def _some(names: Iterable[str]) -> str:
    every = list(names)
    more = len(every) - _NAMED_IN_A_MESSAGE
    return ", ".join(every[:_NAMED_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
