"""Tells, from an architecture alone, whether a step is too small to share among threads."""

from __future__ import annotations

import math
from typing import Any

from madgpu.model.architecture.network import input_shapes

# Below this, waking a second thread for a matrix product costs more than it saves.
_SMALL_PRODUCT = 2**22
# Below this, two threads are still no faster than one, which leaves a core to prepare the rows.
_MIDDLING_PRODUCT = 2**25
_CHEAP_LAYERS = (
    *("InputLayer", "Activation", "ReLU", "LeakyReLU", "Softmax"),
    *("Dropout", "BatchNormalization", "Normalization", "Rescaling"),
)


def _largest_product(architecture: dict[str, Any], input_size: int, batch_size: int) -> float:
    """Only a perceptron's cost can be read off its JSON, so any other network counts as large."""
    if any(len(shape) > 1 for shape in input_shapes(architecture) or []):
        return math.inf
    widths = [input_size]
    for layer in architecture["config"]["layers"]:
        if layer["class_name"] == "Dense":
            widths.append(layer["config"]["units"])
        elif layer["class_name"] not in _CHEAP_LAYERS:
            return math.inf
    return batch_size * math.prod(sorted(widths)[-2:])


def is_small_step(architecture: dict[str, Any], input_size: int, batch_size: int) -> bool:
    return _largest_product(architecture, input_size, batch_size) <= _SMALL_PRODUCT


def training_threads(
    architecture: dict[str, Any], input_size: int, batch_size: int, cores: int
) -> int:
    bound = _MIDDLING_PRODUCT if cores <= 2 else _SMALL_PRODUCT
    return 1 if _largest_product(architecture, input_size, batch_size) <= bound else cores
