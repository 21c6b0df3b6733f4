"""The TensorFlow backend: opens the device, and runs many batches in a loop inside one graph."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Launch
from madgpu.worker.workloads.keras.data.batches import Examples
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.framework.steps import (
    Batches,
    Objective,
    Order,
    Steps,
    flatten,
    unwrap,
)


def open_framework(launch: Launch, use_gpu: bool, cache: str | None) -> bool:
    # TensorFlow reads both variables when the first device opens.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if cache:
        flag = f'--tf_xla_persistent_cache_directory="{cache}"'
        os.environ["TF_XLA_FLAGS"] = f"{flag} {os.environ.get('TF_XLA_FLAGS', '')}"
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
    """One trace serves any number and size of batches. XLA compiles it again for each new shape."""

    def __init__(self, model: Any, optimizer: Any, objective: Objective, on_gpu: bool) -> None:
        super().__init__(model, optimizer, objective, on_gpu)
        self._graphs: dict[object, Any] = {}

    def _compiles(self) -> bool:
        """Uses XLA when Keras itself would."""
        from madgpu.worker.workloads.keras.framework import private

        return self._on_gpu and private.supports_jit(self._model)

    @contextlib.contextmanager
    def _full_float32(self) -> Iterator[None]:
        import tensorflow as tf

        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def _all_finite(self, tensors: list[Any]) -> Any:
        import tensorflow as tf

        return tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in tensors])

    def stage(self, array: NDArray[Any]) -> Any:
        import tensorflow as tf

        # A plain constant would stay on the host. `tf.identity` copies it to the device.
        return tf.identity(array)

    def rehearse(self, empty: Examples) -> None:
        if self.compiled:
            self._loop_for(empty, True).get_concrete_function()
        else:
            self._run(empty, np.zeros((0, 1), np.int32), True)

    def _step(self, training: bool, batch: Examples) -> list[Any]:
        import tensorflow as tf

        model = self._model
        with tf.GradientTape(watch_accessed_variables=training) as tape:
            outputs = flatten(model(unwrap(batch.inputs), training=training))
            total, reported = self._objective(outputs, batch.targets, batch.weights, model.losses)
            total = self._optimizer.scale_loss(total)
        if training and (weights := model.trainable_weights):
            self._optimizer.apply(tape.gradient(total, weights), weights)
        return [reported, *self._answers(outputs)]

    def _loop(self, training: bool, layout: Examples, matrix: Any, *tensors: Any) -> list[Any]:
        import tensorflow as tf

        def step(number: Any, kept: list[Any]) -> list[Any]:
            rows = tf.gather(matrix, number)
            results = self._step(training, layout.like([tf.gather(t, rows) for t in tensors]))
            written = [k.write(number, tf.cast(r, "float32")) for k, r in zip(kept, results)]
            return [number + 1, written]

        steps = tf.shape(matrix)[0]
        shapes = [[], *([None, *shape] for shape in self._objective.output_shapes)]
        empty = [
            tf.TensorArray("float32", steps, infer_shape=False, element_shape=shape)
            for shape in shapes
        ]
        _, kept = tf.while_loop(lambda n, _: n < steps, step, [0, empty], parallel_iterations=1)
        # Unlike stack, concat works on an empty array whose elements' shape is not fully known.
        return [kept[0].stack(), *(k.stack() if self.compiled else k.concat() for k in kept[1:])]

    def _loop_for(self, staged: Examples, training: bool) -> Any:
        import tensorflow as tf

        key = training, staged.weights is not None, self.compiled
        if key not in self._graphs:
            specs = staged.map(_spec)
            self._graphs[key] = tf.function(
                functools.partial(self._loop, training, specs),
                input_signature=[tf.TensorSpec([None, None], "int32"), *specs.arrays],
                autograph=False,
                jit_compile=self.compiled,
            )
        return self._graphs[key]

    def _run(self, staged: Examples, matrix: Order, training: bool) -> Batches:
        import tensorflow as tf

        try:
            losses, *outputs = self._loop_for(staged, training)(matrix, *staged.arrays)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if not self.compiled:
                raise
            # XLA refuses a graph before it runs any of it.
            self.compiled = False
            return self._run(staged, matrix, training)
        shapes = ([*matrix.shape, *shape] for shape in self._objective.output_shapes)
        return Batches(losses, list(map(tf.reshape, outputs, shapes)))

    def _forward(self, inputs: list[Rows]) -> list[Any]:
        import tensorflow as tf

        def forward(*tensors: Any) -> Any:
            return flatten(self._model(unwrap(tensors), training=False))

        if "forward" not in self._graphs:
            signature = list(map(_spec, inputs))
            self._graphs["forward"] = tf.function(forward, signature, autograph=False)
        return list(self._graphs["forward"](*inputs))


def _spec(rows: Any) -> Any:
    import tensorflow as tf

    return tf.TensorSpec([None, *rows.shape[1:]], rows.dtype)


STEPS = TensorFlowSteps
