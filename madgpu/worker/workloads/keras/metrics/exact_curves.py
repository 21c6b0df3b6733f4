"""Computes AUC and the other curve metrics exactly, over all shards' scores, for evaluate.

A curve's tally has a bounded size, so it merges neighbouring scores. The workers therefore keep all
their scores too, and one of them follows the whole curve from the highest score down, a stretch at
a time.
"""

from __future__ import annotations

import numpy as np

from madgpu.protocol import replies
from madgpu.worker.buffers import Buffers
from madgpu.worker.spill_file import Cache
from madgpu.worker.workloads.keras.messages.inference import (
    CutCurve,
    FollowCurve,
    KeepScores,
    PlanCurves,
    Stretches,
)
from madgpu.worker.workloads.keras.messages.training import Scores
from madgpu.worker.workloads.keras.metrics.base import Values
from madgpu.worker.workloads.keras.metrics.decisions import MOST_POINTS, Walk, exact_curve
from madgpu.worker.workloads.keras.metrics.evaluator import Evaluator, plain
from madgpu.worker.workloads.keras.metrics.kept_scores import KeptScores

_SCORES_IN_A_STRETCH = 2**20


def _cuts(tally: Values) -> list[float]:
    """Chooses cuts that give stretches of about equal size. Any cuts give the same result."""
    scores, positives, negatives = tally
    stretch = np.cumsum(positives + negatives) // _SCORES_IN_A_STRETCH
    return sorted(set(scores[1:][np.diff(stretch) > 0].tolist()), reverse=True)


class ExactCurves:
    def __init__(self, buffers: Buffers, cache: Cache, evaluator: Evaluator) -> None:
        self._buffers, self._evaluator = buffers, evaluator
        self._kept = {name: KeptScores(cache) for name in evaluator.curves}
        self._walks: dict[str, Walk] = {}

    def keep_scores(self, request: KeepScores) -> replies.Done:
        for name, curve in self._evaluator.curves.items():
            curve.kept = self._kept[name]
        return replies.Done()

    def plan(self, request: PlanCurves) -> Stretches:
        merged, cuts = self._evaluator.merge(request.tallies), {}
        for name in self._kept:
            tally = np.array(merged["of"][name])
            walk = Walk(tally[1].sum(), tally[2].sum())
            # An undefined metric has counts of NaN, so it fails this test and is left as it is.
            if walk.positives + walk.negatives > MOST_POINTS:
                self._walks[name], cuts[name] = walk, _cuts(tally)
        return Stretches(cuts)

    def cut(self, request: CutCurve) -> replies.Done:
        own = exact_curve([self._kept[request.metric].between(request.low, request.high)])
        # The array is written point by point, so that several workers' bytes can be concatenated.
        self._buffers.outgoing(own.T.tobytes())
        return replies.Done()

    @np.errstate(all="ignore")
    def follow(self, request: FollowCurve) -> Scores:
        name = request.metric
        others = np.frombuffer(self._buffers.incoming(request.payload)).reshape(-1, 3).T
        stretch = exact_curve([self._kept[name].between(request.low, request.high), others])
        walk = self._walks[name] = self._evaluator.curves[name].follow(self._walks[name], stretch)
        return Scores(None, {name: plain(walk.result)})
