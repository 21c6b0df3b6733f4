"""This host as the planner sees it: its cores, and its GPUs with their states."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Callable

from madgpu.devices.host.allow_lists import allowed_by_setting, allowed_by_variable
from madgpu.devices.host.cores import usable_cores
from madgpu.devices.host.discovery import Card, Discovery, discover
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.leases import Leases
from madgpu.devices.host.ledger import REMEMBERED_SECONDS
from madgpu.devices.host.memory import Memory
from madgpu.devices.host.settings import HostSettings
from madgpu.devices.placement.cluster import Gpu, Host

SIMULATED_MEMORY_MB = 16_384
_LEFT_OUT = 'left out by the host\'s "gpus" setting; see madgpu.configure_host'
_SIMULATED = "GPU-simulated-"


def take_inventory(
    installation: Installation,
    hostname: str,
    settings: HostSettings,
    loads: Mapping[str, float],
    pause: Callable[[], None],
) -> Host:
    """`loads` holds the leased fractions by UUID. `pause` is called often, and raises to cancel."""
    if settings.simulated_gpus is None:
        found = discover(installation, hostname, pause)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    else:
        found, visible = _simulate(hostname, settings.simulated_gpus), None
    gpus = [_loaded(gpu, loads.get(gpu.uuid, 0.0)) for card in found.cards for gpu in card.devices]
    if visible is not None:
        reason = f"left out by the server's CUDA_VISIBLE_DEVICES={visible!a}"
        gpus = _only(allowed_by_variable(visible, found.cards), gpus, reason)
    if settings.gpus is not None:
        gpus = _only(allowed_by_setting(settings.gpus, found.cards), gpus, _LEFT_OUT)
    memory = Memory.of_host()
    fitting = memory.max_workers(settings)
    max_cpu_workers = settings.max_cpu_workers or fitting
    return Host(
        usable_cores(),
        tuple(gpus),
        settings.reserve_cores,
        found.reason,
        found.driver,
        max_cpu_workers,
        # The limit is high enough to give every usable GPU a worker, and to let a max_cpu_workers
        # that the DBA has set be reached.
        max(fitting, sum(gpu.usable for gpu in gpus) + (settings.max_cpu_workers or 0)),
        memory.total_mb,
        memory.cache_mb(settings),
    )


def settled_inventory(
    installation: Installation,
    hostname: str,
    settings: HostSettings,
    leases: Leases,
    pause: Callable[[], None],
) -> Host:
    """Takes the inventory, and retries for a few seconds while the driver may still be freeing the
    memory of a worker that has just ended.
    """
    deadline = time.monotonic() + REMEMBERED_SECONDS
    while True:
        host = take_inventory(installation, hostname, settings, leases.loads(), pause)
        if time.monotonic() > deadline or not leases.are_settling(host):
            return host
        time.sleep(0.1)


def is_withdrawn(host: Host, uuid: str) -> bool:
    """Whether the settings or an outage now exclude a GPU that a job's plan has just chosen."""
    gpu = next((each for each in host.gpus if each.uuid == uuid), None)
    if gpu is None:
        return uuid.startswith(_SIMULATED)
    return gpu.reason == _LEFT_OUT or gpu.taken_out_at is not None


def simulating_host(uuid: str) -> str | None:
    """The hostname in a simulated GPU's UUID, or None for a real GPU."""
    return uuid[len(_SIMULATED) :].rpartition("-")[0] if uuid.startswith(_SIMULATED) else None


def _simulate(hostname: str, wanted: int | tuple[str, ...]) -> Discovery:
    names = ("Simulated GPU",) * wanted if isinstance(wanted, int) else wanted
    reason = "simulated: the arithmetic runs on the CPU"
    cards = []
    for index, name in enumerate(names):
        uuid = f"{_SIMULATED}{hostname}-{index}"
        gpu = Gpu(index, uuid, name, SIMULATED_MEMORY_MB, simulated=True, reason=reason)
        cards.append(Card(index, uuid, (gpu,)))
    return Discovery(cards, reason="" if cards else 'its "simulated_gpus" setting is 0')


def _loaded(gpu: Gpu, load: float) -> Gpu:
    # In a container NVML reports the host's process ids, so memory cannot be traced to workers.
    leased_mb = round(load * (gpu.memory_mb - gpu.reserved_mb))
    return replace(gpu, load=load, outside_mb=max(0, gpu.memory_used_mb - leased_mb))


def _only(allowed: set[str], gpus: list[Gpu], reason: str) -> list[Gpu]:
    return [
        replace(gpu, usable=False, reason=reason) if gpu.usable and gpu.uuid not in allowed else gpu
        for gpu in gpus
    ]
