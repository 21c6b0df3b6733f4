"""Plans for a job that more than a few workers would not make faster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from madgpu.devices.placement.admission import Demand
from madgpu.devices.placement.cluster import Host, Segment
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import Assignment, eligible_gpus, plan, spread_over_hosts


class UsefulWorkers(NamedTuple):
    on_gpus: int
    on_cpus: int


@dataclass(frozen=True)
class FewWorkers(Demand):
    """The job runs on GPUs alone if there are any, because a CPU worker would set the pace.

    The segments without a worker send their rows to those that have one.
    """

    useful: UsefulWorkers = UsefulWorkers(1, 1)  # noqa: RUF009

    @classmethod
    def of(cls, segments: Sequence[Segment], placement: Placement, useful: UsefulWorkers) -> Demand:
        most = useful.on_gpus if placement.max_gpus is None else placement.max_gpus
        return cls(segments, replace(placement, max_gpus=min(most, useful.on_gpus)), (), useful)

    def plan(self, hosts: Mapping[str, Host]) -> list[Assignment]:
        placement, chosen = self.placement, spread_over_hosts(self.segments)[: self.useful.on_cpus]
        has_gpus = any(eligible_gpus(hosts[each.hostname], placement) for each in self.segments)
        if has_gpus and placement.gpu_limit != 0:
            placement = replace(placement, device="gpu")
            # With a small gpu_fraction, many segments would fit on the few GPUs.
            on_gpus = [each for each in plan(self.segments, hosts, placement) if each.gpu]
            on_gpus.sort(key=lambda each: (each.waits, each.local_rank))
            chosen = [each.segment for each in on_gpus[: self.useful.on_gpus]]
        others = {each.content for each in self.segments} - {each.content for each in chosen}
        return plan(self.segments, hosts, placement, others)
