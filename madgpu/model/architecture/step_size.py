"""Tells from an architecture whether a training step is too small to share among threads."""

from __future__ import annotations

import math
from typing import Any

from madgpu.model.architecture.network import input_shapes

# Below this many multiplications, waking a second thread for a matrix product costs more than it
# saves.
_SMALL_PRODUCT = 2**22
# Below both of these numbers of multiplications and of weights, two threads are no faster than one,
# and using one leaves a core free to prepare the rows.
_MIDDLING_PRODUCT, _MIDDLING_WEIGHTS = 2**25, 2**18
_CHEAP_LAYERS = (
    *("InputLayer", "Activation", "ReLU", "LeakyReLU", "Softmax"),
    *("Dropout", "BatchNormalization", "Normalization", "Rescaling"),
)


def _largest_kernel(architecture: dict[str, Any], input_size: int) -> float:
    """Returns an upper bound on the number of weights in one Dense layer's kernel.

    Only a perceptron's cost can be read from its JSON, so the result is infinite for any other
    network.
    """
    if any(len(shape) > 1 for shape in input_shapes(architecture) or []):
        return math.inf
    widths = [input_size]
    for layer in architecture["config"]["layers"]:
        if layer["class_name"] == "Dense":
            widths.append(layer["config"]["units"])
        elif layer["class_name"] not in _CHEAP_LAYERS:
            return math.inf
    return math.prod(sorted(widths)[-2:])


def is_small_step(architecture: dict[str, Any], input_size: int, batch_size: int) -> bool:
    return batch_size * _largest_kernel(architecture, input_size) <= _SMALL_PRODUCT


def training_threads(
    architecture: dict[str, Any], input_size: int, batch_size: int, cores: int
) -> int:
    weights = _largest_kernel(architecture, input_size)
    middling = weights < _MIDDLING_WEIGHTS and batch_size * weights <= _MIDDLING_PRODUCT
    small = is_small_step(architecture, input_size, batch_size)
    return 1 if small or (middling and cores <= 2) else cores
