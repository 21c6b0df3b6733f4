"""Orders the jobs: by priority, then by their role's recent use, then by arrival."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

HALF_LIFE_SECONDS = 24 * 3600
# In a role's recent use, a CPU worker counts as this much of a GPU.
CPU_WORKER_SHARE = 1 / 16
# A job starves if it has waited for STARVING_SECONDS, and no job of the same role and priority has
# run in that time. It then goes first, with the highest priority of any job, and keeps that
# priority for LIFTED_SECONDS once it runs.
STARVING_SECONDS, LIFTED_SECONDS = 3600, 900


class Phase(str, enum.Enum):
    IDLE = "idle"  # The job has not asked for devices.
    DECIDING = "deciding"  # The job has not made its first plan.
    CAPPED = "capped"  # The job's role already holds as many GPUs as it may.
    WAITING = "waiting"  # The job's devices are full, or a job ahead waits for them.
    NEXT = "next"  # The job only waits for another job to finish starting.
    STARTING = "starting"  # The job is taking its leases.
    RUNNING = "running"


QUEUED = (Phase.CAPPED, Phase.WAITING, Phase.NEXT)
HOLDING = (Phase.STARTING, Phase.RUNNING)


@dataclass(frozen=True)
class Claim:
    """What a job holds or waits for."""

    phase: Phase = Phase.IDLE
    # The GPU fractions by UUID, and the number of CPU workers by hostname.
    gpus: Mapping[str, float] = field(default_factory=dict)
    cpus: Mapping[str, int] = field(default_factory=dict)
    # The ids of the jobs that this job asks to pause.
    evicts: Sequence[int] = ()
    # Whether the job has passed another that waited for the same GPUs.
    borrows: bool = False
    # The job's priority when it started. It may have been raised because the job was starving.
    priority: int | None = None
    # The number of all the job's workers, with or without a GPU, by hostname.
    workers: Mapping[str, int] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        """How much each second of this claim adds to the role's recent use."""
        if self.phase not in HOLDING:
            return 0
        return sum(self.gpus.values()) + CPU_WORKER_SHARE * sum(self.cpus.values())


@dataclass(frozen=True)
class Entry:
    job_id: int
    # The role that is charged for the job.
    role: str
    priority: int = 0
    arrived: float = 0
    # Whether the job can give up its GPUs and resume later.
    yields: bool = False
    claim: Claim = Claim()
    # The time when the job began to wait, or to hold its current devices.
    since: float = 0
    # The role that the job runs as, if it differs from the role that is charged.
    acting_role: str | None = None


@dataclass(frozen=True)
class Balance:
    """A role's use of the cluster in GPU-seconds, of which half is forgotten every half-life."""

    used: float = 0
    at: float = 0
    # For each priority, as text, the last time that a job of that priority held any device.
    served: Mapping[str, float] = field(default_factory=dict)

    def value(self, now: float) -> float:
        return self.used * _fading(now - self.at)

    def charged(self, entry: Entry, now: float) -> Balance:
        """The balance after adding the use of a job that is giving up its devices."""
        served = {key: at for key, at in self.served.items() if now - at < STARVING_SECONDS}
        used = self.value(now) + _use(entry, now)
        return Balance(used, now, {**served, str(entry.priority): now})


def _fading(seconds: float) -> float:
    return math.pow(0.5, max(0, seconds) / HALF_LIFE_SECONDS)


def _use(entry: Entry, now: float) -> float:
    return entry.claim.rate * HALF_LIFE_SECONDS / math.log(2) * (1 - _fading(now - entry.since))


class Line:
    """All jobs at one moment, in the order of their turns."""

    def __init__(
        self, entries: Iterable[Entry], balances: Mapping[str, Balance], now: float
    ) -> None:
        self.by_id = {entry.job_id: entry for entry in entries}
        self._balances, self._now = balances, now
        every = self.by_id.values()
        self._used = {each.role: self._balance(each).value(now) for each in every}
        for each in every:
            self._used[each.role] += _use(each, now)
        self._top = max((each.priority for each in every), default=0)
        self._starving = {each.job_id for each in self.in_phase(*QUEUED) if self._starves(each)}
        self._priorities = {each.job_id: self._present_priority(each) for each in every}

    def _balance(self, entry: Entry) -> Balance:
        return self._balances.get(entry.role, Balance())

    def _present_priority(self, entry: Entry) -> int:
        if entry.claim.phase in HOLDING:
            lasts = self._now - entry.since < LIFTED_SECONDS and entry.claim.priority is not None
            return int(entry.claim.priority or 0) if lasts else entry.priority
        return self._top if entry.job_id in self._starving else entry.priority

    def _starves(self, entry: Entry) -> bool:
        """A job is not starving while its role's other jobs of the same priority get turns."""
        served = self._balance(entry).served.get(str(entry.priority), -math.inf)
        return self._now - max(entry.since, served) >= STARVING_SECONDS and not any(
            (each.role, each.priority) == (entry.role, entry.priority)
            for each in self.in_phase(*HOLDING)
        )

    def in_phase(self, *phases: Phase) -> list[Entry]:
        return [each for each in self.by_id.values() if each.claim.phase in phases]

    def priority(self, entry: Entry) -> int:
        return self._priorities[entry.job_id]

    def rank(self, entry: Entry) -> tuple[int, bool, float, float, int]:
        can_wait, used = entry.job_id not in self._starving, self._used[entry.role]
        return -self.priority(entry), can_wait, used, entry.arrived, entry.job_id

    def ahead_of(self, entry: Entry, *phases: Phase) -> list[Entry]:
        own = self.rank(entry)
        return [each for each in self.in_phase(*phases) if self.rank(each) < own]

    def awaited_of(self, holder: Entry) -> set[str]:
        """The holder's GPUs that another job waits for.

        A job whose role has reached max_gpus waits for all the GPUs of that role's jobs.
        """
        roles = {holder.role, holder.acting_role} - {None}
        if any(roles & {each.role, each.acting_role} for each in self.in_phase(Phase.CAPPED)):
            return set(holder.claim.gpus)
        wanted = {uuid for each in self.in_phase(Phase.WAITING) for uuid in each.claim.gpus}
        return wanted & holder.claim.gpus.keys()

    def advantage(self, first: Entry, second: Entry) -> str:
        """The rule that puts the first job ahead, in words. Empty if it only came earlier."""
        if first.job_id in self._starving and second.job_id not in self._starving:
            return "which has waited too long"
        if self.priority(first) > self.priority(second):
            return "with a higher priority"
        if first.claim.phase in QUEUED and self._used[first.role] < self._used[second.role]:
            return "whose role has used less lately, for a fair share"
        return ""
