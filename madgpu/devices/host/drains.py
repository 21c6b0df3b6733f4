"""Drains this host's GPUs, puts them back, and ends the workers that are on them."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.devices.host.allow_lists import find_gpus, listed
from madgpu.devices.host.health import apply_host_drains
from madgpu.devices.host.inventory import simulating_host
from madgpu.devices.host.outages import Outage, Outages, ServiceState
from madgpu.devices.placement.cluster import DRAINED, Gpu, Host


def drain(
    outages: Outages, hostname: str, host: Host, name: str | None, reason: str | None
) -> list[str]:
    """Drains the GPU of this name, or all if it is None. Returns the UUIDs of their devices."""
    if name is None:

        def drain_all(state: ServiceState) -> None:
            machine = socket.gethostname()
            state.host_drains[hostname] = {"reason": reason, "machine": machine, "cards": []}
            apply_host_drains(state, hostname, host)

        outages.update(drain_all)
        return [gpu.uuid for gpu in host.gpus]
    uuid, gpus = _named(hostname, host, name)
    outages.update(lambda state: state.take_out(uuid, DRAINED, reason))
    return [gpu.uuid for gpu in gpus]


def undrain(outages: Outages, hostname: str, host: Host, name: str | None) -> list[str]:
    """Ends the outages of the GPU of this name, or of all. Returns the UUIDs of their devices."""
    stored = outages.read().outages
    if name is None:
        # This includes the GPUs that the host does not list at present.
        gpus = list(host.gpus)
        uuids = {gpu.card for gpu in gpus}
        uuids.update(uuid for uuid, outage in stored.items() if _belongs_to(hostname, outage))
    elif name in stored and not find_gpus(name, host.gpus):
        # The card has been removed from the host.
        gpus, uuids = [], {name}
    else:
        uuid, gpus = _named(hostname, host, name)
        if uuid != gpus[0].card and gpus[0].card in stored:
            raise MadgpuError(
                f"the whole card of {uuid} is out of service; undrain GPU {gpus[0].index} instead"
            )
        uuids = {uuid}

    def put_back(state: ServiceState) -> None:
        if name is None:
            state.host_drains.pop(hostname, None)
        for each in (*uuids, *(gpu.uuid for gpu in gpus)):
            state.outages.pop(each, None)

    outages.update(put_back)
    return [gpu.uuid for gpu in gpus]


def end_workers(leases: Iterable[dict[str, Any]]) -> None:
    for lease in leases:
        # A lease that has just been taken names no worker yet.
        if pid := lease.get("worker_pid"):
            with contextlib.suppress(OSError):
                # The lease may come from another container, where this id is another process's.
                if lease["uuid"].encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)


def _belongs_to(hostname: str, outage: Outage) -> bool:
    if simulated_on := simulating_host(outage["gpu_uuid"]):
        return simulated_on == hostname
    return bool(outage["machine"] == socket.gethostname())


def _named(hostname: str, host: Host, name: str) -> tuple[str, list[Gpu]]:
    """The UUID of the card or the MIG instance that has this index or UUID, and its devices."""
    gpus = find_gpus(int(name) if name.isdecimal() else name, host.gpus)
    if not gpus:
        raise MadgpuError(f"{hostname} has no GPU {name!r}; {listed(host)}")
    is_instance = gpus[0].card_uuid and name.startswith("MIG-")
    return gpus[0].uuid if is_instance else gpus[0].card, gpus
