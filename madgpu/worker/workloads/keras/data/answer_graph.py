"""Writes as an ONNX graph what `Answer` does to the network's outputs."""

from __future__ import annotations

import math

from madgpu.model.encoders.base import LARGEST
from madgpu.model.encoders.graph import Tensor, joined
from madgpu.worker.workloads.keras.data.answers import SMALLEST_REAL, Answer


def is_finite(answer: Answer, output: Tensor) -> Tensor:
    """Returns a boolean for each of a row's outputs."""
    return abs(_flat(output, answer.shape)) < math.inf


def numbers(answer: Answer, output: Tensor) -> Tensor:
    """Returns `Answer.by_class` for a label with classes, and else `Answer.values`, as float64."""
    return _by_class(answer, output) if answer.label.has_classes else _values(answer, output)


def _flat(output: Tensor, shape: list[int]) -> Tensor:
    return output if len(shape) == 1 else output.reshape(math.prod(shape))


def _probabilities(answer: Answer, output: Tensor, last_axis: int) -> Tensor:
    if not answer.are_scores:
        return output
    if last_axis == 1 or answer.family == "binary":
        # ONNX Runtime's Sigmoid and Tanh of float32 are approximations.
        return (((output.cast("double") / 2).apply("Tanh") + 1) / 2).cast("float")
    return output.apply("Softmax", axis=-1)


def _by_class(answer: Answer, output: Tensor) -> Tensor:
    size = math.prod(answer.shape)
    found = _probabilities(answer, _flat(output, answer.shape), size)
    return (joined([1 - found, found]) if size == 1 else found).cast("double")


def _values(answer: Answer, output: Tensor) -> Tensor:
    if answer.family == "sparse":
        output = output.apply("ArgMax", gives="int64", axis=-1, keepdims=0)
    elif answer.family != "regression" and answer.gives_probabilities:
        output = _probabilities(answer, output, answer.shape[-1]).clip(0, 1)
    values = _flat(output, answer.target_shape).cast("double")
    if scaling := answer.label.scaling:
        values = values * scaling[1] + scaling[0]
    if answer.is_integer:
        return values.apply("Round").clip(-answer.largest_integer, answer.largest_integer)
    if answer.is_double:
        return values
    values = values.clip(-LARGEST, LARGEST).as_single()
    return values.where(~(abs(values) < SMALLEST_REAL), 0)
