"""Which submissions get a connection next. Their jobs then queue for devices like any other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from madgpu.runner.submissions import Queue, Submission


def to_start(
    queued: Sequence[Submission],
    running: Sequence[Submission],
    max_jobs: int,
    queues: Mapping[int, Queue] | None = None,
) -> list[Submission]:
    """Chooses at most one submission of each role, so that a role's jobs reach the queue in order.

    `queues` has the roles' resource queues on Greenplum. Attempts do not take a resource queue's
    slots, so its limit on active statements is applied here.
    """
    queues = queues or {}
    firsts: dict[int, Submission] = {}
    for each in sorted(queued, key=lambda each: (-each.priority, each.id)):
        firsts.setdefault(each.role, each)
    counts = Counter(each.role for each in running)
    chosen: list[Submission] = []
    for each in sorted(firsts.values(), key=lambda e: (-e.priority, counts[e.role], e.id)):
        if queue := queues.get(each.role):
            active = sum(queues.get(other.role) == queue for other in (*running, *chosen))
            if active >= queue.active_statements:
                continue
        # A submission may exceed max_jobs, up to twice that number, if its role has nothing running
        # at its priority or above. Otherwise a backlog of other submissions could keep it from ever
        # reaching the device queue.
        is_unserved = not any(r.role == each.role and r.priority >= each.priority for r in running)
        if len(running) + len(chosen) < max_jobs * (2 if is_unserved else 1):
            chosen.append(each)
    return chosen
