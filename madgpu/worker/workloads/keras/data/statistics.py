"""Computes statistics of a shard's columns. The coordinator merges those of all shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.numbers import PERCENTILES
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data import gaps
from madgpu.worker.workloads.keras.data.shard import Shard, values_of

_SAMPLE_ROWS = 4096
_SAMPLE_VALUES = 2**20


class _Moments:
    """Accumulates the mean, variance and range of a run of adjacent columns."""

    def __init__(self, first_row: NDArray[Any]) -> None:
        # Sums are taken relative to the first row, so that a large mean does not make the variance
        # lose precision.
        self.origin = first_row.astype(np.float64)
        self.total, self.squares = np.zeros((2, len(first_row)))
        self.low, self.high = first_row.copy(), first_row.copy()

    def add(self, values: NDArray[Any]) -> None:
        centred = values - self.origin
        self.total += centred.sum(axis=0)
        self.squares += np.einsum("ij,ij->j", centred, centred)
        np.minimum(self.low, values.min(axis=0), out=self.low)
        np.maximum(self.high, values.max(axis=0), out=self.high)

    def of_column(self, where: slice, rows: int, pooled: bool, sample: NDArray[Any]) -> Header:
        shift = self.total[where] / rows
        mean = self.origin[where] + shift
        variance = np.maximum(self.squares[where] / rows - shift**2, 0)
        low, high = self.low[where], self.high[where]
        if pooled:
            variance = np.array([variance.mean() + (mean - mean[0]).var()])
            mean = np.array([mean[0] + (mean - mean[0]).mean()])
            low, high = low.min(keepdims=True), high.max(keepdims=True)
            sample = sample.reshape(-1, 1)
        percentiles = np.percentile(sample, PERCENTILES, axis=0, method="nearest").T
        found = {"mean": mean, "variance": variance, "low": low, "high": high}
        found["percentiles"] = percentiles
        return {"rows": rows, **{key: values.tolist() for key, values in found.items()}}


def describe(shard: Shard, columns: Sequence[Encoder]) -> dict[str, Header]:
    """Returns for each column the statistics that its encoder's `statistic` names."""
    complete = [each for each in columns if each.statistic == "moments"]
    others = [each for each in columns if each.statistic != "moments"]
    return {**_moments(shard, complete), **gaps.describe(shard, others)}


def _moments(shard: Shard, columns: Sequence[Encoder]) -> dict[str, Header]:
    """Returns for each column the fields that `Summary.of` in `model/encoders/numbers.py` reads."""
    layout, rows = shard.layout, len(shard.positions)
    if not columns or not rows:
        return {}
    runs: dict[str, list[str]] = {}
    for column in columns:
        runs.setdefault(layout.wires[column.name], []).append(column.name)
    sampled = max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // layout.width))
    sample = shard.take(shard.positions[:: -(-rows // sampled)])
    moments = {
        wire: _Moments(values_of(sample, layout, run[0], run[-1])[0]) for wire, run in runs.items()
    }
    for chunk in shard.chunks_in_any_order(max(1, 2**17 // layout.width)):
        # A run may span a column that is not measured here, and that has missing values.
        with np.errstate(all="ignore"):
            for wire, run in runs.items():
                moments[wire].add(values_of(chunk, layout, run[0], run[-1]))
    found: dict[str, Header] = {}
    for column in columns:
        wire, own = layout.wires[column.name], values_of(sample, layout, column.name)
        slots = layout.slices[column.name].start - layout.slices[runs[wire][0]].start
        start = 4 * slots // own.itemsize
        where = slice(start, start + column.size)
        found[column.name] = moments[wire].of_column(where, rows, column.is_pooled, own)
    return found
