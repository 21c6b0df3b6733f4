"""Makes Keras optimizers and losses from canonical compile parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from madgpu.model.compile.params import check_compile_params, default_learning_rate
from madgpu.worker.workloads.keras.framework import custom, fused_adam
from madgpu.worker.workloads.keras.framework.errors import explained


def make_optimizer(obj: Mapping[str, Any]) -> keras.optimizers.Optimizer:
    checked = check_compile_params({"optimizer": obj})["optimizer"]
    class_name, config = checked["class_name"], checked["config"]
    schedules = keras.optimizers.schedules
    rate = config.pop("learning_rate", default_learning_rate(class_name))
    with explained(f"cannot make the optimizer {class_name}"):
        if isinstance(rate, dict) and "package" in rate:
            rate = custom.resolve(rate, "schedule").from_config(rate["config"])
        elif isinstance(rate, dict):
            rate = getattr(schedules, rate["class_name"])(**rate["config"])
        elif "decay" in config:
            # In Keras 2, `decay` meant rate / (1 + decay * step).
            rate = schedules.InverseTimeDecay(rate, decay_steps=1, decay_rate=config.pop("decay"))
        optimizer = getattr(keras.optimizers, class_name)(learning_rate=rate, **config)
    if isinstance(optimizer, keras.optimizers.Adam):
        fused_adam.fuse(optimizer)
    return optimizer


def make_loss(obj: Mapping[str, Any]) -> keras.losses.Loss:
    checked = check_compile_params({"loss": [obj]})["loss"][0]
    with explained(f"cannot make the loss {checked['class_name']}"):
        return getattr(keras.losses, checked["class_name"])(**checked["config"])
