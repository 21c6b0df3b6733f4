"""Metrics that are a mean over the rows, and R squared."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from madgpu.protocol import Header
from madgpu.worker.workloads.keras.metrics.base import Metric, Scored, Values

# Keras's guard against the logarithm of 0.
_EPSILON = 1e-7

# A formula takes labels, predictions and the metric's arguments. It returns values to average.
Formula = Callable[[Values, Values, Header], Values]


def _log(probabilities: Values) -> Values:
    return np.asarray(np.log(probabilities.clip(_EPSILON, 1 - _EPSILON)))


def _log_cosh(y: Values, p: Values, config: Header) -> Values:
    size = np.abs(p - y)
    # cosh(x) - 1 is written so that a tiny error does not round to 0, nor a large one overflow.
    small = np.log1p(2 * np.sinh(np.minimum(size, 20) / 2) ** 2)
    return np.asarray(np.where(size < 20, small, size - np.log(2)))


def _huber(y: Values, p: Values, config: Header) -> Values:
    size = np.abs(p - y)
    inner = np.minimum(size, config.get("delta", 1.0))
    return np.asarray(inner * (size - inner / 2))


def _cosine(y: Values, p: Values, config: Header) -> Values:
    lengths = np.linalg.norm(y, axis=1) * np.linalg.norm(p, axis=1)
    return np.asarray((y * p).sum(axis=1) / np.where(lengths > 0, lengths, 1))


def _smoothed(y: Values, config: Header, classes: int) -> Values:
    smoothing: float = config.get("label_smoothing", 0)
    return y * (1 - smoothing) + smoothing / classes


def _binary_crossentropy(y: Values, p: Values, config: Header) -> Values:
    y = _smoothed(y, config, 2)
    return -y * _log(p) - (1 - y) * _log(1 - p)


def _crossentropy(y: Values, p: Values, config: Header) -> Values:
    terms = _smoothed(y, config, y.shape[1]) * _log(p / p.sum(axis=1, keepdims=True))
    return np.asarray(-terms.sum(axis=1))


def _divergence(y: Values, p: Values, config: Header) -> Values:
    y = y.clip(_EPSILON, 1)
    return np.asarray((y * np.log(y / p.clip(_EPSILON, 1))).sum(axis=1))


def _hinge(y: Values, score: Values, config: Header) -> Values:
    return np.asarray(np.maximum(1 - np.where(y == 0, -1, y) * score, 0))


def _categorical_hinge(y: Values, score: Values, config: Header) -> Values:
    return np.asarray(np.maximum(((1 - y) * score).max(axis=1) - (y * score).sum(axis=1) + 1, 0))


ERRORS: dict[str, Formula] = {
    "MeanSquaredError": lambda y, p, _: (p - y) ** 2,
    "RootMeanSquaredError": lambda y, p, _: (p - y) ** 2,
    "MeanAbsoluteError": lambda y, p, _: np.abs(p - y),
    "MeanAbsolutePercentageError": lambda y, p, _: 100 * np.abs((p - y) / y),
    "MeanSquaredLogarithmicError": lambda y, p, _: (
        np.log1p((p.clip(0) - y.clip(0)) / (1 + y.clip(0))) ** 2
    ),
    "LogCosh": _log_cosh,
    "LogCoshError": _log_cosh,
    "Huber": _huber,
    "Poisson": lambda y, p, _: p - y * np.log(p + _EPSILON),
    "CosineSimilarity": _cosine,
    "BinaryCrossentropy": _binary_crossentropy,
}
_OF_ALL_CLASSES: dict[str, Formula] = {
    "CategoricalCrossentropy": _crossentropy,
    "SparseCategoricalCrossentropy": _crossentropy,
    "KLDivergence": _divergence,
}
_OF_SCORES: dict[str, Formula] = {
    "Hinge": _hinge,
    "SquaredHinge": lambda y, score, config: _hinge(y, score, config) ** 2,
    "CategoricalHinge": _categorical_hinge,
}
_ACCURACIES = ("accuracy", "BinaryAccuracy", "CategoricalAccuracy", "SparseCategoricalAccuracy")
_TOP_K = ("TopKCategoricalAccuracy", "SparseTopKCategoricalAccuracy")
NAMES = (*ERRORS, *_OF_ALL_CLASSES, *_OF_SCORES, *_ACCURACIES, *_TOP_K)


class Mean(Metric):
    def tally(self, scored: Scored) -> Values:
        values = self._values(scored)
        return np.array([[values.sum(dtype=np.float64), values.size]], np.float64)

    def _values(self, scored: Scored) -> Values:
        name, config = self.class_name, self.config
        if name in _ACCURACIES:
            return self._right(scored)
        if name in _TOP_K:
            found = scored.probabilities if scored.has_classes else scored.found
            own = np.take_along_axis(found, scored.actual[:, None], axis=1)
            return np.asarray(((found > own).sum(axis=1) < config.get("k", 5)) & scored.known)
        y, p = scored.expected, scored.raw if name in _OF_SCORES else scored.found
        if name in _OF_ALL_CLASSES and scored.has_classes:
            y, p = scored.one_hot.astype(np.float64), scored.probabilities.astype(np.float64)
        return {**ERRORS, **_OF_ALL_CLASSES, **_OF_SCORES}[name](y, p, config)[scored.known]

    def _right(self, scored: Scored) -> Values:
        name, threshold = self.class_name, self.config.get("threshold")
        if scored.has_classes:
            two = scored.probabilities.shape[1] == 2
            by_class = name != "BinaryAccuracy" or (two and threshold is None)
        else:
            wide = "Categorical" in name and scored.expected.shape[1] > 1
            by_class = wide or (name == "accuracy" and scored.is_exclusive)
        if by_class:
            return np.asarray(scored.predicted == scored.actual)
        # A threshold that cannot be a probability applies to the raw scores.
        threshold = 0.5 if threshold is None else threshold
        called = (scored.found if 0 < threshold < 1 else scored.raw) > threshold
        return np.asarray((called == (scored.expected > 0.5)) & scored.known[:, None])

    def result(self, tally: Values) -> float:
        mean = float(tally[0, 0] / tally[0, 1])
        return mean**0.5 if self.class_name == "RootMeanSquaredError" else mean


class RSquared(Metric):
    """Its tally has five numbers for each column of the label.

    They are the number of rows, an origin, the labels' mean relative to that origin, their sum of
    squared deviations, and the sum of squared errors.
    """

    def tally(self, scored: Scored) -> Values:
        y = scored.expected
        centred = y - y[0]
        mean = centred.mean(axis=0)
        spread, errors = ((centred - mean) ** 2).sum(axis=0), ((scored.found - y) ** 2).sum(axis=0)
        return np.array([np.full(len(mean), len(y)), y[0], mean, spread, errors])

    def merge(self, tallies: Sequence[Values]) -> Values:
        rows, origins, means, spreads, errors = np.stack(tallies, axis=1)
        means = means + (origins - origins[0])
        mean = (rows * means).sum(axis=0) / rows.sum(axis=0)
        spread = (spreads + rows * (means - mean) ** 2).sum(axis=0)
        return np.array([rows.sum(axis=0), origins[0], mean, spread, errors.sum(axis=0)])

    def result(self, tally: Values) -> float:
        rows, _, _, spread, errors = tally
        if self.config.get("class_aggregation") == "variance_weighted_average":
            spread, errors = spread.sum(), errors.sum()
        unexplained = float(np.mean(errors / spread))
        if regressors := self.config.get("num_regressors"):
            unexplained *= (rows[0] - 1) / max(rows[0] - regressors - 1, 0)
        return 1 - unexplained
