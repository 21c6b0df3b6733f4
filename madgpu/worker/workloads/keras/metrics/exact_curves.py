"""AUC and the trade-offs over every score of all shards, for evaluate.

A curve's tally has a bounded size, so it merges neighbouring scores. The workers therefore keep all
their scores too, and one of them follows the whole curve from the top, a stretch at a time.
"""

from __future__ import annotations

import numpy as np

from madgpu.protocol import replies, requests
from madgpu.worker.buffers import Buffers
from madgpu.worker.data.spill_file import Cache
from madgpu.worker.metrics.base import Values
from madgpu.worker.metrics.decisions import MOST_POINTS, Walk, exact_curve
from madgpu.worker.metrics.kept_scores import KeptScores
from madgpu.worker.metrics.scorer import Scorer, plain

_SCORES_IN_A_STRETCH = 2**20


def _cuts(tally: Values) -> list[float]:
    """Any cuts give the same result. These give stretches of about one size."""
    scores, positives, negatives = tally
    stretch = np.cumsum(positives + negatives) // _SCORES_IN_A_STRETCH
    return sorted(set(scores[1:][np.diff(stretch) > 0].tolist()), reverse=True)


class ExactCurves:
    def __init__(self, buffers: Buffers, cache: Cache, scorer: Scorer) -> None:
        self._buffers, self._scorer = buffers, scorer
        self._kept = {name: KeptScores(cache) for name in scorer.curves}
        self._walks: dict[str, Walk] = {}

    def keep_scores(self, request: requests.KeepScores) -> replies.Done:
        for name, curve in self._scorer.curves.items():
            curve.kept = self._kept[name]
        return replies.Done()

    def plan(self, request: requests.PlanCurves) -> replies.Stretches:
        merged, cuts = self._scorer.merge(request.tallies), {}
        for name in self._kept:
            tally = np.array(merged["of"][name])
            walk = Walk(tally[1].sum(), tally[2].sum())
            # An undefined metric has counts of NaN, and stays as it is.
            if walk.positives + walk.negatives > MOST_POINTS:
                self._walks[name], cuts[name] = walk, _cuts(tally)
        return replies.Stretches(cuts)

    def cut(self, request: requests.CutCurve) -> replies.Done:
        own = exact_curve([self._kept[request.metric].between(request.low, request.high)])
        # Point by point, so that the bytes of several workers can be joined.
        self._buffers.outgoing(own.T.tobytes())
        return replies.Done()

    @np.errstate(all="ignore")
    def follow(self, request: requests.FollowCurve) -> replies.Scores:
        name = request.metric
        others = np.frombuffer(self._buffers.incoming(request.payload)).reshape(-1, 3).T
        stretch = exact_curve([self._kept[name].between(request.low, request.high), others])
        walk = self._walks[name] = self._scorer.curves[name].follow(self._walks[name], stretch)
        return replies.Scores(None, {name: plain(walk.result)})
