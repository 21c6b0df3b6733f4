"""Runs a compiled model over a chunk of rows, many steps to each call into the framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from madgpu.worker.data.batches import Chunk
from madgpu.worker.data.shard import Rows


def flatten(outputs: Any) -> list[Any]:
    # Not at the top: a backend's module imports this one before it has set its framework up.
    import keras

    return list(keras.tree.flatten(outputs))


def unwrap(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else list(tensors)


class KerasSteps:
    """Keras's own loops. The chunk is already shuffled."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def rehearse(self, empty: Chunk) -> None:
        """Does what it can of the first step's work before there are rows."""

    def train(self, chunk: Chunk, batch_size: int) -> None:
        self._model.fit(
            unwrap(chunk.inputs),
            unwrap(chunk.targets),
            sample_weight=chunk.weights,
            batch_size=batch_size,
            shuffle=False,
            verbose=0,
        )

    def test(self, chunk: Chunk, batch_size: int) -> None:
        inputs, targets = unwrap(chunk.inputs), unwrap(chunk.targets)
        self._model.evaluate(inputs, targets, batch_size=batch_size, verbose=0)

    def predict(self, inputs: list[Rows], batch_size: int) -> list[Rows]:
        outputs = self._model.predict(unwrap(inputs), batch_size=batch_size, verbose=0)
        return [np.asarray(output, np.float32) for output in flatten(outputs)]
