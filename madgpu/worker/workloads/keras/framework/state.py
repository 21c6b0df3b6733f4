"""A model's variables as one contiguous buffer: floats as float32, all else as int64."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Header
from madgpu.worker.workloads.keras.framework import private


def dtype_of(variable: Any) -> np.dtype[Any]:
    return np.dtype("<f4" if "float" in variable.dtype else "<i8")


def size_of(variables: Sequence[Any]) -> int:
    return sum(math.prod(variable.shape) * dtype_of(variable).itemsize for variable in variables)


def views(
    variables: Sequence[Any], data: bytearray | memoryview
) -> Iterator[tuple[Any, NDArray[Any]]]:
    offset = 0
    for variable in variables:
        view = np.frombuffer(data, dtype_of(variable), math.prod(variable.shape), offset)
        yield variable, view.reshape(tuple(variable.shape))
        offset += view.nbytes


def read(variables: Sequence[Any]) -> bytearray:
    data = bytearray(size_of(variables))
    read_into(data, variables)
    return data


def read_into(data: bytearray | memoryview, variables: Sequence[Any]) -> None:
    for variable, view in views(variables, data):
        view[...] = variable.numpy()


def write(variables: Sequence[Any], data: bytearray | memoryview) -> None:
    for variable, view in views(variables, data):
        # `astype` makes a copy, because a framework may keep the array and the buffer is only lent.
        variable.assign(view.astype(variable.dtype))


def merge_layout(model: Any, variables: Sequence[Any]) -> Header:
    """The parts of the buffer that a plain mean would get wrong (see `merging.WeightedMean`)."""
    first_slot, exact, slot = {}, [], 0
    for variable in variables:
        slots = size_of([variable]) // 4
        first_slot[id(variable)] = slot
        if dtype_of(variable).kind != "f":
            exact.append([slot, slots])
        slot += slots
    moments = [
        [
            first_slot[id(layer.moving_mean)],
            first_slot[id(layer.moving_variance)],
            math.prod(layer.moving_mean.shape),
        ]
        for layer in private.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization)
    ]
    return {"exact": exact, "moments": moments}
