"""Decides whether a job may start now, or else what it waits for and which jobs should pause.

Each job decides this for itself. It treats the devices that jobs ahead of it claim as full. So a
later job can only take devices that no job ahead is waiting for, and the devices that the first job
waits for gradually become free.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from madgpu.devices.placement.cluster import Host, Segment
from madgpu.devices.placement.fairness import HOLDING, QUEUED, Claim, Entry, Line, Phase
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import Assignment, eligible_gpus, plan


@dataclass(frozen=True)
class Demand:
    """A job's need of devices: one for each segment. A subclass may plan in another way."""

    segments: Sequence[Segment]
    placement: Placement
    # The segments that need no worker.
    idle: Collection[int] = ()
    # What an error advises if the job cannot have its GPUs in time.
    remedy = 'ask for less with max_gpus or gpu_fraction, or set device to "cpu"'

    def plan(self, hosts: Mapping[str, Host]) -> list[Assignment]:
        """The job can start once no assignment waits."""
        return plan(self.segments, hosts, self.placement, self.idle)


@dataclass(frozen=True)
class Decision:
    assignments: list[Assignment]
    # What stops the job: the GPUs that it waits for, by UUID, the hosts that have no room for its
    # workers, and whether its role has reached max_gpus.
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


def _workers(assignments: Sequence[Assignment], *devices: str) -> dict[str, int]:
    return dict(Counter(each.segment.hostname for each in assignments if each.device in devices))


class Admission:
    def __init__(self, own: Entry, line: Line, hosts: Mapping[str, Host], demand: Demand) -> None:
        self._own, self._line, self._hosts, self._demand = own, line, hosts, demand
        self._holders = [each for each in line.in_phase(*HOLDING) if each.job_id != own.job_id]
        self._ahead = line.ahead_of(own, *QUEUED)

    def decide(self) -> Decision:
        """The job may start if the phase of the returned claim is STARTING."""
        decision = self._attempt(self._ahead)
        if decision.fits:
            return self._starting(decision)
        if self._may_borrow() and (passing := self._attempt(self._unpassable())).fits:
            return self._starting(passing, borrows=True)
        wanted = {**dict.fromkeys(decision.awaited, 1.0), **gpu_shares(decision.assignments)}
        workers = _workers(decision.assignments, "cpu", "gpu")
        # A job queues for worker slots only on full hosts. On other hosts, later jobs may pass it.
        workers = {name: workers[name] for name in decision.crowded}
        cpus = _workers(decision.assignments, "cpu") if decision.crowded else {}
        if self._only_admissions_are_in_the_way():
            claim = Claim(Phase.NEXT, wanted, cpus, workers=workers)
        elif (victims := self._victims()) or not decision.capped:
            evicts = [each.job_id for each in victims]
            claim = Claim(Phase.WAITING, wanted, cpus, evicts, workers=workers)
        else:
            claim = Claim(Phase.CAPPED)
        return replace(decision, claim=claim)

    def keeps_limits(self, assignments: Sequence[Assignment]) -> bool:
        """Whether the plan still keeps the limits of the roles and the hosts.

        Leases stop two jobs from taking the same GPU at once. The limits have no leases, so a job
        checks them again under the lock while it makes its claim.
        """
        return not (
            self._exceeded_caps(assignments, self._holders) or self._crowded(assignments, [])
        )

    def _starting(self, decision: Decision, borrows: bool = False) -> Decision:
        gpus, cpus = gpu_shares(decision.assignments), _workers(decision.assignments, "cpu")
        priority = self._line.priority(self._own)
        workers = _workers(decision.assignments, "cpu", "gpu")
        claim = Claim(Phase.STARTING, gpus, cpus, (), borrows, priority, workers)
        return replace(decision, claim=claim)

    def _only_admissions_are_in_the_way(self) -> bool:
        """Whether the job only waits for other jobs to finish starting.

        That takes a moment, so it is no reason to fail or to notify the user.
        """
        ahead = [each for each in self._ahead if each.claim.phase != Phase.NEXT]
        is_busy = len(ahead) < len(self._ahead) or self._line.in_phase(Phase.STARTING)
        return bool(is_busy) and self._attempt(ahead, heeds_leasing=False).fits

    def _may_borrow(self) -> bool:
        """Whether this job may use GPUs that a job ahead waits for, and pause when that job needs
        them.

        They would otherwise stand idle while a large job waits for its last GPU. If all the jobs
        belong to one role, they keep their order.
        """
        return self._own.yields and len({each.role for each in (self._own, *self._ahead)}) > 1

    def _unpassable(self) -> list[Entry]:
        priority = self._line.priority
        return [
            each
            for each in self._ahead
            if each.claim.phase != Phase.WAITING
            or each.claim.evicts
            or each.claim.workers
            or priority(each) > priority(self._own)
        ]

    def _victims(self) -> list[Entry]:
        """Chooses the running jobs that should pause, starting with those last in the queue's
        order.

        Only as many jobs pause as are needed. None pauses unless this job could then start.
        """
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
        """Plans around the claims of the jobs `ahead`, as if the `absent` jobs had ended."""
        leasing = [e for e in self._holders if e.claim.phase == Phase.STARTING and heeds_leasing]
        claimed = {uuid for each in (*ahead, *leasing) for uuid in each.claim.gpus}
        assignments = self._plan(claimed, absent)
        holders = [each for each in self._holders if each not in absent]
        exceeded = self._exceeded_caps(assignments, holders)
        if exceeded and (held := set.intersection(*exceeded)):
            # The job may still fit on the GPUs that its role already holds.
            every = {gpu.uuid for host in self._hosts.values() for gpu in host.gpus}
            within = self._plan(claimed | (every - held), absent)
            if not any(each.waits for each in within):
                assignments, exceeded = within, self._exceeded_caps(within, holders)
        capped = bool(exceeded)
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
        return self._demand.plan(hosts)

    def _exceeded_caps(
        self, assignments: Sequence[Assignment], holders: Sequence[Entry]
    ) -> list[set[str]]:
        """For each of the job's roles whose max_gpus it would exceed, the GPUs that role holds."""
        placement, own, exceeded = self._demand.placement, self._own, []
        caps = (own.role, placement.role_max_gpus), (own.acting_role, placement.acting_max_gpus)
        for role, cap in caps:
            if role is None or cap is None:
                continue
            held = {u for e in holders if role in (e.role, e.acting_role) for u in e.claim.gpus}
            more = {
                a.gpu.uuid for a in assignments if a.gpu and (a.waits or a.gpu.uuid not in held)
            }
            if more and len(held) + len(more) > cap:
                exceeded.append(held)
        return exceeded

    def _crowded(
        self,
        assignments: Sequence[Assignment],
        ahead: Sequence[Entry],
        absent: Sequence[Entry] = (),
    ) -> list[str]:
        """The hosts that have no room for this job's workers beside those of the other jobs."""
        holding = [each.claim for each in self._holders if each not in absent]
        cpus = _workers(assignments, "cpu")

        def is_crowded(name: str, workers: int) -> bool:
            host = self._hosts[name]
            if host.max_cpu_workers and name in cpus:
                busy = sum(claim.cpus.get(name, 0) for claim in holding)
                is_awaited = any(name in each.claim.cpus for each in ahead)
                if busy + cpus[name] > host.max_cpu_workers or is_awaited:
                    return True
            if not host.max_workers:
                return False
            # Room is kept for the jobs ahead. A job that is too large for the host runs alone.
            others = (*holding, *(each.claim for each in ahead))
            taken = sum(claim.workers.get(name, 0) for claim in others)
            return taken > 0 and taken + workers > host.max_workers

        every = _workers(assignments, "cpu", "gpu")
        return [name for name, workers in every.items() if is_crowded(name, workers)]

    def _awaited(self, assignments: Sequence[Assignment]) -> list[str]:
        """Every GPU that would help the job start if it became free.

        These are on the hosts where the job is blocked. If the job has a GPU limit, they may be on
        any of its hosts.
        """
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
