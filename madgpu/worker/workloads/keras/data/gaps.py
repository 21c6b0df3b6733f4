"""Statistics of the columns that may have missing values. See `model/encoders/distribution.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.base import LARGEST, Encoder
from madgpu.model.encoders.distribution import PARTS
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.shard import Shard, values_of

# Quantiles and moments come from a sample. Counts and ranges come from all rows.
_SAMPLE_ROWS = 2**16
_CHUNK_ROWS, _CHUNK_VALUES = 2**14, 2**20


def _with_nans(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.abs(values) < LARGEST, values, np.nan)


class _Range:
    def __init__(self) -> None:
        self.low: Any = np.nan
        self.high: Any = np.nan

    def add(self, values: NDArray[Any]) -> None:
        self.low = np.fmin(self.low, np.fmin.reduce(values))
        self.high = np.fmax(self.high, np.fmax.reduce(values))


class _Numbers:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._filled: Any = 0
        self._values, self._indicators = _Range(), _Range()

    def _by_element(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(-1, 1) if self._encoder.is_pooled else values

    def add(self, values: NDArray[Any]) -> None:
        self._filled += (~np.isnan(self._by_element(values))).sum(axis=0)
        self._values.add(self._by_element(values))
        self._indicators.add(self._encoder.indicators(values))

    def result(self, sample: NDArray[Any]) -> Header:
        elements: list[Header] = []
        described = self._filled.tolist(), self._values.low, self._values.high
        for filled, low, high, own in zip(*described, self._by_element(sample).T):
            elements.append({"filled": filled})
            if filled:
                own = own[~np.isnan(own)].astype(np.float64)
                own = np.sort(own) if len(own) else np.array([low, high], np.float64)
                quantiles = own[np.rint(np.linspace(0, len(own) - 1, PARTS + 1)).astype(int)]
                quantiles[[0, -1]] = low, high
                mean, variance = own[0] + (own - own[0]).mean(), (own - own[0]).var()
                elements[-1].update(mean=mean, variance=variance, quantiles=quantiles.tolist())
        ranges = np.transpose([self._indicators.low, self._indicators.high])
        return {"elements": elements, "indicators": ranges.tolist() if self._filled.any() else []}


class _Counts:
    def __init__(self, encoder: Encoder) -> None:
        self._counts = np.zeros(encoder.vocabulary_size or 0, np.int64)
        self._are_marks = encoder.statistic == "marks"

    def add(self, values: NDArray[Any]) -> None:
        if self._are_marks:
            self._counts += (values[:, :-1] == 1).sum(axis=0)
        else:
            np.add.at(self._counts, values[values >= 0].astype(np.intp), 1)

    def result(self, sample: NDArray[Any]) -> Header:
        return {"counts": self._counts.tolist()}


def describe(shard: Shard, columns: Sequence[Encoder]) -> dict[str, Header]:
    """Returns each column's statistics.

    They have the number of `missing` rows, and either `counts`, or `elements` and `indicators`.
    """
    layout, rows = shard.layout, len(shard.positions)
    if not columns or not rows:
        return {}
    tallies = {c.name: _Numbers(c) if c.statistic == "quantiles" else _Counts(c) for c in columns}
    missing = dict.fromkeys(tallies, 0)
    for chunk in shard.chunks_in_any_order(max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // layout.width))):
        for name, tally in tallies.items():
            values = _with_nans(values_of(chunk, layout, name))
            missing[name] += int(np.isnan(values).any(axis=1).sum())
            tally.add(values)
    # Only quantiles need a sample, and often only a classifier's label is measured here.
    sample = shard.sample(_SAMPLE_ROWS if any(c.statistic == "quantiles" for c in columns) else 0)
    return {
        name: {
            "missing": missing[name],
            **tally.result(_with_nans(values_of(sample, layout, name))),
        }
        for name, tally in tallies.items()
    }
