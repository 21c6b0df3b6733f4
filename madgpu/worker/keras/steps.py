"""Runs a model over a chunk of rows, many steps to each call into the framework."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from madgpu.worker.data.batches import Chunk
from madgpu.worker.data.shard import Rows


def flatten(outputs: Any) -> list[Any]:
    # Not at the top: a backend's module imports this one before it has set its framework up.
    import keras

    return list(keras.tree.flatten(outputs))


def unwrap(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else list(tensors)


class Objective(Protocol):
    output_shapes: list[list[int]]

    def __call__(
        self, outputs: list[Any], targets: list[Any], row_weights: Any, penalties: list[Any]
    ) -> tuple[Any, Any]:
        """For one batch: what is minimized, and the part of the loss that is reported from here."""


class Outcome(NamedTuple):
    # Summed over the rows.
    loss: float
    # In training, each row's as they were before its step.
    outputs: list[Rows]


class Steps(abc.ABC):
    """The chunk is already shuffled."""

    def __init__(self, model: Any, optimizer: Any, objective: Objective) -> None:
        self._model, self._optimizer, self._objective = model, optimizer, objective

    def rehearse(self, empty: Chunk) -> None:  # noqa: B027
        """Does what it can of the first step's work before there are rows."""

    def train(self, chunk: Chunk, batch_size: int) -> Outcome:
        return self._pass(chunk, batch_size, training=True)

    def test(self, chunk: Chunk, batch_size: int) -> Outcome:
        return self._pass(chunk, batch_size, training=False)

    def predict(self, inputs: list[Rows], batch_size: int) -> list[Rows]:
        batches = [
            self._forward([x[start : start + batch_size] for x in inputs])
            for start in range(0, len(inputs[0]), batch_size)
        ]
        return [
            np.concatenate([np.asarray(batch, np.float32) for batch in output])
            for output in zip(*batches)
        ]

    @abc.abstractmethod
    def _pass(self, chunk: Chunk, batch_size: int, training: bool) -> Outcome: ...

    @abc.abstractmethod
    def _forward(self, inputs: list[Rows]) -> list[Any]: ...
