"""Every use of Keras's private interfaces. Check this file against each new release of Keras."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.trainers import trainer


def all_layers(model: Any) -> list[Any]:
    """Returns the model's layers, including those inside sub-models and wrappers."""
    return list(model._flatten_layers(include_self=False))


def operations(model: Any) -> list[Any]:
    """Returns the layers and other operations, such as sums, of the model and its sub-models."""
    inner = getattr(model, "_operations", None) or model.layers
    return [
        each
        for own in inner
        for each in (own, *(operations(own) if isinstance(own, keras.Model) else ()))
    ]


def supports_jit(model: Any) -> bool:
    return bool(trainer.model_supports_jit(model))


def last_outputs(layer: Any) -> list[Any]:
    """The symbolic outputs of the layer's latest call, if it has had one."""
    return [tensor for node in layer._inbound_nodes[-1:] for tensor in node.outputs]


def inner_layers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def learning_rate_variable(optimizer: Any) -> Any:
    return optimizer._learning_rate


def adam_moments(adam: Any, variable: Any) -> tuple[Any, Any]:
    index = adam._get_variable_index(variable)
    return adam._momentums[index], adam._velocities[index]


def set_torch_device(device: str) -> None:
    """Sets Keras's default device for all threads.

    `keras.device` applies to only one thread, and shape inference leaves its scope.
    """
    vars(sys.modules[backend.device_scope.__module__])["DEFAULT_DEVICE"] = device


@contextlib.contextmanager
def variables_without_memory() -> Iterator[None]:
    waiting = list(global_state.get_global_attribute("uninitialized_variables") or [])
    try:
        with keras.StatelessScope(initialize_variables=False):
            yield
    finally:
        # Forget the new variables, or Keras would allocate them when the next stateless scope ends.
        global_state.set_global_attribute("uninitialized_variables", waiting)
