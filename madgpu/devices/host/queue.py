"""Makes a job wait for its devices. There is no scheduler: see `placement/admission.py`."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Callable

from madgpu.common.errors import LOCK_NOT_AVAILABLE, NO_RESOURCES, MadgpuError
from madgpu.devices.host.deadlocks import DeadlockCheck
from madgpu.devices.host.jobs import Job, Queue
from madgpu.devices.placement.admission import Admission, Decision, Demand, gpu_shares
from madgpu.devices.placement.cluster import DRAINED, DRAINING, Host
from madgpu.devices.placement.fairness import HOLDING, QUEUED, Claim, Entry, Line, Phase
from madgpu.devices.placement.planner import Assignment

POLL_SECONDS = 0.1
# A job that has not yet said which GPUs it needs holds up later jobs for at most this long.
DECIDING_SECONDS = 3.0
# A job may exceed wait_seconds by this much if it only waits for another job to finish starting.
OVERRUN_SECONDS = 30.0
# A job waits this long before it borrows a free GPU, so that the job that claims it can take it.
BORROWING_SECONDS = 1.0
_NAMED_IN_A_MESSAGE = 8


def _someone_decides_first(queue: Queue, own: Entry) -> bool:
    """New jobs plan one at a time. Otherwise they would all choose the same idle GPU."""

    def updated(entry: Entry) -> float:
        return float(queue.records[entry.job_id]["updated"])

    if own.claim.phase == Phase.DECIDING:
        # These go in the order in which they began to decide, not in queue order, because a job
        # that began earlier may not have seen this one at all.
        deciders = [e for e in queue.line.in_phase(Phase.DECIDING) if updated(e) < updated(own)]
    else:
        deciders = queue.line.ahead_of(own, Phase.DECIDING)
    return any(updated(each) > time.monotonic() - DECIDING_SECONDS for each in deciders)


async def admit(
    job: Job,
    demand_now: Callable[[], Awaitable[Demand]],
    hosts_now: Callable[[], Awaitable[Mapping[str, Host]]],
    start: Callable[[list[Assignment]], Awaitable[bool]],
    pause: Callable[[], Awaitable[None]],
    notify: Callable[[str], None],
    outwaits_drains: bool = False,
) -> list[Assignment]:
    """Waits for the job's turn, and returns the plan that `start` accepted.

    `demand_now` applies the role's current settings, and `hosts_now` gives inventories with current
    loads. `start` takes all of a plan's leases or none, and returns whether it took them. `pause`
    raises to cancel. With `outwaits_drains`, a job that needs a GPU waits while all are drained,
    instead of failing.
    """

    def keeps_limits(line: Line) -> bool:
        return Admission(own, line, hosts, demand).keeps_limits(decision.assignments)

    demand = await demand_now()
    patience = _Patience(job, demand.placement.wait_seconds, notify)
    may_borrow_at, deadlocks = math.inf, DeadlockCheck(job.job_id)
    try:
        if demand.placement.device != "cpu":
            job.claim(Claim(Phase.DECIDING))
        while True:
            demand = await demand_now()
            # The queue is read before the hosts, so that a job that starts in between is still
            # seen, as a claim, a load or both.
            queue, own = job.queue(), job.entry
            hosts = await hosts_now()
            try:
                decision = Admission(own, queue.line, hosts, demand).decide()
            except MadgpuError as error:
                drained = _gpu_names(hosts, DRAINING, DRAINED).values()
                if not (outwaits_drains and drained and error.sqlstate == NO_RESOURCES):
                    raise
                job.claim(Claim(Phase.WAITING))
                cause = f"a drained GPU to return to service: {_some(drained)}"
                patience.wait_for(cause, 'or set device to "auto"')
                await pause()
                time.sleep(POLL_SECONDS)
                continue
            claim = decision.claim
            if gpu_shares(decision.assignments) and _someone_decides_first(queue, own):
                await pause()
                time.sleep(POLL_SECONDS / 4)
                continue
            soon = time.monotonic() + BORROWING_SECONDS
            may_borrow_at = min(may_borrow_at, soon) if claim.borrows else math.inf
            if claim.phase == Phase.STARTING:
                is_early = claim.borrows and time.monotonic() < may_borrow_at
                claims = not is_early and job.claim(claim, keeps_limits)
                if claims and await start(decision.assignments):
                    job.claim(replace(claim, phase=Phase.RUNNING))
                    job.update(state="running", gpu_uuids=sorted(claim.gpus), reason=None)
                    return decision.assignments
                claim = Claim(Phase.NEXT, claim.gpus)
            job.claim(claim)
            deadlocks.check(queue, hosts, demand)
            if claim.phase != Phase.NEXT or patience.overrun():
                patience.wait_for(*_cause(queue, own, decision, hosts, demand))
            await pause()
            time.sleep(POLL_SECONDS)
    except BaseException:
        with contextlib.suppress(MadgpuError):
            job.claim(Claim())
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

    def wait_for(self, cause: str, remedy: str) -> None:
        reason = f"waiting for {cause}"
        if time.monotonic() >= self._deadline:
            raise MadgpuError(
                f"wait_seconds ({self._seconds:g}) ran out while {reason}. Raise wait_seconds,"
                f" {remedy}",
                LOCK_NOT_AVAILABLE,
            )
        if reason != self._told:
            self._told = reason
            self._job.update(reason=reason)
            self._notify(reason)


def _cause(
    queue: Queue, own: Entry, decision: Decision, hosts: Mapping[str, Host], demand: Demand
) -> tuple[str, str]:
    """Returns a text on what the job waits for and which jobs are in the way, and a remedy."""
    line = queue.line
    others = [*line.in_phase(*HOLDING), *line.ahead_of(own, *QUEUED)]
    remedy = demand.remedy
    if decision.capped:
        subject = f"room under its role's max_gpus ({demand.placement.roles_gpu_limit})"
        roles = {own.role, own.acting_role} - {None}
        ours = (each for each in others if roles & {each.role, each.acting_role})
        others = [each for each in ours if each.claim.gpus or each.claim.phase == Phase.CAPPED]
    elif decision.crowded and not decision.awaited:
        if any(name in decision.claim.cpus for name in decision.crowded):
            limits = (f"{name} ({hosts[name].max_cpu_workers})" for name in decision.crowded)
            subject = f"room under max_cpu_workers on {_some(limits)}"
        else:
            limits = (f"{name} ({hosts[name].max_workers} fit)" for name in decision.crowded)
            subject = f"memory for its workers on {_some(limits)}"
        remedy = "or run it later"
        others = [each for each in others if each.claim.workers.keys() & decision.crowded]
    else:
        wanted = decision.awaited or decision.claim.gpus
        names = _gpu_names(hosts)
        subject = _some(names[uuid] for uuid in wanted)
        others = [each for each in others if each.claim.gpus.keys() & wanted]
    return f"{subject}: {_obstacles(queue, own, others, decision.claim.evicts)}", remedy


def _gpu_names(hosts: Mapping[str, Host], *states: str) -> dict[str, str]:
    """What messages call each GPU, by UUID. If `states` are given, only GPUs in those are named."""
    return {
        gpu.uuid: f"GPU {gpu.index} on {hostname} ({gpu.uuid})"
        for hostname, host in hosts.items()
        for gpu in host.gpus
        if not states or gpu.state in states
    }


def _obstacles(queue: Queue, own: Entry, others: Sequence[Entry], evicts: Sequence[int]) -> str:
    groups = defaultdict(list)
    for each in sorted(others, key=lambda each: (each.claim.phase in QUEUED, each.job_id)):
        record = queue.records[each.job_id]
        verb = "held by" if each.claim.phase in HOLDING else "queued behind"
        rule = "asked to yield" if each.job_id in evicts else queue.line.advantage(each, own)
        # The model's name is left out, because only its owner may see it.
        name = f"job {each.job_id} (pid {record['pid']}, user {record['username']})"
        groups[verb, f", {rule}" if rule else ""].append(name)
    known = "; ".join(f"{verb} {_some(names)}{rule}" for (verb, rule), names in groups.items())
    return known or "held by a worker that is exiting, by a self-test, or by another cluster's job"


def _some(names: Iterable[str]) -> str:
    every = list(names)
    more = len(every) - _NAMED_IN_A_MESSAGE
    return ", ".join(every[:_NAMED_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
