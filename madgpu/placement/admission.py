"""Whether a job may start now, and otherwise what it waits for and who should make way.

Each job decides this for itself. It treats the devices that jobs ahead of it claim as full, so a
later job passes only where nobody ahead is waiting, and the first in line sees its devices drain.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from madgpu.placement.cluster import Host, Segment
from madgpu.placement.fairness import HOLDING, QUEUED, Claim, Entry, Line, Phase
from madgpu.placement.options import Placement
from madgpu.placement.planner import Assignment, eligible_gpus, plan


@dataclass(frozen=True)
class Demand:
    segments: Sequence[Segment]
    placement: Placement
    # The segments that need no worker.
    idle: Collection[int] = ()


@dataclass(frozen=True)
class Decision:
    assignments: list[Assignment]
    # What is in its way: GPUs by UUID, hosts at their max_cpu_workers, and its role's max_gpus.
    awaited: Collection[str] = ()
    crowded: Collection[str] = ()
    capped: bool = False
    claim: Claim = field(default_factory=Claim)

    @property
    def fits(self) -> bool:
        return not (self.awaited or self.crowded or self.capped)


def gpu_shares(assignments: Sequence[Assignment]) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for each in assignments:
        if each.gpu:
            shares[each.gpu.uuid] += each.gpu_fraction or 0
    return dict(shares)


def _cpu_workers(assignments: Sequence[Assignment]) -> dict[str, int]:
    return dict(Counter(each.segment.hostname for each in assignments if each.device == "cpu"))


class Admission:
    def __init__(self, own: Entry, line: Line, hosts: Mapping[str, Host], demand: Demand) -> None:
        self._own, self._line, self._hosts, self._demand = own, line, hosts, demand
        self._holders = [each for each in line.in_phase(*HOLDING) if each.job_id != own.job_id]
        self._ahead = line.ahead_of(own, *QUEUED)

    def decide(self) -> Decision:
        """It may start if the claim's phase is STARTING."""
        decision = self._attempt(self._ahead)
        if decision.fits:
            return self._starting(decision)
        if self._may_borrow() and (passing := self._attempt(self._unpassable())).fits:
            return self._starting(passing, borrows=True)
        wanted = {**dict.fromkeys(decision.awaited, 1.0), **gpu_shares(decision.assignments)}
        cpus = _cpu_workers(decision.assignments) if decision.crowded else {}
        if self._only_admissions_are_in_the_way():
            claim = Claim(Phase.NEXT, wanted, cpus)
        elif (victims := self._victims()) or not decision.capped:
            claim = Claim(Phase.WAITING, wanted, cpus, [each.job_id for each in victims])
        else:
            claim = Claim(Phase.CAPPED)
        return replace(decision, claim=claim)

    def keeps_limits(self, assignments: Sequence[Assignment]) -> bool:
        """GPUs have leases to settle a race. For the limits, a job asks this as it claims."""
        held = self._held_by_role(self._holders)
        return not (self._exceeds_cap(assignments, held) or self._crowded(assignments, []))

    def _starting(self, decision: Decision, borrows: bool = False) -> Decision:
        gpus, cpus = gpu_shares(decision.assignments), _cpu_workers(decision.assignments)
        claim = Claim(Phase.STARTING, gpus, cpus, (), borrows, self._line.priority(self._own))
        return replace(decision, claim=claim)

    def _only_admissions_are_in_the_way(self) -> bool:
        """Those pass in a moment, and are no reason to fail or to notify."""
        ahead = [each for each in self._ahead if each.claim.phase != Phase.NEXT]
        is_busy = len(ahead) < len(self._ahead) or self._line.in_phase(Phase.STARTING)
        return bool(is_busy) and self._attempt(ahead, heeds_leasing=False).fits

    def _may_borrow(self) -> bool:
        """GPUs would stand idle while a large job waits for its last. One role keeps its order."""
        return self._own.yields and len({each.role for each in (self._own, *self._ahead)}) > 1

    def _unpassable(self) -> list[Entry]:
        priority = self._line.priority
        return [
            each
            for each in self._ahead
            if each.claim.phase != Phase.WAITING
            or each.claim.evicts
            or each.claim.cpus
            or priority(each) > priority(self._own)
        ]

    def _victims(self) -> list[Entry]:
        """As few as will do, from the back of the line. None, unless the job could then start."""
        line, own = self._line, self._own
        victims = [
            each
            for each in sorted(self._holders, key=line.rank)
            if each.yields
            and each.claim.gpus
            and each.claim.phase == Phase.RUNNING
            and (
                line.priority(each) < line.priority(own)
                or (each.claim.borrows and line.rank(each) > line.rank(own))
            )
        ]
        if not victims or not self._attempt(self._ahead, victims).fits:
            return []
        for spared in list(victims):
            others = [each for each in victims if each is not spared]
            if self._attempt(self._ahead, others).fits:
                victims = others
        return victims

    def _attempt(
        self, ahead: Sequence[Entry], absent: Sequence[Entry] = (), heeds_leasing: bool = True
    ) -> Decision:
        """A plan around the claims of the jobs `ahead`, as if the `absent` ones had ended."""
        leasing = [e for e in self._holders if e.claim.phase == Phase.STARTING and heeds_leasing]
        claimed = {uuid for each in (*ahead, *leasing) for uuid in each.claim.gpus}
        assignments = self._plan(claimed, absent)
        held = self._held_by_role([each for each in self._holders if each not in absent])
        capped = self._exceeds_cap(assignments, held)
        if capped and held:
            # There may be room on the GPUs that its role has already.
            every = {gpu.uuid for host in self._hosts.values() for gpu in host.gpus}
            within = self._plan(claimed | (every - held), absent)
            if not any(each.waits for each in within):
                assignments, capped = within, self._exceeds_cap(within, held)
        if any(each.gpu for each in assignments):
            own = (each for each in ahead if each.role == self._own.role)
            capped = capped or any(each.claim.phase == Phase.CAPPED for each in own)
        crowded = self._crowded(assignments, ahead, absent)
        return Decision(assignments, self._awaited(assignments), crowded, capped)

    def _plan(self, claimed: Collection[str], absent: Sequence[Entry]) -> list[Assignment]:
        def load(uuid: str, now: float) -> float:
            freed = sum(each.claim.gpus.get(uuid, 0) for each in absent)
            return 1.0 if uuid in claimed else max(0.0, round(now - freed, 9))

        hosts = self._hosts
        if claimed or absent:
            hosts = {
                name: host.with_loads({gpu.uuid: load(gpu.uuid, gpu.load) for gpu in host.gpus})
                for name, host in hosts.items()
            }
        return plan(self._demand.segments, hosts, self._demand.placement, self._demand.idle)

    def _held_by_role(self, holders: Sequence[Entry]) -> set[str]:
        return {uuid for each in holders if each.role == self._own.role for uuid in each.claim.gpus}

    def _exceeds_cap(self, assignments: Sequence[Assignment], held: set[str]) -> bool:
        cap = self._demand.placement.role_max_gpus
        more = {a.gpu.uuid for a in assignments if a.gpu and (a.waits or a.gpu.uuid not in held)}
        return cap is not None and bool(more) and len(held) + len(more) > cap

    def _crowded(
        self,
        assignments: Sequence[Assignment],
        ahead: Sequence[Entry],
        absent: Sequence[Entry] = (),
    ) -> list[str]:
        def is_crowded(name: str, workers: int, most: int) -> bool:
            busy = sum(e.claim.cpus.get(name, 0) for e in self._holders if e not in absent)
            return busy + workers > most or any(name in each.claim.cpus for each in ahead)

        return [
            name
            for name, workers in _cpu_workers(assignments).items()
            if (most := self._hosts[name].max_cpu_workers) and is_crowded(name, workers, most)
        ]

    def _awaited(self, assignments: Sequence[Assignment]) -> list[str]:
        """Every GPU that would help: on a host where it is blocked or, with a limit, on any."""
        placement = self._demand.placement
        blocked = {a.segment.hostname: a.gpu.name for a in assignments if a.waits and a.gpu}
        if blocked and placement.gpu_limit is not None:
            model = next(iter(blocked.values()))
            for each in assignments:
                if not each.gpu and each.segment.content not in self._demand.idle:
                    blocked.setdefault(each.segment.hostname, model)
        return [
            gpu.uuid
            for hostname, model in blocked.items()
            for gpu in eligible_gpus(self._hosts[hostname], placement)
            if gpu.name == model or not placement.same_gpu_model
        ]
