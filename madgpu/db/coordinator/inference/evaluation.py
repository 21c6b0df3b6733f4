"""The loss and the metrics over the rows that a job's workers have loaded."""

from __future__ import annotations

from collections.abc import AsyncIterator

from madgpu.db.coordinator.transfers import State
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.protocol import requests
from madgpu.protocol.replies import Scores


async def evaluated(group: WorkerGroup, request: requests.Evaluate) -> Scores:
    """From the workers' tallies alone, in which a large curve such as AUC's is not exact."""
    tallies = [each.tally for each in (await group.ask(request)).values()]
    return await group.ask_one(min(group.workers), requests.Score(tallies))


async def evaluated_exactly(group: WorkerGroup) -> tuple[int, Scores]:
    """The rows, and the scores over all of them: see `worker/metrics/exact_curves.py`."""
    await group.ask(requests.KeepScores())
    passes = (await group.ask(requests.Evaluate("evaluate"))).values()
    tallies, (first, *others) = [each.tally for each in passes], sorted(group.workers)
    scores = await group.ask_one(first, requests.Score(tallies))
    metrics = dict(scores.metrics)
    for name, cuts in (await group.ask_one(first, requests.PlanCurves(tallies))).cuts.items():
        for low, high in zip([*cuts, None], [None, *cuts]):
            points = _points(group, others, requests.CutCurve(name, low, high))
            followed = await group.ask_one(first, requests.FollowCurve(name, low, high), points)
            metrics.update(followed.metrics)
    return sum(each.rows for each in passes), Scores(scores.loss, metrics)


async def _points(
    group: WorkerGroup, workers: list[int], request: requests.CutCurve
) -> AsyncIterator[bytes]:
    """They pass through the coordinator a piece at a time."""
    if workers:
        await group.ask(request, workers)
    for worker in workers:
        async for piece in group.fetch(State([worker])):
            yield piece
