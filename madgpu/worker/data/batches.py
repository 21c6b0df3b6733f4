"""Turns a shard's rows into what the model takes: scaled, one-hot and reshaped chunks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from madgpu.model.compile.params import loss_family
from madgpu.model.defaults import check_output
from madgpu.model.encoders.encoding import Encoding, Feature, Label
from madgpu.protocol import Header
from madgpu.worker.data.shard import Rows

_CHUNK_BYTES = 16 * 2**20

Item = TypeVar("Item")


@dataclass
class Chunk:
    inputs: list[Rows]
    targets: list[Rows]
    weights: Rows | None = None


def prefetched(items: Iterable[Item]) -> Iterator[Item]:
    """Makes the next item in another thread while the caller uses this one."""
    remaining = ((item,) for item in items)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, remaining, None)
        while boxed := upcoming.result():
            upcoming = thread.submit(next, remaining, None)
            yield boxed[0]


def _one_hot(codes: Rows, count: int) -> Rows:
    """An unseen value gets all zeros."""
    return np.asarray(codes.reshape(-1, 1) == np.arange(count, dtype=np.float32), np.float32)


def scaling(features: Sequence[Feature]) -> tuple[Rows, Rows] | None:
    """The mean and the divisor of each of an input's values."""
    if all(feature.divisor is None for feature in features):
        return None
    means = [np.broadcast_to(f.mean or 0, f.encoded_size) for f in features]
    divisors = [np.broadcast_to(f.divisor or 1, f.encoded_size) for f in features]
    return np.concatenate(means, dtype=np.float32), np.concatenate(divisors, dtype=np.float32)


class Encoder:
    def __init__(
        self,
        encoding: Encoding,
        input_shapes: list[list[int]],
        output_shapes: list[list[int]],
        losses: list[Header],
    ) -> None:
        self._labels = encoding.labels
        self._groups = encoding.features_by_input(len(input_shapes))
        self._scalings = [scaling(group) for group in self._groups]
        self._input_shapes = input_shapes
        self._output_shapes = output_shapes
        self._families = [loss_family(loss) for loss in losses]
        self._slices = {labelled: encoding.row_slices(labelled) for labelled in (True, False)}
        self._row_values = encoding.input_size + sum(map(math.prod, output_shapes))
        for label, shape, family in zip(self._labels, output_shapes, self._families):
            check_output(label, shape, family)

    def chunk_rows(self, batch_size: int) -> int:
        """Whole batches, so that only a shard's very last batch is short."""
        return max(1, _CHUNK_BYTES // (4 * self._row_values * batch_size)) * batch_size

    def inputs(self, rows: Rows, labelled: bool) -> list[Rows]:
        inputs = []
        for group, scaled, shape in zip(self._groups, self._scalings, self._input_shapes):
            values = self._side_by_side(rows, group, self._slices[labelled])
            if scaled:
                values = values - scaled[0]
                values /= scaled[1]
            inputs.append(values.reshape(len(values), *shape))
        return inputs

    @staticmethod
    def _side_by_side(rows: Rows, features: list[Feature], slices: dict[str, slice]) -> Rows:
        if all(feature.values is None for feature in features):
            return rows[:, slices[features[0].name].start : slices[features[-1].name].stop]
        columns = [(rows[:, slices[feature.name]], feature.values) for feature in features]
        return np.hstack(
            [x if values is None else _one_hot(x, len(values)) for x, values in columns]
        )

    def chunk(self, rows: Rows, class_weights: Rows | None = None) -> Chunk:
        columns = [rows[:, self._slices[True][label.name]] for label in self._labels]
        targets = list(map(_target, columns, self._labels, self._output_shapes, self._families))
        weights = None if class_weights is None else class_weights[columns[0][:, 0].astype(int)]
        return Chunk(self.inputs(rows, labelled=True), targets, weights)


def _target(values: Rows, label: Label, shape: list[int], family: str) -> Rows:
    if family == "sparse":
        return values.reshape(len(values), *shape[:-1])
    if label.values is not None and math.prod(shape) > 1:
        values = _one_hot(values, len(label.values))
    return values.reshape(len(values), *shape)
