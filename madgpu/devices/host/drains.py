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
from madgpu.devices.host.outages import Outages, ServiceState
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
    if name is None:
        gpus = list(host.gpus)
        uuids = {gpu.card for gpu in gpus}
    elif name in outages.read().outages and not find_gpus(name, host.gpus):
        # The card has been taken out of the host.
        gpus, uuids = [], {name}
    else:
        uuid, gpus = _named(hostname, host, name)
        uuids = {uuid}

    def put_back(state: ServiceState) -> None:
        covered = state.host_drains.pop(hostname, {}).get("cards", ()) if name is None else ()
        for each in (*uuids, *covered, *(gpu.uuid for gpu in gpus)):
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


def _named(hostname: str, host: Host, name: str) -> tuple[str, list[Gpu]]:
    """The UUID of the card or the MIG instance that has this index or UUID, and its devices."""
    gpus = find_gpus(int(name) if name.isdecimal() else name, host.gpus)
    if not gpus:
        raise MadgpuError(f"{hostname} has no GPU {name!r}; {listed(host)}")
    is_instance = gpus[0].card_uuid and name.startswith("MIG-")
    return gpus[0].uuid if is_instance else gpus[0].card, gpus
