"""Runs a compiled model over a chunk of rows, many steps to each call into the framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from madgpu.worker.data.shard import Rows


@dataclass
class Chunk:
    inputs: list[Rows]
    targets: list[Rows]
    weights: Rows | None = None


def _unwrap(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else list(tensors)


class KerasSteps:
    """Keras's own loops. The chunk is already shuffled."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def rehearse(self, empty: Chunk) -> None:
        """Does what it can of the first step's work before there are rows."""

    def train(self, chunk: Chunk, batch_size: int) -> None:
        self._model.fit(
            _unwrap(chunk.inputs),
            _unwrap(chunk.targets),
            sample_weight=chunk.weights,
            batch_size=batch_size,
            shuffle=False,
            verbose=0,
        )

    def test(self, chunk: Chunk, batch_size: int) -> None:
        inputs, targets = _unwrap(chunk.inputs), _unwrap(chunk.targets)
        self._model.evaluate(inputs, targets, batch_size=batch_size, verbose=0)

    def predict(self, inputs: list[Rows], batch_size: int) -> list[Rows]:
        outputs = self._model.predict(_unwrap(inputs), batch_size=batch_size, verbose=0)
        return [np.asarray(output, np.float32) for output in keras.tree.flatten(outputs)]


class TensorFlowSteps(KerasSteps):
    """Keras's own step, looped inside one graph over a chunk that is staged on the device.

    The batch size is an argument of the graph, so one trace serves every size and the last,
    shorter batch.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._graphs: dict[str, Callable[..., Any]] = {}

    def rehearse(self, empty: Chunk) -> None:
        self.train(empty, 1)

    def train(self, chunk: Chunk, batch_size: int) -> None:
        self._loop("train_step", chunk, batch_size)

    def test(self, chunk: Chunk, batch_size: int) -> None:
        self._loop("test_step", chunk, batch_size)

    def predict(self, inputs: list[Rows], batch_size: int) -> list[Rows]:
        def forward(*tensors: Any) -> Any:
            return keras.tree.flatten(self._model(_unwrap(tensors), training=False))

        batches = [
            self._run("predict", forward, [x[start : start + batch_size] for x in inputs])
            for start in range(0, len(inputs[0]), batch_size)
        ]
        return [np.concatenate(output, dtype=np.float32) for output in zip(*batches)]

    def _loop(self, step_name: str, chunk: Chunk, batch_size: int) -> None:
        import tensorflow as tf

        inputs, targets = len(chunk.inputs), len(chunk.targets)
        weighted = chunk.weights is not None

        def loop(size: Any, *tensors: Any) -> None:
            def step(start: Any) -> list[Any]:
                batch = [tensor[start : start + size] for tensor in tensors]
                x, y = _unwrap(batch[:inputs]), _unwrap(batch[inputs:][:targets])
                getattr(self._model, step_name)((x, y, batch[-1] if weighted else None))
                return [start + size]

            rows = tf.shape(tensors[0])[0]
            tf.while_loop(lambda start: start < rows, step, [0], parallel_iterations=1)

        arguments = [np.int32(batch_size), *chunk.inputs, *chunk.targets]
        self._run(f"{step_name} {weighted}", loop, arguments + [chunk.weights] * weighted)

    def _run(self, name: str, function: Callable[..., Any], arguments: list[Any]) -> Any:
        import tensorflow as tf

        if name not in self._graphs:
            signature = [
                tf.TensorSpec([None, *value.shape[1:]] if value.ndim else [], value.dtype)
                for value in arguments
            ]
            self._graphs[name] = tf.function(function, input_signature=signature, autograph=False)
        return self._graphs[name](*arguments)


def steps_for(model: Any) -> KerasSteps:
    tensorflow = keras.backend.backend() == "tensorflow"
    return TensorFlowSteps(model) if tensorflow else KerasSteps(model)
