"""Speeds up Adam, the default optimizer, with one TensorFlow kernel a variable, not a dozen."""

from __future__ import annotations

from typing import Any

import keras

from madgpu.worker.workloads.keras.framework import private


def fuse(adam: Any) -> None:
    """Makes the optimizer use the fused kernel where it can. The kernel has Keras's formula."""
    if keras.backend.backend() != "tensorflow" or adam.amsgrad:
        return
    import tensorflow as tf

    plain_apply, plain_step = adam.apply, adam.update_step
    powers: list[Any] = []

    def apply(*arguments: Any, **named: Any) -> Any:
        # These are worked out once a step, because for a small network each operation counts.
        step = tf.cast(adam.iterations + 1, "float32")
        powers[:] = float(adam.beta_1) ** step, float(adam.beta_2) ** step
        return plain_apply(*arguments, **named)

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices) or variable.dtype != "float32":
            plain_step(gradient, variable, learning_rate)
            return
        momentum, velocity = private.adam_moments(adam, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=tf.cast(learning_rate, "float32"),
            beta1=float(adam.beta_1),
            beta2=float(adam.beta_2),
            epsilon=float(adam.epsilon),
            grad=tf.cast(gradient, "float32"),
        )

    adam.apply, adam.update_step = apply, update_step
