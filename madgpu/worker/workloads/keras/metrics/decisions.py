"""Metrics that count right and wrong decisions for a class, or follow them over all thresholds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from madgpu.model.compile.metric_rules import F_SCORES, described_class
from madgpu.model.encoders.categories import as_classes
from madgpu.worker.workloads.keras.metrics.base import Metric, Scored, Values
from madgpu.worker.workloads.keras.metrics.kept_scores import KeptScores

_COUNTS = ("TruePositives", "FalsePositives", "FalseNegatives", "TrueNegatives")
COUNTED = (*_COUNTS, *F_SCORES, "Precision", "Recall")
# A tally is exact up to this many distinct scores. Beyond it, neighbouring scores count as equal.
MOST_POINTS = 2**14


class _Decisions(Metric):
    def _described(self) -> int | None:
        label = as_classes(self.answer.label)
        if not label:
            return self.config.get("class_id")
        spec = {"class_name": self.class_name, "config": self.config}
        return described_class(spec, label, one_unit=math.prod(self.answer.shape) == 1)

    def _columns(self, values: NDArray[Any]) -> NDArray[Any]:
        described = self._described()
        return values if described is None else values[:, described : described + 1]

    @staticmethod
    def _truths_and_scores(scored: Scored) -> tuple[NDArray[np.bool_], NDArray[Any]]:
        if scored.has_classes:
            return scored.one_hot, scored.probabilities
        return scored.expected > 0.5, scored.found

    @staticmethod
    def _is_defined(scored: Scored) -> bool:
        """These metrics are defined for a regression only if all its labels are 0 or 1."""
        return scored.answer.family != "regression" or bool(np.isin(scored.expected, (0, 1)).all())


class Counted(_Decisions):
    """Its tally has a column for each class, with the four counts in the order of `_COUNTS`."""

    def _called(self, scored: Scored, scores: NDArray[Any]) -> NDArray[np.bool_]:
        config = self.config
        threshold = config.get("thresholds", config.get("threshold"))
        if "top_k" in config:
            rank = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
            return np.asarray((rank < config["top_k"]) & (scores > (threshold or -np.inf)))
        # For a class that the user chose, and for F scores, count the class that predict returns.
        chosen = self._described() is not None and (
            "class_id" not in config or scores.shape[1] == 2
        )
        if threshold is None and scored.is_exclusive and (chosen or self.class_name in F_SCORES):
            return np.asarray(scored.predicted[:, None] == np.arange(scores.shape[1]))
        if scored.has_classes and math.prod(self.answer.shape) == 1 and "average" in config:
            second = scores[:, 1:] > threshold
            return np.hstack([~second, second])
        return np.asarray(scores > (0.5 if threshold is None else threshold))

    def tally(self, scored: Scored) -> Values:
        truths, scores = self._truths_and_scores(scored)
        truths, called = self._columns(truths), self._columns(self._called(scored, scores))
        cells = [truths & called, ~truths & called, truths & ~called, ~truths & ~called]
        counts = np.array([cell.sum(axis=0) for cell in cells], np.float64)
        # Rows of classes that the model does not have count as false negatives of an extra class.
        unseen = (~scored.known).sum() if self._described() is None else 0
        counts = np.hstack([counts, [[0], [0], [unseen], [0]]])
        return counts if self._is_defined(scored) else counts * np.nan

    def result(self, tally: Values) -> float:
        name, average = self.class_name, self.config.get("average", "macro")
        if name not in F_SCORES or average == "micro":
            tally = tally.sum(axis=1, keepdims=True)
        if name in _COUNTS:
            return float(tally[_COUNTS.index(name), 0])
        hits, false_alarms, misses, _ = tally
        if name in ("Precision", "Recall"):
            return float((hits / (hits + (false_alarms if name == "Precision" else misses)))[0])
        weight = self.config.get("beta", 1.0) ** 2
        scores = (1 + weight) * hits / ((1 + weight) * hits + weight * misses + false_alarms)
        # A class that is neither present nor predicted has no score to average.
        shares = hits + misses if average == "weighted" else hits + misses + false_alarms > 0
        return float((np.nan_to_num(scores) * shares).sum() / shares.sum())


class Walk(NamedTuple):
    """How far a curve has been followed, from its highest score down."""

    # The totals of the whole curve.
    positives: float
    negatives: float
    # The true and false positives among the scores that have been passed.
    hits: float = 0
    false_alarms: float = 0
    # The area so far, or the best point.
    result: float = 0


def exact_curve(parts: Sequence[Values]) -> Values:
    """Merges tallies into one curve, with a column for each distinct score, highest first.

    Each column of a part has a score, its positives and its negatives. Parts need not be sorted.
    """
    scores, positives, negatives = np.hstack(parts)
    lowered, point = np.unique(-scores, return_inverse=True)
    return np.array([-lowered, np.bincount(point, positives), np.bincount(point, negatives)])


class Curve(_Decisions):
    """A metric over all thresholds, such as AUC.

    Its tally has a column for each distinct score, highest first, with the score and its counts of
    positives and negatives.
    """

    # This is set for evaluate, which needs every score. See `exact_curves.py`.
    kept: KeptScores | None = None

    def tally(self, scored: Scored) -> Values:
        truths, scores = (self._columns(each).ravel() for each in self._truths_and_scores(scored))
        if self.kept:
            self.kept.add(truths, scores)
        positives = truths * (1.0 if self._is_defined(scored) else np.nan)
        return self.merge([np.array([scores, positives, 1 - positives], np.float64)])

    def merge(self, tallies: Sequence[Values]) -> Values:
        curve = exact_curve(tallies)
        return curve if curve.shape[1] <= MOST_POINTS else _thinned(curve)

    def result(self, tally: Values) -> float:
        return self.follow(Walk(tally[1].sum(), tally[2].sum()), tally).result

    def follow(self, walk: Walk, stretch: Values) -> Walk:
        """Advances the walk over `stretch`, which is the next part of the curve."""
        hits = np.cumsum(np.append(walk.hits, stretch[1]))
        false_alarms = np.cumsum(np.append(walk.false_alarms, stretch[2]))
        recall, specificity = hits / walk.positives, 1 - false_alarms / walk.negatives
        precision = hits / np.maximum(hits + false_alarms, 1)
        if self.class_name != "AUC":
            result = np.maximum(walk.result, self._best(precision, recall, specificity))
        elif self.config.get("curve") == "PR":
            result = walk.result + (np.diff(recall) * precision[1:]).sum()
        else:
            result = walk.result - (np.diff(specificity) * (recall[1:] + recall[:-1]) / 2).sum()
        return walk._replace(hits=hits[-1], false_alarms=false_alarms[-1], result=float(result))

    def _best(self, precision: Values, recall: Values, specificity: Values) -> float:
        best, bounded, bound = {
            "PrecisionAtRecall": (precision, recall, "recall"),
            "RecallAtPrecision": (recall, precision, "precision"),
            "SensitivityAtSpecificity": (recall, specificity, "specificity"),
            "SpecificityAtSensitivity": (specificity, recall, "sensitivity"),
        }[self.class_name]
        if np.isnan(best + bounded).any():
            return math.nan
        return float(best[bounded >= self.config[bound] - 1e-12].max(initial=0))


def _thinned(curve: Values) -> Values:
    """Merges neighbouring scores, so that the curve has at most `MOST_POINTS` points.

    It keeps most detail where either class is dense, and at the highest scores, on which precision
    depends.
    """
    scores, positives, negatives = curve
    rows = np.nan_to_num(positives + negatives, nan=1)
    parts = [np.cumsum(np.nan_to_num(each)) for each in (positives, negatives)]
    parts.append(np.log1p(np.cumsum(rows)))
    progress = np.mean([each / max(each[-1], 1) for each in parts], axis=0)
    _, point = np.unique((progress * (MOST_POINTS - 1)).astype(int), return_inverse=True)
    mean = np.bincount(point, scores * rows) / np.bincount(point, rows)
    return np.array([mean, np.bincount(point, positives), np.bincount(point, negatives)])
