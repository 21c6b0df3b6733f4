"""A shard's counts for the reports on a classifier, from the probabilities that predict stores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.worker.buffers import Buffers
from madgpu.worker.workloads.keras.data.shard import Rows, Shard
from madgpu.worker.workloads.keras.framework.learner import Learner
from madgpu.worker.workloads.keras.messages.inference import (
    Classify,
    Confusion,
    CountFlagged,
    Flagged,
    Rank,
    Wins,
)


class _Classified(NamedTuple):
    # Negative for a class that the model does not have.
    actual: NDArray[np.intp]
    predicted: NDArray[np.intp]
    probabilities: Rows


def _keys(classes: NDArray[np.intp], probabilities: Rows) -> NDArray[np.int64]:
    """Returns integers that sort by class and then by probability.

    This works because the bits of a positive float sort in the same order as its value.
    """
    return np.asarray(classes.astype(np.int64) << 32 | np.abs(probabilities).view(np.int32))


class Reports:
    def __init__(self, buffers: Buffers, shards: Mapping[str, Shard], learner: Learner) -> None:
        self._buffers, self._shards, self._learner = buffers, shards, learner

    def _chunks(self, output: int) -> Iterator[_Classified]:
        network, batcher, shard = (
            self._learner.network,
            self._learner.batcher,
            self._shards["evaluate"],
        )
        for rows in shard.chunks(batcher.chunk_rows(1)):
            examples, truths = batcher.chunk(rows, shard.layout)
            found = network.steps.predict(examples.inputs, network.inference_batch)[output]
            if not np.isfinite(found).all():
                raise MadgpuError(
                    "the model's output is not finite for some rows; look for features far outside "
                    "the training rows' range",
                    BAD_DATA,
                )
            probabilities, best = batcher.answers[output].classes(found)
            actual = truths.labels[output][:, 0].astype(np.intp)
            yield _Classified(actual, best, probabilities.astype(np.float32))

    def _classes(self, output: int) -> list[str | None]:
        return self._learner.batcher.encoding.labels[output].classes

    def classify(self, request: Classify) -> Confusion:
        cells: Counter[tuple[int, int]] = Counter()
        keys = [np.empty(0, np.int64)]
        for actual, predicted, probabilities in self._chunks(request.output):
            cells.update(zip(actual.tolist(), predicted.tolist()))
            known = np.flatnonzero(actual >= 0)
            keys.append(_keys(actual[known], probabilities[known, actual[known]]))
        self._buffers.outgoing(np.concatenate(keys).tobytes())
        names = [*self._classes(request.output), *reversed(self._shards["evaluate"].unseen), None]
        return Confusion([(names[a], p, rows) for (a, p), rows in cells.items()])

    def rank(self, request: Rank) -> Wins:
        positives = np.sort(np.frombuffer(self._buffers.incoming(request.payload), np.int64))
        classes = np.arange(len(self._classes(request.output)))
        ends = positives.searchsorted((classes + 1) << 32)
        doubled = np.zeros(len(classes), object)
        for actual, _, probabilities in self._chunks(request.output):
            keys = _keys(classes, probabilities)
            wins = 2 * ends - positives.searchsorted(keys) - positives.searchsorted(keys, "right")
            doubled += (wins * (actual[:, None] != classes)).sum(axis=0).astype(object)
        return Wins(doubled.tolist())

    def count_flagged(self, request: CountFlagged) -> Flagged:
        thresholds = np.array(request.thresholds)
        counts = np.zeros((2, len(thresholds) + 1), np.int64)
        for actual, _, probabilities in self._chunks(request.output):
            passed = thresholds.searchsorted(probabilities[:, request.positive], "right")
            np.add.at(counts, ((actual != request.positive).astype(np.intp), passed), 1)
        return Flagged(*counts[:, ::-1].cumsum(axis=1)[:, ::-1].tolist())
