"""Works out which devices CUDA_VISIBLE_DEVICES and the `gpus` setting allow, as sets of UUIDs.

Indexes are NVML's, as nvidia-smi prints them. Naming a card allows all its MIG instances.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from madgpu.devices.host.discovery import Card
from madgpu.devices.placement.cluster import Gpu, Host


def allowed_by_setting(entries: Iterable[int | str], cards: Sequence[Card]) -> set[str]:
    return {uuid for entry in entries for uuid in _named(entry, cards)}


def allowed_by_variable(value: str, cards: Sequence[Card]) -> set[str]:
    """Follows CUDA: an invalid entry ends the list, and a repeated entry allows no device."""
    some_unidentified = not all(card.uuid for card in cards)
    allowed: set[str] = set()
    for entry in map(str.strip, value.split(",")):
        named = _named(int(entry) if entry.isdecimal() else entry, cards)
        if named & allowed:
            return set()
        # A UUID that matches nothing may belong to a lost card. It must not hide the working cards
        # that follow it in the list.
        if not named and not (some_unidentified and entry.startswith(("GPU-", "MIG-"))):
            break
        allowed |= named
    return allowed


def find_gpus(entry: int | str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The devices that an index, a UUID or the unambiguous start of a UUID names."""
    if isinstance(entry, int):
        return [gpu for gpu in gpus if gpu.index == entry]
    uuids = {uuid for gpu in gpus for uuid in (gpu.uuid, gpu.card)}
    matches = [entry] if entry in uuids else []
    if not matches and entry.startswith(("GPU-", "MIG-")):
        matches = [uuid for uuid in uuids if uuid.lower().startswith(entry.lower())]
    return [gpu for gpu in gpus if len(matches) == 1 and matches[0] in (gpu.uuid, gpu.card)]


def listed(host: Host) -> str:
    """The end of an error message about a GPU that the host lacks."""
    if not host.gpus:
        return f"it has none at all: {host.reason}"
    return "choose from " + ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in host.gpus)


def _named(entry: int | str, cards: Sequence[Card]) -> set[str]:
    return {gpu.uuid for gpu in find_gpus(entry, [gpu for card in cards for gpu in card.devices])}
