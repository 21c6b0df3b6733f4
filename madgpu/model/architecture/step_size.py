"""Tells, from an architecture alone, whether a step is too small to share among threads."""

from __future__ import annotations

import math
from typing import Any

from madgpu.model.architecture.network import input_shapes

# Below this, waking a second thread for a matrix product costs more than it saves.
_SMALL_PRODUCT = 2**22
_CHEAP_LAYERS = (
    *("InputLayer", "Activation", "ReLU", "LeakyReLU", "Softmax"),
    *("Dropout", "BatchNormalization", "Normalization", "Rescaling"),
)


def is_small_step(architecture: dict[str, Any], input_size: int, batch_size: int) -> bool:
    """Only a perceptron's cost can be read off its JSON, so any other network counts as large."""
    if any(len(shape) > 1 for shape in input_shapes(architecture) or []):
        return False
    widths = [input_size]
    for layer in architecture["config"]["layers"]:
        if layer["class_name"] == "Dense":
            widths.append(layer["config"]["units"])
        elif layer["class_name"] not in _CHEAP_LAYERS:
            return False
    return batch_size * math.prod(sorted(widths)[-2:]) <= _SMALL_PRODUCT
