"""Turns a shard's rows into what the model takes: scaled, one-hot and reshaped chunks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.row_weights import WEIGHTS
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import RowLayout
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.data.folds import HELD_OUT_BY
from madgpu.worker.workloads.keras.data.shard import Rows, values_of

_CHUNK_BYTES = 16 * 2**20


class Examples(NamedTuple):
    """What a training step takes. The values are NumPy arrays or a framework's tensors."""

    inputs: list[Any]
    targets: list[Any]
    weights: Any = None

    @property
    def arrays(self) -> list[Any]:
        return [*self.inputs, *self.targets, *([] if self.weights is None else [self.weights])]

    def like(self, arrays: list[Any]) -> Examples:
        """Groups a flat list in the same way as these examples. It is the inverse of `arrays`."""
        inputs, end = len(self.inputs), len(self.inputs) + len(self.targets)
        return Examples(arrays[:inputs], arrays[inputs:end], *arrays[end:])

    def map(self, function: Callable[[Any], Any]) -> Examples:
        return self.like(list(map(function, self.arrays)))


class Truths(NamedTuple):
    # The labels as the table has them: numbers in float64, or the codes of classes.
    labels: list[NDArray[Any]]
    # A mask of the rows whose classes the model has.
    known: NDArray[np.bool_]
    # Each row's weight in the loss. It is 1 unless the table has weights.
    weights: NDArray[np.float64]

    def select(self, rows: NDArray[Any]) -> Truths:
        labels = [each.take(rows, axis=0) for each in self.labels]
        return Truths(labels, self.known[rows], self.weights[rows])


class Chunk(NamedTuple):
    examples: Examples
    truths: Truths


class Ids(NamedTuple):
    """The positions in one flattened input that the network takes as ids, with their ranges."""

    positions: NDArray[np.intp]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


class BadIds(NamedTuple):
    column: str
    rows: NDArray[np.bool_]
    example: str


class Batcher:
    def __init__(
        self, encoding: Encoding, architecture: Header, ids: list[Ids], answers: list[Answer]
    ) -> None:
        self.encoding, self.answers = encoding, answers
        self.groups = encoding.features_by_input(architecture)
        self._shapes = encoding.shapes_for(architecture)
        self._ids = ids
        self._runs: WeakKeyDictionary[RowLayout, list[list[list[Encoder]]]] = WeakKeyDictionary()
        # For each input, the means and divisors of its values, or None if it is not scaled.
        self.scalings = list(map(self._scaling, self.groups, ids))
        self.output_bytes = 4 * sum(math.prod(each.shape) for each in answers)
        self.row_bytes = 4 * encoding.input_size + self.output_bytes

    def _scaling(
        self, features: list[Encoder], ids: Ids
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        if not any(feature.scaling for feature in features):
            return None
        scalings = [(each.scaling or ([0.0], [1.0]), each.encoded_size) for each in features]
        mean, divisor = (
            np.concatenate([np.broadcast_to(s[i], size) for s, size in scalings], dtype=np.float64)
            for i in (0, 1)
        )
        divisor[divisor == 0] = np.inf
        if not self.encoding.conventions.scales_ids:
            mean[ids.positions], divisor[ids.positions] = 0, 1
        return (mean, divisor) if mean.any() or (divisor != 1).any() else None

    def chunk_rows(
        self, batch_size: int, row_bytes: int | None = None, most_bytes: int = _CHUNK_BYTES
    ) -> int:
        """A chunk holds whole batches, so that only a shard's very last batch is short."""
        batch_bytes = (row_bytes or self.row_bytes) * batch_size
        return max(1, min(most_bytes, _CHUNK_BYTES) // batch_bytes) * batch_size

    @functools.cached_property
    def identity(self) -> str:
        """A key that is equal for two batchers only if they make the same chunks."""
        ids = [[each.tolist() for each in own] for own in self._ids]
        groups = [[each.name for each in group] for group in self.groups]
        targets = [(each.family, each.shape) for each in self.answers]
        return repr([self.encoding.to_json(), self._shapes, groups, ids, targets])

    def inputs(self, rows: Rows, layout: RowLayout) -> list[Rows]:
        if layout not in self._runs:
            self._runs[layout] = [_runs(layout, group) for group in self.groups]
        inputs = []
        for runs, scaling, shape in zip(self._runs[layout], self.scalings, self._shapes):
            blocks, start = [], 0
            for run in runs:
                values = run[0].encode(values_of(rows, layout, run[0].name, run[-1].name))
                where, start = slice(start, start + values.shape[1]), start + values.shape[1]
                if scaling:
                    # A view of the shard's rows must not be changed, but an array that the encoder
                    # has made can be scaled in place.
                    own = values if values.flags.owndata else None
                    # Scale in the values' own precision, so a float64 is centred before rounding.
                    values = np.subtract(values, scaling[0][where].astype(values.dtype), out=own)
                    values /= scaling[1][where].astype(values.dtype)
                blocks.append(values.astype(np.float32, copy=False))
            joined = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
            inputs.append(joined.reshape(len(rows), *shape))
        return inputs

    def replace_bad_ids(self, inputs: list[Rows], among: NDArray[np.bool_]) -> Iterator[BadIds]:
        """Replaces invalid ids in place, and yields those that were in the rows of `among`."""
        for index, (group, ids) in enumerate(zip(self.groups, self._ids)):
            if not len(ids.positions):
                continue
            flat = inputs[index].reshape(len(among), -1)
            values = flat[:, ids.positions]
            bad = (values <= ids.low - 1) | (values > ids.high + 0.999)
            if self.encoding.conventions.requires_whole_ids:
                bad |= (values != np.trunc(values)) & np.isfinite(ids.high)
            if not bad.any():
                continue
            flat[:, ids.positions] = np.where(
                bad, np.where(np.isfinite(ids.low), ids.low, 0), values
            )
            inputs[index] = flat.reshape(inputs[index].shape)
            bad &= among[:, None]
            owners = np.cumsum([each.encoded_size for each in group]).searchsorted(
                ids.positions, "right"
            )
            for owner in np.unique(owners[bad.any(axis=0)]):
                own = bad & (owners == owner)
                row, at = np.argwhere(own)[0]
                example = (
                    f"the id {values[row, at]:.10g}, where the model takes whole numbers from "
                    f"{ids.low[at]:.0f} to {ids.high[at]:.0f}"
                )
                yield BadIds(group[owner].name, own.any(axis=1), example)

    def chunk(self, rows: Rows, layout: RowLayout, class_weights: Rows | None = None) -> Chunk:
        inputs, known = self.inputs(rows, layout), np.ones(len(rows), bool)
        for fault in self.replace_bad_ids(inputs, known):
            raise MadgpuError(
                f'column "{fault.column}" has {fault.example}; filter such rows, or give the '
                "Embedding a larger input_dim",
                BAD_DATA,
            )
        truths, targets = [], []
        for answer in self.answers:
            # The values are copied, so that the chunk does not keep all of `rows` in memory.
            truth = values_of(rows, layout, answer.label.name).copy()
            truths.append(truth := answer.label.true_values(truth))
            if answer.label.has_classes:
                known &= truth[:, 0] >= 0
                truth = truth.clip(0)
            targets.append(answer.target(truth))
        weights = None if class_weights is None else class_weights[truths[0][:, 0].astype(int)]
        own = np.ones(len(rows))
        if WEIGHTS in layout.slices:
            own = values_of(rows, layout, WEIGHTS)[:, 0].copy()
            weights = (own if weights is None else own * weights).astype(np.float32)
        if HELD_OUT_BY in layout.slices:
            inputs.append(values_of(rows, layout, HELD_OUT_BY).copy())
        return Chunk(Examples(inputs, targets, weights), Truths(truths, known, own))

    def no_examples(self, weighted: bool) -> Examples:
        def empty(shape: list[int]) -> Rows:
            return np.empty([0, *shape], np.float32)

        inputs = [empty(shape) for shape in self._shapes]
        targets = [empty(answer.target_shape) for answer in self.answers]
        return Examples(inputs, targets, empty([]) if weighted else None)


def _runs(layout: RowLayout, features: list[Encoder]) -> list[list[Encoder]]:
    """Groups adjacent features of the same kind and wire, so that they are encoded in one pass."""

    def block_of(each: Encoder) -> object:
        if each.learns or not each.is_elementwise:
            return each.name
        return layout.wires[each.name], each.kind, each.rounded

    return [list(run) for _, run in itertools.groupby(features, block_of)]
