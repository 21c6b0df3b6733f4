"""A day on 16 GPUs, on a simulated clock. `python -m tests.helpers.queue_simulation` prints it."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

from madgpu.devices.placement.admission import Admission, Demand
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.fairness import QUEUED, Balance, Claim, Entry, Line, Phase
from madgpu.devices.placement.options import Placement

HOSTS = {
    name: Host(32, tuple(Gpu(index, f"{name}{index}", "T4", 16000) for index in range(4)))
    for name in "abcd"
}
SEGMENTS = [Segment(n, name) for n, name in enumerate(name for name in HOSTS for _ in range(4))]
DAY = 86_400
# A job holds its GPUs this long before it trains, each time it starts. A round takes as long.
LOAD = ROUND = 60
# By role: the GPUs that its jobs ask for, their minutes, and how many it keeps in the queue.
HABITS = {
    "small": ([1, 1, 1, 2], (5, 40), 12),
    "middling": ([1, 2, 4], (10, 60), 8),
    "large": ([2, 4, 8, 16], (10, 60), 6),
    "long": ([1, 1, 2, 4], (30, 150), 8),
}


@dataclass
class Job:
    entry: Entry
    # With one role for all, the rules come down to the order of arrival.
    owner: str
    placement: Placement
    seconds_left: float
    stops_at: float = 0
    first_start: float | None = None


class Cluster:
    def __init__(self, fair=True):
        self.fair, self.now, self.jobs, self.balances = fair, 0, {}, {}
        self.used, self.idle, self.waits, self.yields = Counter(), 0, [], 0
        self._ids = itertools.count(1)

    def submit(self, role, gpus, seconds, priority=0, yields=False, cap=None):
        number = next(self._ids)
        entry = Entry(number, role if self.fair else "", priority, self.now, yields, since=self.now)
        placement = Placement("gpu", max_gpus=gpus, role_max_gpus=cap)
        self.jobs[number] = Job(entry, role, placement, seconds)
        return self.jobs[number]

    def running(self):
        return [job for job in self.jobs.values() if job.entry.claim.phase == Phase.RUNNING]

    def _line(self):
        return Line((job.entry for job in self.jobs.values()), self.balances, self.now)

    def _decide(self, job):
        loads = {uuid: 1.0 for each in self.running() for uuid in each.entry.claim.gpus}
        hosts = {name: host.with_loads(loads) for name, host in HOSTS.items()}
        demand = Demand(SEGMENTS, job.placement)
        claim = Admission(job.entry, self._line(), hosts, demand).decide().claim
        job.entry = replace(job.entry, claim=claim)
        if claim.phase == Phase.STARTING:
            job.entry = replace(
                job.entry, claim=replace(claim, phase=Phase.RUNNING), since=self.now
            )
            job.stops_at = self.now + LOAD + job.seconds_left
            if job.first_start is None:
                job.first_start = self.now
                self.waits.append(self.now - job.entry.arrived)
        for victim in map(self.jobs.get, claim.evicts):
            victim.stops_at = min(victim.stops_at, self.now + ROUND)

    def _stop(self, job):
        entry = job.entry
        balance = self.balances.get(entry.role, Balance())
        self.balances[entry.role] = balance.charged(entry, self.now)
        job.seconds_left -= max(0, self.now - entry.since - LOAD)
        job.entry = replace(entry, claim=Claim(), since=self.now)
        if job.seconds_left < 1e-6:
            del self.jobs[entry.job_id]
        else:
            self.yields += 1

    def step(self, most=600):
        """Lets each waiting job look, and moves the clock to the next end of a job or a round."""
        line = self._line()
        for job in sorted(self.jobs.values(), key=lambda job: line.rank(job.entry)):
            if job.entry.claim.phase != Phase.RUNNING:
                self._decide(job)
        running = self.running()
        held = [uuid for job in running for uuid in job.entry.claim.gpus]
        assert len(held) == len(set(held))
        then = min([self.now + most, *(job.stops_at for job in running)])
        for job in running:
            self.used[job.owner] += len(job.entry.claim.gpus) * (then - self.now)
        if any(job.entry.claim.phase in QUEUED for job in self.jobs.values()):
            self.idle += (len(SEGMENTS) - len(held)) * (then - self.now)
        self.now = then
        for job in running:
            if job.stops_at <= then:
                self._stop(job)

    @property
    def busy(self):
        return sum(self.used.values()) / (sum(self.used.values()) + self.idle)

    @property
    def spread(self):
        """By how much the largest share exceeds the smallest."""
        return max(self.used.values()) / min(self.used.values()) - 1


def day(seed, fair):
    """Every role always has a backlog, and half of all jobs are in the background."""
    cluster = Cluster(fair)
    generators = {role: random.Random(f"{seed} {role}") for role in HABITS}
    while cluster.now < DAY:
        for role, (sizes, minutes, backlog) in HABITS.items():
            choose = generators[role]
            for _ in range(backlog - sum(job.owner == role for job in cluster.jobs.values())):
                seconds = 60 * choose.uniform(*minutes)
                cluster.submit(role, choose.choice(sizes), seconds, yields=choose.random() < 0.5)
        cluster.step(min(600, DAY - cluster.now))
    return cluster


if __name__ == "__main__":
    for seed, fair in itertools.product(range(5), (True, False)):
        done = day(seed, fair)
        total = sum(done.used.values())
        shares = ", ".join(f"{role} {done.used[role] / total:.1%}" for role in HABITS)
        print(
            f"seed {seed}, {'fair' if fair else 'by arrival'}: {done.busy:.1%} busy; {shares}: "
            f"{done.spread:.1%} apart; {len(done.waits)} jobs, {done.yields} yields; "
            f"longest wait {max(done.waits) / 3600:.1f} h"
        )
