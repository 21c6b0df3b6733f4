"""Finds the input values that a model takes as ids, by running it on numbered values."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.worker.workloads.keras.data.batches import Ids
from madgpu.worker.workloads.keras.framework import private
from madgpu.worker.workloads.keras.framework.steps import unwrap

# float32 holds every whole number up to this one exactly.
_LARGEST_ID = 2**24 - 1


def _table_size(layer: Any) -> int | None:
    if isinstance(layer, keras.layers.Embedding):
        return int(layer.input_dim)
    return int(layer.num_tokens) if isinstance(layer, keras.layers.CategoryEncoding) else None


def _looked_up(model: Any, layers: list[Any], inputs: list[Any]) -> list[tuple[int, Any]]:
    """Runs the model, and returns the table size and the input values of each call of `layers`."""
    seen: list[tuple[int, Any]] = []

    def spy_on(layer: Any) -> None:
        def call(values: Any, *arguments: Any, **keywords: Any) -> Any:
            # If an outer layer traces this one, the tensor is symbolic and has no values.
            with contextlib.suppress(Exception):
                found = np.asarray(keras.ops.convert_to_numpy(values), np.float64).ravel()
                seen.append((_table_size(layer) or 0, found))
            return type(layer).call(layer, keras.ops.zeros_like(values), *arguments, **keywords)

        layer.call = call

    try:
        for layer in layers:
            spy_on(layer)
        model(unwrap(list(map(keras.ops.convert_to_tensor, inputs))), training=False)
    finally:
        for layer in layers:
            del layer.call
    return seen


def trace(model: Any, shapes: list[list[int]]) -> list[Ids]:
    """Returns the ids of each input. An id may be sliced, reshaped, or have a constant added."""
    bounds = np.cumsum([0, *map(math.prod, shapes)])
    low, high = np.full((2, bounds[-1]), np.nan)
    for index, tensor in enumerate(model.inputs):
        if "float" not in tensor.dtype:
            # An integer input counts as ids, because it would truncate scaled values.
            where = slice(bounds[index], bounds[index + 1])
            low[where], high[where] = -np.inf, np.inf

    layers = [layer for layer in private.all_layers(model) if _table_size(layer)]

    def show(values: NDArray[Any]) -> list[tuple[int, Any]]:
        parts = np.split(values.astype(np.float32), bounds[1:-1])
        return _looked_up(model, layers, [x.reshape(1, *s) for x, s in zip(parts, shapes)])

    numbers = np.arange(1, bounds[-1] + 1)
    probes = [show(values) for values in (0 * numbers, numbers, numbers[::-1])] if layers else []
    for (size, shift), (_, forward), (_, backward) in zip(*probes):
        number = forward - shift
        direct = np.isin(number, numbers) & (backward - shift == len(numbers) + 1 - number)
        positions = number[direct].astype(int) - 1
        low[positions] = np.fmax(low[positions], 0 - shift[direct])
        high[positions] = np.fmin(high[positions], min(size - 1, _LARGEST_ID) - shift[direct])

    found = []
    for start, stop in zip(bounds, bounds[1:]):
        positions = np.flatnonzero(~np.isnan(low[start:stop]))
        found.append(Ids(positions, low[start + positions], high[start + positions]))
    return found
