"""Fails a job that would wait for ever, because its own connection's reservation is in the way.

A reservation cannot end while its connection waits in another call. Every other job ends by itself.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from madgpu.common.errors import DEADLOCK, LOCK_NOT_AVAILABLE, MadgpuError
from madgpu.devices.host.jobs import Queue
from madgpu.devices.placement.admission import Demand
from madgpu.devices.placement.cluster import Host
from madgpu.devices.placement.fairness import HOLDING, QUEUED, Entry, Phase

# Other jobs' claims lag behind by a poll or two, so a deadlock must be seen for this long.
_CONFIRMING_SECONDS = 2.0


class DeadlockCheck:
    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self._since = math.inf

    def check(self, queue: Queue, hosts: Mapping[str, Host], demand: Demand) -> None:
        """Call it each time that the job finds that it must wait."""
        own = queue.line.by_id[self._job_id]
        held = _reservations_of(queue, own)
        if not held:
            return
        jobs = ", ".join(f"job {each.job_id}" for each in held)
        if _needs(held, hosts, demand):
            raise MadgpuError(
                f"this call needs GPUs that its own connection has reserved ({jobs}), so it would "
                f"wait for ever. End the reservation first, {demand.remedy}",
                LOCK_NOT_AVAILABLE,
            )
        now = time.monotonic()
        is_stuck = _must_give_up(queue, own, _held_by_strangers(queue, hosts))
        self._since = min(self._since, now) if is_stuck else math.inf
        if now - self._since >= _CONFIRMING_SECONDS:
            raise MadgpuError(
                f"deadlock: this call cannot start until its own connection's reservation ({jobs}) "
                f"ends, because it is {queue.records[own.job_id]['reason']}. End the reservation "
                "first, or reserve all the GPUs in one call",
                DEADLOCK,
            )


def _connection(queue: Queue, entry: Entry) -> tuple[str, int]:
    """The role is part of it, so that nobody can pose as another role's connection."""
    record = queue.records[entry.job_id]
    return entry.role, record.get("held_for") or record["pid"]


def _is_reservation(queue: Queue, entry: Entry) -> bool:
    return entry.claim.phase == Phase.RUNNING and "held_for" in queue.records[entry.job_id]


def _reservations_of(queue: Queue, entry: Entry) -> list[Entry]:
    return [
        each
        for each in queue.line.by_id.values()
        if _is_reservation(queue, each) and _connection(queue, each) == _connection(queue, entry)
    ]


def _loads(entries: Sequence[Entry]) -> Mapping[str, float]:
    loads: dict[str, float] = defaultdict(float)
    for entry in entries:
        for uuid, fraction in entry.claim.gpus.items():
            loads[uuid] += fraction
    return loads


def _held_by_strangers(queue: Queue, hosts: Mapping[str, Host]) -> set[str]:
    """The GPUs with leases that no job in this queue explains, such as another cluster's."""
    known = _loads(queue.line.in_phase(*HOLDING))
    gpus = (gpu for host in hosts.values() for gpu in host.gpus)
    return {gpu.uuid for gpu in gpus if round(gpu.load - known[gpu.uuid], 9) > 0}


def _needs(held: Sequence[Entry], hosts: Mapping[str, Host], demand: Demand) -> bool:
    """Whether the job would have to wait even if only these reservations were left."""
    loads = _loads(held)
    alone = demand.plan({name: host.with_loads(loads) for name, host in hosts.items()})
    return any(each.waits for each in alone)


def _awaited_by(queue: Queue, entry: Entry) -> list[Entry]:
    """The jobs that keep this one from going on. It is empty if the job will go on by itself."""
    line, claim = queue.line, entry.claim
    if _is_reservation(queue, entry):
        waiting = line.in_phase(*QUEUED)
        return [each for each in waiting if _connection(queue, each) == _connection(queue, entry)]
    others = [*line.in_phase(*HOLDING), *line.ahead_of(entry, *QUEUED)]
    if claim.phase == Phase.CAPPED:
        roles = {entry.role, entry.acting_role} - {None}
        ours = [each for each in others if roles & {each.role, each.acting_role}]
        return [each for each in ours if each.claim.gpus or each.claim.phase == Phase.CAPPED]
    if claim.phase != Phase.WAITING or claim.evicts:
        return []
    return [
        each
        for each in others
        if each.claim.gpus.keys() & claim.gpus or each.claim.workers.keys() & claim.workers
    ]


def _must_give_up(queue: Queue, own: Entry, held_by_strangers: set[str]) -> bool:
    """Whether all the jobs that this one waits for, directly or not, are waiting too.

    Of the jobs whose reservations are among those, only the newest gives up.
    """
    stuck, unvisited = {own.job_id}, [own]
    while unvisited:
        awaited = _awaited_by(queue, entry := unvisited.pop())
        if not awaited or held_by_strangers & entry.claim.gpus.keys():
            return False
        unvisited += [each for each in awaited if each.job_id not in stuck]
        stuck.update(each.job_id for each in awaited)
    culprits = [
        waiter.job_id
        for waiter in queue.line.in_phase(*QUEUED)
        if any(each.job_id in stuck for each in _reservations_of(queue, waiter))
    ]
    return own.job_id == max(culprits, default=None)
