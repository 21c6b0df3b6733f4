"""Judges what NVML reports, and marks the GPUs that are out of service in a host's inventory."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from madgpu.common.errors import MadgpuError
from madgpu.devices.host.discovery import UNIDENTIFIED
from madgpu.devices.host.outages import Outages, ServiceState
from madgpu.devices.placement.cluster import DRAINED, DRAINING, FAULTY, Gpu, Host


def judge(state: ServiceState, gpu: Gpu) -> None:
    """Takes the card out of service if this reading of it shows a fault."""
    last = state.cards.setdefault(gpu.card, {})
    fault = gpu.fault
    if gpu.ecc_errors is not None:
        # Only errors that are new count, so that a card can be put back without a reset. If a row
        # has been remapped since the last reading, the driver has repaired them.
        are_new = gpu.ecc_errors not in (0, last.get("ecc_errors"))
        if are_new and gpu.remapped_rows <= last.get("remapped_rows", 0):
            fault = fault or f"it has uncorrected memory errors (ECC count {gpu.ecc_errors})"
        last.update(ecc_errors=gpu.ecc_errors, remapped_rows=gpu.remapped_rows)
    if fault:
        state.take_out(gpu.card, FAULTY, fault)


def record_faults(outages: Outages, host: Host) -> Host:
    """Judges a new inventory. In the result, a card that no longer answers has its last UUID."""
    if all(gpu.simulated for gpu in host.gpus):
        return host
    gpus = [_identified(gpu, outages, host) for gpu in host.gpus]

    def change(state: ServiceState) -> None:
        for gpu in gpus:
            if not gpu.uuid.startswith(UNIDENTIFIED):
                _note_place(state, gpu)
            judge(state, gpu)

    state = _updated(outages, change)
    # If a fault could not be stored, it still holds for this inventory.
    unstored = state.outages.keys() - outages.read().outages.keys()
    gpus = [_marked(gpu, state) if gpu.card in unstored else gpu for gpu in gpus]
    return replace(host, gpus=tuple(gpus))


def with_outages(outages: Outages, hostname: str, host: Host) -> Host:
    """The inventory with the GPUs that are out of service now marked as unusable."""
    if not host.gpus:
        return host
    state = _updated(outages, lambda state: apply_host_drains(state, hostname, host))
    gpus = tuple(_marked(gpu, state) for gpu in host.gpus)
    return replace(host, gpus=gpus, outages=state.signature)


def apply_host_drains(state: ServiceState, hostname: str, host: Host) -> None:
    """Drains the cards that a drain of their whole host has not reached yet, such as a new one."""
    for name, drain in state.host_drains.items():
        for gpu in host.gpus:
            # Real cards go by the machine, because a caller may give any hostname.
            is_covered = name == hostname or (
                not gpu.simulated and drain["machine"] == socket.gethostname()
            )
            if is_covered and gpu.card not in drain["cards"]:
                drain["cards"].append(gpu.card)
                state.take_out(gpu.card, DRAINED, drain["reason"])


def _updated(outages: Outages, change: Callable[[ServiceState], None]) -> ServiceState:
    """Like `Outages.update`, but a full disk does not stop the jobs on healthy cards."""
    with contextlib.suppress(MadgpuError):
        return outages.update(change)
    change(state := outages.read())
    return state


def _place(gpu: Gpu) -> str:
    return f"{socket.gethostname()}-{gpu.index}"


def _note_place(state: ServiceState, gpu: Gpu) -> None:
    """Notes which card has this index. It inherits the outage of a card there that had no UUID."""
    for uuid, card in state.cards.items():
        if card.get("place") == _place(gpu) and uuid != gpu.card:
            del card["place"]
    state.cards.setdefault(gpu.card, {})["place"] = _place(gpu)
    if outage := state.outages.pop(UNIDENTIFIED + _place(gpu), None):
        state.take_out(gpu.card, outage["state"], outage["reason"])


def _identified(gpu: Gpu, outages: Outages, host: Host) -> Gpu:
    if not gpu.uuid.startswith(UNIDENTIFIED):
        return gpu
    answering = {each.card for each in host.gpus}
    for uuid, card in outages.read().cards.items():
        if card.get("place") == _place(gpu) and uuid not in answering:
            return replace(gpu, uuid=uuid)
    return replace(gpu, uuid=UNIDENTIFIED + _place(gpu))


def _marked(gpu: Gpu, state: ServiceState) -> Gpu:
    outage = state.outage_of(gpu.card, gpu.uuid)
    if outage is None:
        return gpu
    now = DRAINING if outage["state"] == DRAINED and gpu.load else outage["state"]
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(outage["started_at"]))
    reason = f"{now} since {since}" + (f": {outage['reason']}" if outage["reason"] else "")
    return replace(gpu, usable=False, state=now, reason=reason, taken_out_at=outage["started_at"])
