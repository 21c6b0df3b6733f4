"""Decides which trial of a search runs on which slot next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping


class Scheduler:
    """Trials run a step at a time, so each step is a new chance to place them well.

    `devices` names each slot's GPU, or gives None for a CPU. At most `max_active` trials are
    under way, running or between steps.
    """

    def __init__(self, devices: Mapping[int, str | None], max_active: int) -> None:
        self._devices = dict(devices)
        self._max_active = max_active
        self.running: dict[int, int] = {}
        self._ready: dict[int, Collection[int]] = {}
        self._last_slot: dict[int, int] = {}

    def finish(self, slot: int, next_slots: Collection[int]) -> None:
        """Ends the step that runs on `slot`.

        The trial's next step may run on any of `next_slots`. If that is empty, the trial leaves the
        scheduler.
        """
        trial = self.running.pop(slot)
        if next_slots:
            self._ready[trial] = next_slots
            self._last_slot[trial] = slot
        else:
            self._last_slot.pop(trial, None)

    def assign(self, new_trial: Callable[[], int | None]) -> list[tuple[int, int]]:
        """Fills the free slots, and returns each (trial, slot) that starts a step.

        `new_trial` begins a trial, which can start on any slot, or gives None when there is none.
        """
        started = []
        # A trial that has few slots left to visit must not lose them to one that has many.
        for trial in sorted(self._ready, key=lambda trial: (len(self._ready[trial]), trial)):
            free = [s for s in self._ready[trial] if s in self._devices and s not in self.running]
            if free:
                del self._ready[trial]
                started.append(self._start(trial, free))
        while free := [slot for slot in self._devices if slot not in self.running]:
            active = len(self.running) + len(self._ready)
            trial_or_none = new_trial() if active < self._max_active else None
            if trial_or_none is None:
                break
            started.append(self._start(trial_or_none, free))
        return started

    def _needed(self, trials_left: int) -> int:
        return max(1, min(trials_left, self._max_active))

    def has_too_many_gpu_slots(self, trials_left: int) -> bool:
        return sum(map(bool, self._devices.values())) > self._needed(trials_left)

    def spare(self, trials_left: int, frees_whole_gpus: bool) -> list[int]:
        """Returns the idle GPU slots that the remaining trials are too few to keep busy.

        Unless whole GPUs are to be freed, the slots that stay are spread over the GPUs.
        """
        busy = Counter(self._devices[slot] for slot in self.running)
        on_gpus = [slot for slot, gpu in self._devices.items() if gpu]
        on_gpus.sort(key=lambda slot: (slot not in self.running, -busy[self._devices[slot]], slot))
        if not frees_whole_gpus:
            gpus = [self._devices[slot] for slot in on_gpus]
            ranks = {slot: gpus[:n].count(gpus[n]) for n, slot in enumerate(on_gpus)}
            on_gpus.sort(key=ranks.__getitem__)
        return [slot for slot in on_gpus[self._needed(trials_left) :] if slot not in self.running]

    def retire(self, slots: Collection[int], able: Callable[[int], Collection[int]]) -> None:
        """Removes idle slots. `able` gives the slots on which a trial's next step can now run."""
        for slot in slots:
            del self._devices[slot]
        self._ready = {trial: able(trial) for trial in self._ready}

    def _start(self, trial: int, free: list[int]) -> tuple[int, int]:
        busy = Counter(self._devices[slot] for slot in self.running)

        def cost(slot: int) -> tuple[bool, int, bool, int]:
            gpu = self._devices[slot]
            return gpu is None, busy[gpu], slot != self._last_slot.get(trial), slot

        slot = min(free, key=cost)
        self.running[slot] = trial
        return trial, slot


def explain(
    trials: int, devices: Mapping[int, str | None], fraction: float, max_concurrent: int | None
) -> str:
    """Returns a notice such as "10 trials, 4 at a time: 2 GPUs, 0.5 each".

    If the user gave `max_concurrent`, the notice also says what limits the trials at a time.
    """
    at_a_time = min(trials, len(devices), max_concurrent or trials)
    gpus = len({gpu for gpu in devices.values() if gpu})
    cpus = sum(gpu is None for gpu in devices.values())
    parts = [f"{_count(gpus, 'GPU')}, {fraction:g} each"] if gpus else []
    if cpus:
        parts.append(_count(cpus, "CPU worker"))
    text = f"{_count(trials, 'trial')}, {at_a_time} at a time: {', and '.join(parts)}"
    if at_a_time == trials or max_concurrent is None:
        return text
    if at_a_time == max_concurrent:
        return f"{text}; max_concurrent_trials is the limit"
    limit = "CPU workers" if cpus else "GPUs"
    remedy = "" if cpus else "; a lower gpu_fraction fits more on each"
    return f"{text}; {limit} are the limit, not max_concurrent_trials ({max_concurrent}){remedy}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
