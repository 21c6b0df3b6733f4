"""Works out which devices CUDA_VISIBLE_DEVICES and the `gpus` setting allow, as sets of UUIDs.

Indexes are NVML's, as nvidia-smi prints them. Naming a card allows all its MIG instances.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from madgpu.devices.host.discovery import Card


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


def _named(entry: int | str, cards: Sequence[Card]) -> set[str]:
    if isinstance(entry, int):
        return {gpu.uuid for card in cards if card.index == entry for gpu in card.devices}
    if not entry.startswith(("GPU-", "MIG-")):
        return set()
    devices = {gpu.uuid: {gpu.uuid} for card in cards for gpu in card.devices}
    devices.update({card.uuid: {gpu.uuid for gpu in card.devices} for card in cards})
    if entry in devices:
        return devices[entry]
    matches = [uuid for uuid in devices if uuid.lower().startswith(entry.lower())]
    return devices[matches[0]] if len(matches) == 1 else set()
