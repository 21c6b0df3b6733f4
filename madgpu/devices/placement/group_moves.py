"""Decides which worker hands queued groups to which, so that no share of a GPU stands idle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from madgpu.devices.placement.planner import Assignment

Workers = Mapping[int, Assignment]


class Move(NamedTuple):
    giver: int
    taker: int
    groups: int


def _card(worker: Assignment) -> str:
    return worker.gpu.uuid if worker.gpu else f"the CPU of {worker.segment.hostname}"


def _nearness(one: Assignment, other: Assignment) -> tuple[bool, bool]:
    return one.segment.hostname == other.segment.hostname, _card(one) == _card(other)


def dealt(queued: Mapping[int, int], workers: Workers) -> list[Move]:
    """Before any group starts, gives each worker that has none its even part.

    `workers` has the least loaded GPUs first, and those get the groups that are left over.
    """
    even, more = divmod(sum(queued.values()), len(workers))
    parts = {worker: even + (place < more) for place, worker in enumerate(workers)}
    spare = {worker: queued[worker] - parts[worker] for worker in workers}
    moves = []
    for taker in (worker for worker in workers if not queued[worker] and parts[worker]):
        givers = [worker for worker in workers if spare[worker] > 0]
        giver = max(givers, key=lambda w: (_nearness(workers[w], workers[taker])[0], spare[w]))
        moves.append(Move(giver, taker, min(parts[taker], spare[giver])))
        spare[giver] -= moves[-1].groups
    return moves


def for_idle(idle: Collection[int], queued: Mapping[int, int], workers: Workers) -> list[Move]:
    """Each idle worker takes half of a queue. Those on the least loaded GPUs choose first."""
    left, waiting, moves = dict(queued), list(idle), []
    loads: Counter[str] = Counter(_card(each) for w, each in workers.items() if w not in idle)
    while waiting and (givers := [worker for worker, count in left.items() if count]):
        taker = min(waiting, key=lambda w: loads[_card(workers[w])])
        giver = max(givers, key=lambda w: (_nearness(workers[w], workers[taker]), left[w]))
        moves.append(Move(giver, taker, (left[giver] + 1) // 2))
        left[giver] -= moves[-1].groups
        loads[_card(workers[taker])] += 1
        waiting.remove(taker)
    return moves


def handed_over(
    serving: Collection[int], queued: Mapping[int, int], workers: Workers
) -> list[Move]:
    """Each worker that is not `serving` gives its whole queue to the nearest one that is."""
    return [
        Move(giver, max(serving, key=lambda w: _nearness(workers[w], workers[giver])), count)
        for giver, count in queued.items()
        if count and giver not in serving
    ]
