"""TensorFlow: its device, and a loop inside one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from madgpu.protocol import Launch
from madgpu.worker.data.batches import Chunk
from madgpu.worker.data.shard import Rows
from madgpu.worker.keras.steps import KerasSteps, flatten, unwrap

STEPS_PER_EXECUTION = 1


def open_framework(launch: Launch, use_gpu: bool) -> bool:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(launch.threads)
    tf.config.threading.set_inter_op_parallelism_threads(min(2, launch.threads))
    gpus = tf.config.list_physical_devices("GPU") if use_gpu else []
    if len(gpus) != 1:
        tf.config.set_visible_devices([], "GPU")
        return False
    cap = tf.config.LogicalDeviceConfiguration(memory_limit=launch.memory_limit_mb)
    tf.config.set_logical_device_configuration(gpus[0], [cap])
    return "GPU" in (tf.ones(2) + 1).device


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
            return flatten(self._model(unwrap(tensors), training=False))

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
                x, y = unwrap(batch[:inputs]), unwrap(batch[inputs:][:targets])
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
    return TensorFlowSteps(model)
