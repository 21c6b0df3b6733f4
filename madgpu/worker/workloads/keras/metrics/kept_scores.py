"""Keeps every score of one curve on one shard, in the job's cache."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from madgpu.worker.spill_file import Cache, SpillFile
from madgpu.worker.workloads.keras.metrics.base import Values


class _Run(NamedTuple):
    """The scores of one chunk's positives, or of its negatives, in rising order."""

    is_positive: bool
    dtype: np.dtype[Any]
    length: int
    offset: int


class KeptScores:
    def __init__(self, cache: Cache) -> None:
        self._file = SpillFile(cache)
        self._runs: list[_Run] = []

    def clear(self) -> None:
        self._runs = []

    def add(self, truths: NDArray[np.bool_], scores: NDArray[Any]) -> None:
        if np.array_equal(narrow := scores.astype(np.float32), scores):
            scores = narrow
        for is_positive in (True, False):
            if len(run := np.sort(scores[truths == is_positive])):
                self._runs.append(_Run(is_positive, run.dtype, len(run), self._file.size))
                self._file.append(run.tobytes())

    def between(self, low: float | None, high: float | None) -> Values:
        """Returns the scores from `low` up to, but not including, `high`.

        Each column has a score, and its counts of positives and negatives.
        """
        parts = [np.empty((3, 0))]
        data = self._file.map() if self._runs else b""
        for run in self._runs:
            scores = np.frombuffer(data, run.dtype, run.length, run.offset)
            # Bisecting with Python's floats compares exactly, and avoids converting the array.
            start = 0 if low is None else bisect.bisect_left(scores, low, key=float)
            stop = run.length if high is None else bisect.bisect_left(scores, high, key=float)
            distinct, counts = np.unique(scores[start:stop], return_counts=True)
            sides = (counts, 0 * counts) if run.is_positive else (0 * counts, counts)
            parts.append(np.array([distinct, *sides], np.float64))
        return np.hstack(parts)
