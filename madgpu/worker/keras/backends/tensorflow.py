"""TensorFlow: its device, and a loop inside one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from madgpu.protocol import Launch
from madgpu.worker.data.batches import Chunk
from madgpu.worker.data.shard import Rows
from madgpu.worker.keras.steps import Objective, Outcome, Steps, flatten, unwrap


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


class TensorFlowSteps(Steps):
    """A loop inside one graph, over a chunk that is staged on the device.

    The batch size is an argument of the graph, so one trace serves every size and the last,
    shorter batch.
    """

    def __init__(self, model: Any, optimizer: Any, objective: Objective) -> None:
        super().__init__(model, optimizer, objective)
        self._graphs: dict[str, Callable[..., Any]] = {}

    def rehearse(self, empty: Chunk) -> None:
        self._pass(empty, 1, training=True)

    def _step(self, training: bool, x: Any, y: Any, row_weights: Any) -> tuple[Any, list[Any]]:
        import tensorflow as tf

        model = self._model
        with tf.GradientTape(watch_accessed_variables=training) as tape:
            outputs = flatten(model(unwrap(x), training=training))
            total, reported = self._objective(outputs, y, row_weights, model.losses)
        if training and (weights := model.trainable_weights):
            self._optimizer.apply(tape.gradient(total, weights), weights)
        return reported, outputs

    def _pass(self, chunk: Chunk, batch_size: int, training: bool) -> Outcome:
        import tensorflow as tf

        # The graph outlives this chunk, so it must not hold on to its rows.
        parts, shapes = chunk.without_rows().parts, self._objective.output_shapes

        def loop(size: Any, *tensors: Any) -> tuple[Any, list[Any]]:
            def step(number: Any, loss: Any, kept: list[Any]) -> list[Any]:
                batch = [tensor[number * size : (number + 1) * size] for tensor in tensors]
                reported, outputs = self._step(training, *parts(batch))
                loss += tf.cast(reported, "float64") * tf.cast(tf.shape(batch[0])[0], "float64")
                kept = [k.write(number, tf.cast(o, "float32")) for k, o in zip(kept, outputs)]
                return [number + 1, loss, kept]

            steps = (tf.shape(tensors[0])[0] + size - 1) // size
            empty = [
                tf.TensorArray("float32", steps, infer_shape=False, element_shape=[None, *shape])
                for shape in shapes
            ]
            start = [0, tf.zeros([], "float64"), empty]
            _, loss, kept = tf.while_loop(
                lambda n, *_: n < steps, step, start, parallel_iterations=1
            )
            return loss, [each.concat() for each in kept]

        name = f"training {training}, weighted {chunk.weights is not None}"
        loss, outputs = self._run(name, loop, [np.int32(batch_size), *chunk.arrays])
        return Outcome(float(loss), [output.numpy() for output in outputs])

    def _forward(self, inputs: list[Rows]) -> list[Any]:
        def forward(*tensors: Any) -> Any:
            return flatten(self._model(unwrap(tensors), training=False))

        return list(self._run("forward", forward, inputs))

    def _run(self, name: str, function: Callable[..., Any], arguments: list[Any]) -> Any:
        import tensorflow as tf

        if name not in self._graphs:
            signature = [
                tf.TensorSpec([None, *value.shape[1:]] if value.ndim else [], value.dtype)
                for value in arguments
            ]
            self._graphs[name] = tf.function(function, input_signature=signature, autograph=False)
        return self._graphs[name](*arguments)


def steps_for(model: Any, optimizer: Any, objective: Objective) -> Steps:
    return TensorFlowSteps(model, optimizer, objective)
