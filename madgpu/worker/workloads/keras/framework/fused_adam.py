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

    plain_step = adam.update_step

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices) or variable.dtype != "float32":
            plain_step(gradient, variable, learning_rate)
            return
        momentum, velocity = private.adam_moments(adam, variable)
        step = tf.cast(adam.iterations + 1, "float32")
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            beta1_power=float(adam.beta_1) ** step,
            beta2_power=float(adam.beta_2) ** step,
            lr=tf.cast(learning_rate, "float32"),
            beta1=float(adam.beta_1),
            beta2=float(adam.beta_2),
            epsilon=float(adam.epsilon),
            grad=tf.cast(gradient, "float32"),
        )

    adam.update_step = update_step
