"""Chooses the GPUs of a reservation, which a program outside the database will use."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from madgpu.common.errors import NO_RESOURCES, MadgpuError
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.admission import Demand
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.planner import Assignment, eligible_gpus

# A holder is the worker that keeps a reserved GPU's lease. It takes almost no memory, and with a
# device of this name it does not count against its host's limits on workers.
_HOLDER = "reserved"
_REASONS_IN_AN_ERROR = 4


class _Offer(NamedTuple):
    segment: Segment
    gpu: Gpu
    # Whether other jobs leave no room on the GPU now.
    waits: bool

    @property
    def drawbacks(self) -> tuple[bool, bool, float]:
        return self.waits, gpu_memory.used_outside(self.gpu), round(self.gpu.load, 9)


def _drawbacks(choice: Sequence[_Offer]) -> tuple[int, int, int, float]:
    """GPUs that are free now come first, then few hosts, and then the least load."""
    waits, used_outside, loads = zip(*(offer.drawbacks for offer in choice))
    hosts = {offer.segment for offer in choice}
    return sum(waits), len(hosts), sum(used_outside), round(sum(loads), 9)


@dataclass(frozen=True)
class Reservation(Demand):
    """`placement.max_gpus` different GPUs. `segments` has one segment of each host to consider."""

    # The number of the first holder among its segment's workers.
    first_holder: int = 0
    remedy = "or ask for less with gpus or gpu_fraction"

    @property
    def _count(self) -> int:
        return self.placement.max_gpus or 1

    def plan(self, hosts: Mapping[str, Host]) -> list[Assignment]:
        limit = self.placement.roles_gpu_limit
        if limit is not None and limit < self._count:
            raise MadgpuError(
                f"cannot reserve {_gpus(self._count)}, because the role's max_gpus is {limit}; ask "
                "for fewer, or have a superuser raise it with madgpu.configure_role",
                NO_RESOURCES,
            )
        choices = list(self._choices(hosts))
        complete = [choice for choice in choices if len(choice) == self._count]
        if not complete:
            raise self._impossible(hosts, max(map(len, choices), default=0))
        chosen = min(complete, key=_drawbacks)
        holders = [
            self._assignment(offer.segment.worker(number), offer)
            for number, offer in enumerate(chosen, self.first_holder)
        ]
        # The other hosts are listed too, so that a reservation that waits queues for their GPUs.
        used = {offer.segment for offer in chosen}
        return holders + [self._assignment(each) for each in self.segments if each not in used]

    def _choices(self, hosts: Mapping[str, Host]) -> Iterator[list[_Offer]]:
        """The best GPUs of each host, and of all hosts together. A choice may be too short."""
        wanted = self.placement.gpu_fraction
        by_model = defaultdict(list)
        for segment in self.segments:
            for gpu in eligible_gpus(hosts[segment.hostname], self.placement):
                waits = gpu_memory.memory_limit(gpu, wanted, gpu.load) is None
                model = gpu.name if self.placement.same_gpu_model else None
                by_model[model].append(_Offer(segment, gpu, waits))
        for offers in by_model.values():
            free = Counter(offer.segment for offer in offers if not offer.waits)
            offers.sort(key=lambda offer: (offer.drawbacks, -free[offer.segment]))
            by_host = defaultdict(list)
            for offer in offers:
                by_host[offer.segment].append(offer)
            yield from (own[: self._count] for own in by_host.values())
            # Two hostnames may see the same GPU.
            yield list({offer.gpu.uuid: offer for offer in offers}.values())[: self._count]

    def _assignment(self, segment: Segment, offer: _Offer | None = None) -> Assignment:
        wanted = self.placement.gpu_fraction
        return Assignment(
            segment=segment,
            local_rank=0,
            segments_on_host=0,
            gpus_on_host=0,
            device=_HOLDER if offer else "none",
            gpu=offer.gpu if offer else None,
            gpu_fraction=gpu_memory.leased_fraction(offer.gpu, wanted) if offer else None,
            memory_limit_mb=gpu_memory.memory_limit(offer.gpu, wanted, 0) if offer else None,
            cpu_threads=1,
            reason="",
            waits=bool(offer and offer.waits),
        )

    def _impossible(self, hosts: Mapping[str, Host], most: int) -> MadgpuError:
        reasons = []
        for segment in self.segments:
            name, host = segment.hostname, hosts[segment.hostname]
            if not host.gpus:
                reasons.append(f"{name} has no GPU" + (f": {host.reason}" if host.reason else ""))
            obstacles = (gpu_memory.obstacle(gpu, self.placement.gpu_fraction) for gpu in host.gpus)
            reasons += [f"{name}: {obstacle}" for obstacle in obstacles if obstacle]
        where = self.segments[0].hostname if len(self.segments) == 1 else "the cluster"
        kind = " of one model" if self.placement.same_gpu_model else ""
        remedy = "ask for fewer, or see madgpu.gpus" if most else "see madgpu.doctor()"
        return MadgpuError(
            f"cannot reserve {_gpus(self._count)}, because {where} has {most or 'none'}{kind} that "
            f"can be used; {remedy}"
            + "".join(f"\n  {reason}" for reason in reasons[:_REASONS_IN_AN_ERROR]),
            NO_RESOURCES,
        )


def _gpus(count: int) -> str:
    return f"{count} GPUs" if count > 1 else "a GPU"
