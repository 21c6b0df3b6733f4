"""Turns a shard's rows into what the model takes: scaled, one-hot and reshaped chunks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from madgpu.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.raw import Raw
from madgpu.model.encoders.weights import WEIGHTS
from madgpu.protocol import Header
from madgpu.protocol.row_buffer import RowLayout
from madgpu.worker.answers import Answer
from madgpu.worker.data.shard import Rows, values_of

_CHUNK_BYTES = 16 * 2**20

Item = TypeVar("Item")


class Examples(NamedTuple):
    """What a training step takes: NumPy's arrays, or a framework's tensors."""

    inputs: list[Any]
    targets: list[Any]
    weights: Any = None

    @property
    def arrays(self) -> list[Any]:
        return [*self.inputs, *self.targets, *([] if self.weights is None else [self.weights])]

    def like(self, arrays: list[Any]) -> Examples:
        """The inverse of `arrays`."""
        inputs, end = len(self.inputs), len(self.inputs) + len(self.targets)
        return Examples(arrays[:inputs], arrays[inputs:end], *arrays[end:])

    def map(self, function: Callable[[Any], Any]) -> Examples:
        return self.like(list(map(function, self.arrays)))


class Truths(NamedTuple):
    # The labels as the table has them: numbers in float64, or the codes of classes.
    labels: list[NDArray[Any]]
    # The rows whose classes the model has.
    known: NDArray[np.bool_]
    # What each row counts for in the loss: 1, unless the table has weights.
    weights: NDArray[np.float64]

    def select(self, rows: NDArray[Any]) -> Truths:
        labels = [each.take(rows, axis=0) for each in self.labels]
        return Truths(labels, self.known[rows], self.weights[rows])


class Chunk(NamedTuple):
    examples: Examples
    truths: Truths


class Ids(NamedTuple):
    """The values of one flattened input that the network looks up, and what each may be."""

    positions: NDArray[np.intp]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


class BadIds(NamedTuple):
    column: str
    rows: NDArray[np.bool_]
    example: str


def prefetched(items: Iterable[Item]) -> Iterator[Item]:
    """Makes the next item in another thread while the caller uses this one."""
    remaining = ((item,) for item in items)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, remaining, None)
        while boxed := upcoming.result():
            upcoming = thread.submit(next, remaining, None)
            yield boxed[0]


class Batcher:
    def __init__(
        self, encoding: Encoding, architecture: Header, ids: list[Ids], answers: list[Answer]
    ) -> None:
        self.encoding, self.answers = encoding, answers
        self.groups = encoding.features_by_input(architecture)
        self._shapes = encoding.shapes_for(architecture)
        self._ids = ids
        self._runs: WeakKeyDictionary[RowLayout, list[list[list[Encoder]]]] = WeakKeyDictionary()
        # For each input: its values' means and divisors.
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
        if self.encoding.first_format > 1:
            mean[ids.positions], divisor[ids.positions] = 0, 1
        return (mean, divisor) if mean.any() or (divisor != 1).any() else None

    def chunk_rows(self, batch_size: int, row_bytes: int | None = None) -> int:
        """Whole batches, so that only a shard's very last batch is short."""
        return max(1, _CHUNK_BYTES // ((row_bytes or self.row_bytes) * batch_size)) * batch_size

    @functools.cached_property
    def identity(self) -> str:
        """Two batchers that agree in this make the same chunks."""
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
                    # A view is the shard's. What the encoder has made needs no second copy.
                    own = values if values.flags.owndata else None
                    # In the wire's own precision: a float64 is centred before it loses digits.
                    values = np.subtract(values, scaling[0][where].astype(values.dtype), out=own)
                    values /= scaling[1][where].astype(values.dtype)
                blocks.append(values.astype(np.float32, copy=False))
            joined = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
            inputs.append(joined.reshape(len(rows), *shape))
        return inputs

    def replace_bad_ids(self, inputs: list[Rows], among: NDArray[np.bool_]) -> Iterator[BadIds]:
        """Makes every id valid, in place, and says where those rows had one that was not."""
        for index, (group, ids) in enumerate(zip(self.groups, self._ids)):
            if not len(ids.positions):
                continue
            flat = inputs[index].reshape(len(among), -1)
            values = flat[:, ids.positions]
            bad = (values <= ids.low - 1) | (values > ids.high + 0.999)
            if self.encoding.first_format > 1:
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
            # A copy, which lets go of the rows.
            truth = values_of(rows, layout, answer.label.name).copy()
            truths.append(
                truth := answer.label.expand(truth) if isinstance(answer.label, Raw) else truth
            )
            if isinstance(answer.label, Categories):
                known &= truth[:, 0] >= 0
                truth = truth.clip(0)
            targets.append(answer.target(truth))
        weights = None if class_weights is None else class_weights[truths[0][:, 0].astype(int)]
        own = np.ones(len(rows))
        if WEIGHTS in layout.slices:
            own = values_of(rows, layout, WEIGHTS)[:, 0].copy()
            weights = (own if weights is None else own * weights).astype(np.float32)
        return Chunk(Examples(inputs, targets, weights), Truths(truths, known, own))

    def no_examples(self, weighted: bool) -> Examples:
        def empty(shape: list[int]) -> Rows:
            return np.empty([0, *shape], np.float32)

        inputs = [empty(shape) for shape in self._shapes]
        targets = [empty(answer.target_shape) for answer in self.answers]
        return Examples(inputs, targets, empty([]) if weighted else None)


def _runs(layout: RowLayout, features: list[Encoder]) -> list[list[Encoder]]:
    """Neighbours of one kind on one wire make one block, which spares a pass for each column."""

    def block_of(each: Encoder) -> object:
        wire = layout.wires[each.name]
        return each.name if wire == "codes" or each.learns else (wire, each.kind, each.rounded)

    return [list(run) for _, run in itertools.groupby(features, block_of)]
