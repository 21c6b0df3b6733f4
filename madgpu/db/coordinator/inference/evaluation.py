"""The loss and the metrics over the rows that a job's workers have loaded."""

from __future__ import annotations

from collections.abc import AsyncIterator

from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.worker.workloads.keras.messages.inference import (
    CutCurve,
    FollowCurve,
    KeepScores,
    PlanCurves,
)
from madgpu.worker.workloads.keras.messages.training import Evaluate, Score, Scores


async def evaluated(group: WorkerGroup, request: Evaluate) -> Scores:
    """Returns scores from the workers' tallies alone, so a metric such as AUC may be approximate.

    A tally holds only a bounded number of a curve's points.
    """
    tallies = [each.tally for each in (await group.ask(request)).values()]
    return await group.ask_one(min(group.workers), Score(tallies))


async def evaluated_exactly(group: WorkerGroup) -> tuple[int, Scores]:
    """Returns the number of rows, and the exact scores over all of them.

    `worker/workloads/keras/metrics/exact_curves.py` explains the method.
    """
    await group.ask(KeepScores())
    passes = (await group.ask(Evaluate("evaluate"))).values()
    tallies, (first, *others) = [each.tally for each in passes], sorted(group.workers)
    scores = await group.ask_one(first, Score(tallies))
    metrics = dict(scores.metrics)
    for name, cuts in (await group.ask_one(first, PlanCurves(tallies))).cuts.items():
        for low, high in zip([*cuts, None], [None, *cuts]):
            points = _points(group, others, CutCurve(name, low, high))
            followed = await group.ask_one(first, FollowCurve(name, low, high), points)
            metrics.update(followed.metrics)
    return sum(each.rows for each in passes), Scores(scores.loss, metrics)


async def _points(
    group: WorkerGroup, workers: list[int], request: CutCurve
) -> AsyncIterator[bytes]:
    """Yields the workers' points of a curve. They cross the coordinator a piece at a time."""
    if workers:
        await group.ask(request, workers)
    for worker in workers:
        async for piece in group.fetch(State([worker])):
            yield piece
