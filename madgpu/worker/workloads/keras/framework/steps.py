"""Runs a model over rows on its device, with many steps in each call into the framework."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from madgpu.worker.workloads.keras.data.batches import Examples
from madgpu.worker.workloads.keras.data.shard import Rows

# Indexes of rows.
Order = NDArray[np.int32]


def flatten(outputs: Any) -> list[Any]:
    # Keras is imported late, because a backend's module imports this one before it has set its
    # framework up.
    import keras

    return list(keras.tree.flatten(outputs))


def unwrap(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else list(tensors)


class Objective(Protocol):
    output_shapes: list[list[int]]

    def __call__(
        self, outputs: list[Any], targets: list[Any], row_weights: Any, penalties: list[Any]
    ) -> tuple[Any, Any]:
        """Returns a batch's value to minimize, and the part of its loss that is computed here."""


class Batches(NamedTuple):
    """The results of several steps. The device may still be computing them."""

    # The shape is [steps].
    losses: Any
    # Each has the shape [steps, batch, ...]. In training, a row's outputs are from before its step
    # updated the weights.
    outputs: list[Any]


class Outcome(NamedTuple):
    # The loss, summed over the rows.
    loss: float
    outputs: list[Rows]


class Steps(abc.ABC):
    def __init__(self, model: Any, optimizer: Any, objective: Objective, on_gpu: bool) -> None:
        self._model, self._optimizer, self._objective = model, optimizer, objective
        self._on_gpu = on_gpu
        # Whether the steps run as one compiled program. It is turned off if compiling fails.
        self.compiled = self._compiles()

    def rehearse(self, empty: Examples) -> None:  # noqa: B027
        """Does what it can of the first step's work before there are rows."""

    def run(self, staged: Examples, order: Order, batch_size: int, training: bool) -> list[Batches]:
        """Shapes are static, so a last short batch is a call of its own."""
        whole = len(order) - len(order) % batch_size
        matrices = order[:whole].reshape(-1, batch_size), order[None, whole:]
        with self._precision(training):
            return [self._run(staged, matrix, training) for matrix in matrices if matrix.size]

    def _precision(self, training: bool) -> contextlib.AbstractContextManager[object]:
        """From the A100 on, GPUs multiply in TF32, which has ten bits of precision.

        Training keeps the framework's default, for its speed. Evaluation and prediction use full
        float32, because their results must agree with the CPU's.
        """
        return self._full_float32() if self._on_gpu and not training else contextlib.nullcontext()

    def read(self, results: list[Batches]) -> Outcome:
        """Waits for the device, and copies the results to the host. Any thread may call this."""
        loss, parts = 0.0, []
        for losses, outputs in results:
            arrays = list(map(self._to_numpy, outputs))
            loss += arrays[0].shape[1] * float(self._to_numpy(losses).sum(dtype=np.float64))
            parts.append([each.reshape(-1, *each.shape[2:]) for each in arrays])
        return Outcome(loss, [np.concatenate(each) for each in zip(*parts)])

    def predict(self, inputs: list[Rows], batch_size: int) -> list[Rows]:
        with self._precision(training=False):
            batches = [
                self._answers(self._forward([x[start : start + batch_size] for x in inputs]))
                for start in range(0, len(inputs[0]), batch_size)
            ]
        return [np.concatenate(list(map(self._to_numpy, output))) for output in zip(*batches)]

    def _answers(self, outputs: list[Any]) -> list[Any]:
        """Drops any extra outputs, such as an ensemble's members, which only the objective uses."""
        return outputs[: len(self._objective.output_shapes)]

    def weights_are_finite(self) -> bool:
        weights = [each.value for each in self._model.weights if "float" in each.dtype]
        return not weights or bool(self._all_finite(weights))

    def _to_numpy(self, tensor: Any) -> Rows:
        return np.asarray(tensor, np.float32)

    @abc.abstractmethod
    def _compiles(self) -> bool: ...

    @abc.abstractmethod
    def _full_float32(self) -> contextlib.AbstractContextManager[object]:
        """Turns TF32 off for what is compiled or run inside it."""

    @abc.abstractmethod
    def _all_finite(self, tensors: list[Any]) -> Any:
        """Checks on the device, since copying a large model to the host would outlast an epoch."""

    @abc.abstractmethod
    def stage(self, array: NDArray[Any]) -> Any:
        """Copies the array to the device. Any thread may call this."""

    @abc.abstractmethod
    def _run(self, staged: Examples, matrix: Order, training: bool) -> Batches:
        """Runs a step for each row of the matrix, which has the indexes of that step's batch."""

    @abc.abstractmethod
    def _forward(self, inputs: list[Rows]) -> list[Any]: ...
