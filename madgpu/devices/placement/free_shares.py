"""The demand of a job that can use any number of shares of GPUs, on any hosts."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from madgpu.common import limits
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.admission import Demand, gpu_shares
from madgpu.devices.placement.cluster import Host, Segment
from madgpu.devices.placement.planner import Assignment, eligible_gpus, plan


@dataclass(frozen=True)
class FreeShares(Demand):
    """Takes the shares that are free, the least loaded first, and waits only if none is.

    If no host has a GPU for the job, each segment gets a worker on the CPU as usual.
    """

    # The most workers that the job has work for.
    count: int = 1
    # The workers that the job has already. The hosts' loads include them, and a plan adds to them.
    running: Sequence[Assignment] = ()
    # The ids of the workers that it has had earlier. No new worker gets one of them.
    used: Collection[int] = ()

    def plan(self, hosts: Mapping[str, Host]) -> list[Assignment]:
        hosts = self._within_limits(hosts)
        slots = [
            slot
            for name in dict.fromkeys(segment.hostname for segment in self.segments)
            for slot in itertools.islice(self._slots(name), self._room(name, hosts[name]))
        ]
        if not slots:
            idle = [segment.content for segment in self.segments[self.count :]]
            return [] if self.running else plan(self.segments, hosts, self.placement, idle)
        placement = replace(self.placement, device="gpu", max_gpus=None)
        placement = replace(placement, role_max_gpus=None, acting_max_gpus=None)
        picks = _least_loaded_first([each for each in plan(slots, hosts, placement) if each.gpu])
        free = self._within_gpu_limit([each for each in picks if not each.waits])[: self.count]
        return self._numbered(free or ([] if self.running else picks[:1]), hosts)

    def _within_limits(self, hosts: Mapping[str, Host]) -> Mapping[str, Host]:
        """Leaves out the GPUs that `same_gpu_model` rules out for a job that is running."""
        models = {each.gpu.name for each in self.running if each.gpu}
        if not (models and self.placement.same_gpu_model):
            return hosts
        return {
            name: replace(host, gpus=tuple(gpu for gpu in host.gpus if gpu.name in models))
            for name, host in hosts.items()
        }

    def _within_gpu_limit(self, picks: Sequence[Assignment]) -> list[Assignment]:
        uuids = [*gpu_shares(self.running), *gpu_shares(picks)]
        allowed = list(dict.fromkeys(uuids))[: self.placement.gpu_limit]
        return [each for each in picks if each.gpu and each.gpu.uuid in allowed]

    def _slots(self, hostname: str) -> Iterator[Segment]:
        """The ids that are unused on this host. Every segment's first worker comes first."""
        own = [segment for segment in self.segments if segment.hostname == hostname]
        used = {*self.used, *(each.segment.content for each in self.running)}
        slots = (segment.worker(number) for number in itertools.count() for segment in own)
        return (slot for slot in slots if slot.content not in used)

    def _room(self, hostname: str, host: Host) -> int:
        wanted = self.placement.gpu_fraction
        shares = sum(
            int(1 / gpu_memory.leased_fraction(gpu, wanted) + 1e-9)
            for gpu in eligible_gpus(host, self.placement)
        )
        running = sum(each.segment.hostname == hostname for each in self.running)
        most = min(limits.WORKERS, host.max_workers or limits.WORKERS)
        return max(0, min(shares, most - running))

    def _numbered(self, picks: list[Assignment], hosts: Mapping[str, Host]) -> list[Assignment]:
        """Gives each host's picks its first ids, and shares of its cores."""
        counts = Counter(each.segment.hostname for each in (*self.running, *picks))
        slots = {name: self._slots(name) for name in counts}
        numbered = []
        for each in picks:
            name = each.segment.hostname
            threads = max(1, (hosts[name].cores - hosts[name].reserve_cores) // counts[name])
            numbered.append(replace(each, segment=next(slots[name]), cpu_threads=threads))
        return numbered


def _least_loaded_first(picks: Sequence[Assignment]) -> list[Assignment]:
    """Orders them by the load that each finds on its GPU. Among equals, the hosts take turns."""
    taken: dict[str, float] = defaultdict(float)
    ranked = []
    for each in sorted(picks, key=lambda each: each.local_rank):
        if gpu := each.gpu:
            load = round(gpu.load + taken[gpu.uuid], 9)
            ranked.append(((each.waits, gpu_memory.used_outside(gpu), load), each))
            taken[gpu.uuid] += each.gpu_fraction or 0
    return [each for _, each in sorted(ranked, key=lambda pair: pair[0])]
