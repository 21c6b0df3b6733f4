"""Gives each segment a device, with a reason, from the topology, the inventory and the options."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from madgpu.common.errors import NO_RESOURCES, MadgpuError
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.cluster import OK, Gpu, Host, Segment
from madgpu.devices.placement.options import Placement

_HOSTS_IN_AN_ERROR = 4


@dataclass(frozen=True)
class Assignment:
    segment: Segment
    local_rank: int
    segments_on_host: int
    # This counts only the usable GPUs.
    gpus_on_host: int
    device: str
    gpu: Gpu | None
    gpu_fraction: float | None
    memory_limit_mb: int | None
    cpu_threads: int
    reason: str
    # Whether other jobs leave no room on the GPU now.
    waits: bool
    # Whether the segment would compute on the CPU, if its host's max_cpu_workers allowed it.
    held_back: bool = False

    def row(self) -> dict[str, Any]:
        """The columns of device_map."""
        return {
            "segment_id": self.segment.content,
            "hostname": self.segment.hostname,
            "local_rank": self.local_rank,
            "segments_on_host": self.segments_on_host,
            "gpus_on_host": self.gpus_on_host,
            "device": self.device,
            "gpu_index": self.gpu.index if self.gpu else None,
            "gpu_uuid": self.gpu.uuid if self.gpu else None,
            "gpu_name": self.gpu.name if self.gpu else None,
            "gpu_fraction": self.gpu_fraction,
            "cpu_threads": self.cpu_threads,
            "reason": self.reason,
        }


class _Pick(NamedTuple):
    gpu: Gpu
    fraction: float
    memory_limit_mb: int
    waits: bool


class _Allotment:
    """The GPUs that segments get, by content id, when they choose in the order given."""

    def __init__(
        self, order: Sequence[Segment], offered: Mapping[str, Sequence[Gpu]], placement: Placement
    ) -> None:
        self.offered = offered
        self.picks: dict[int, _Pick] = {}
        # The fractions that this job has taken. They are keyed by UUID, because two hostnames may
        # see the same GPU.
        self.taken: dict[str, float] = {}
        self._placement = placement
        # If the job has a GPU limit, the segments that have a free GPU choose first.
        for may_wait in (True,) if placement.gpu_limit is None else (False, True):
            for segment in order:
                if segment.content in self.picks:
                    continue
                pick = self._best(offered[segment.hostname])
                if pick and (may_wait or not pick.waits):
                    self.picks[segment.content] = pick
                    self.taken[pick.gpu.uuid] = self.taken.get(pick.gpu.uuid, 0.0) + pick.fraction

    def at_cap(self) -> bool:
        limit = self._placement.gpu_limit
        return limit is not None and len(self.taken) >= limit

    def merit(self) -> tuple[int, int, bool]:
        picks = self.picks.values()
        memory = min((pick.gpu.memory_mb for pick in picks), default=0)
        return len(picks), memory, not any(pick.waits for pick in picks)

    def _best(self, gpus: Sequence[Gpu]) -> _Pick | None:
        wanted = self._placement.gpu_fraction
        if self.at_cap():
            gpus = [gpu for gpu in gpus if gpu.uuid in self.taken]
        picks = []
        for gpu in gpus:
            own = self.taken.get(gpu.uuid, 0.0)
            alone = gpu_memory.memory_limit(gpu, wanted, own)
            if alone is not None:
                now = gpu_memory.memory_limit(gpu, wanted, own + gpu.load) if gpu.load else alone
                fraction = gpu_memory.leased_fraction(gpu, wanted)
                picks.append(_Pick(gpu, fraction, now or alone, waits=now is None))
        return min(picks, key=self._preference, default=None)

    def _preference(self, pick: _Pick) -> tuple[bool, bool, float, int]:
        load = round(pick.gpu.load + self.taken.get(pick.gpu.uuid, 0.0), 9)
        return pick.waits, gpu_memory.used_outside(pick.gpu), load, pick.gpu.index


def eligible_gpus(host: Host, placement: Placement) -> list[Gpu]:
    """The GPUs of a host that could hold one of this job's workers if no other job held them."""
    if placement.device == "cpu":
        return []
    return [gpu for gpu in host.gpus if not gpu_memory.obstacle(gpu, placement.gpu_fraction)]


def _local_ranks(segments: Sequence[Segment]) -> dict[int, int]:
    """Numbers each host's segments from 0, and returns those numbers by content id."""
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return {each.content: next(counters[each.hostname]) for each in segments}


def spread_over_hosts(segments: Sequence[Segment]) -> list[Segment]:
    """Returns the first segment of each host, then the second of each, and so on."""
    ranks = _local_ranks(segments)
    return sorted(segments, key=lambda segment: ranks[segment.content])


def plan(
    segments: Sequence[Segment],
    hosts: Mapping[str, Host],
    placement: Placement,
    idle: Collection[int] = (),
) -> list[Assignment]:
    """Returns an assignment for each segment, in order of content id.

    The `idle` segments have no rows, and get no device.
    """
    idle = frozenset(idle)
    segments = sorted(segments, key=lambda segment: segment.content)
    ranks, segment_counts = _local_ranks(segments), Counter(each.hostname for each in segments)
    order = [each for each in spread_over_hosts(segments) if each.content not in idle]
    allotment = _allot(order, hosts, placement)
    picks = allotment.picks
    without_gpu = {s.hostname for s in order if s.content not in picks}
    shortage = {name: _shortage(name, hosts[name], allotment, placement) for name in without_gpu}
    gpu_only = placement.device == "gpu"
    if gpu_only and order and not picks:
        raise _no_gpu_error(shortage)
    on_cpu = (
        set() if gpu_only else _cpu_workers([s for s in order if s.content not in picks], hosts)
    )
    worker_counts = Counter(s.hostname for s in order if s.content in picks or s.content in on_cpu)

    assignments = []
    for segment in segments:
        name, pick = segment.hostname, picks.get(segment.content)
        host = hosts[name]
        if pick:
            device, reason = "gpu", _gpu_reason(pick, host, placement)
        elif segment.content in idle:
            device, reason = "none", "the segment has no rows"
        elif gpu_only:
            device, reason = "none", f"sends its rows to a segment with a GPU: {shortage[name]}"
        elif segment.content in on_cpu:
            device, reason = "cpu", shortage[name]
        else:
            limit = f"max_cpu_workers is {host.max_cpu_workers} on {name}"
            device, reason = "none", f"sends its rows to another segment: {limit}"
        cores = host.cores - host.reserve_cores
        assignments.append(
            Assignment(
                segment=segment,
                local_rank=ranks[segment.content],
                segments_on_host=segment_counts[name],
                gpus_on_host=sum(gpu.usable for gpu in host.gpus),
                device=device,
                gpu=pick.gpu if pick else None,
                gpu_fraction=pick.fraction if pick else None,
                memory_limit_mb=pick.memory_limit_mb if pick else None,
                cpu_threads=0 if device == "none" else max(1, cores // worker_counts[name]),
                reason=reason,
                waits=pick.waits if pick else False,
                held_back=device == "none" and not (gpu_only or segment.content in idle),
            )
        )
    return assignments


def _cpu_workers(candidates: Sequence[Segment], hosts: Mapping[str, Host]) -> set[int]:
    by_host = defaultdict(list)
    for segment in candidates:
        by_host[segment.hostname].append(segment.content)
    return {each for name, own in by_host.items() for each in own[: hosts[name].max_cpu_workers]}


def _allot(order: Sequence[Segment], hosts: Mapping[str, Host], placement: Placement) -> _Allotment:
    names = dict.fromkeys(segment.hostname for segment in order)
    offered = {name: eligible_gpus(hosts[name], placement) for name in names}
    if not (placement.same_gpu_model and any(offered.values())):
        return _Allotment(order, offered, placement)

    offers_by_model: dict[str, dict[str, list[Gpu]]] = defaultdict(dict)
    for name, gpus in offered.items():
        for gpu in gpus:
            offers_by_model[gpu.name].setdefault(name, []).append(gpu)
    models_on = {name: {gpu.name for gpu in gpus} for name, gpus in offered.items()}
    order_by_model = defaultdict(list)
    for segment in order:
        for model in models_on[segment.hostname]:
            order_by_model[model].append(segment)
    allotments = (
        _Allotment(order_by_model[model], offers, placement)
        for model, offers in offers_by_model.items()
    )
    return max(allotments, key=_Allotment.merit)


def _gpu_reason(pick: _Pick, host: Host, placement: Placement) -> str:
    gpu = pick.gpu
    name = f"simulated GPU {gpu.index}" if gpu.simulated else f"GPU {gpu.index}"
    if pick.waits:
        notes = [f"waits for {name}, which other jobs hold (load {gpu.load:g})"]
    elif pick.fraction == 1:
        notes = [f"has {name} to itself"]
    elif gpu.load:
        notes = [f"takes {pick.fraction:g} of {name}, beside other jobs (load {gpu.load:g})"]
    else:
        notes = [f"takes {pick.fraction:g} of {name}"]
    if pick.fraction != placement.gpu_fraction:
        notes.append("a GPU in exclusive compute mode is never shared")
    if gpu_memory.used_outside(gpu):
        notes.append(f"programs outside the database hold {gpu.outside_mb} MB of it")
    if gpu.throttling:
        notes.append(f"it is throttled ({gpu.throttling})")
    if gpu.simulated:
        notes.append("the arithmetic runs on the CPU")
    notes += [gpu_memory.obstacle(other, 1.0) for other in host.gpus if other.state != OK]
    return "; ".join(notes)


def _shortage(name: str, host: Host, allotment: _Allotment, placement: Placement) -> str:
    """Why a segment of this host got no GPU."""
    if placement.device == "cpu":
        return 'device is "cpu"'
    if not host.gpus:
        return f"{name} has no GPU" + (f": {host.reason}" if host.reason else "")
    wanted = placement.gpu_fraction
    offered = allotment.offered.get(name, ())
    notes = []
    if any(gpu_memory.memory_limit(g, wanted, allotment.taken.get(g.uuid, 0.0)) for g in offered):
        whose = "" if placement.gpu_limit == placement.max_gpus else "its role's "
        notes.append(f"the job has reached {whose}max_gpus ({placement.gpu_limit})")
    elif offered:
        count = "the 1 GPU" if len(offered) == 1 else f"the {len(offered)} GPUs"
        notes.append(f"other segments of this job fill {count} that it can use on {name}")
        if not all(gpu.exclusive for gpu in offered):
            notes.append("a lower gpu_fraction lets more segments share a GPU")
    obstacles = [text for gpu in host.gpus if (text := gpu_memory.obstacle(gpu, wanted))]
    if len(offered) + len(obstacles) < len(host.gpus):
        model = next(iter(allotment.picks.values())).gpu.name
        notes.append(f"same_gpu_model leaves out the GPUs of {name} that are not {model}")
    return "; ".join(notes + obstacles)


def _no_gpu_error(shortage: Mapping[str, str]) -> MadgpuError:
    lines = [f"\n  {name}: {shortage[name]}" for name in sorted(shortage)[:_HOSTS_IN_AN_ERROR]]
    if len(shortage) > len(lines):
        lines.append(f"\n  and {len(shortage) - len(lines)} more")
    return MadgpuError(
        'device is "gpu", but no segment can have a GPU; run madgpu.doctor() to check the hosts,'
        ' or set device to "auto" to use the CPU' + "".join(lines),
        NO_RESOURCES,
    )
