"""What training minimizes.

A regression label is usually scaled, and its loss is still the one in the label's own units. In
float32 that loss would vanish or overflow, so training follows its slope, divided by a constant
that brings it near 1. The loss itself is then worked out with the metrics, in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.protocol import Header
from madgpu.worker.keras.compiling import make_loss

_TINY = 1e-7

# Takes the scaled label and the output.
Slope = Callable[[Any, Any], Any]


def is_followed_by_slope(label: Encoder, loss: Header) -> bool:
    regression = loss_family(loss) == "regression" and loss["class_name"] != "CosineSimilarity"
    return regression and label.scaling is not None


def scaling_that_matters(label: Encoder, loss: Header) -> object:
    """Two labels that agree in this can share a traced step."""
    if loss["class_name"] in ("MeanSquaredError", "MeanAbsoluteError"):
        return label.scaling is not None
    return label.scaling


def _slope(loss: Header, mean: Any, divisor: Any) -> Slope:
    def constant(values: Any) -> Any:
        return np.asarray(values, np.float32)

    name = loss["class_name"]
    if name == "MeanSquaredError":
        return lambda target, output: 2 * (output - target)
    if name == "MeanAbsoluteError":
        return lambda target, output: ops.sign(output - target)
    if name == "Huber":
        delta = constant(np.clip(loss["config"].get("delta", 1.0) / divisor, _TINY, 1e30))
        norm = np.minimum(delta, 1)
        return lambda target, output: (
            ops.minimum(ops.maximum(output - target, -delta), delta) / norm
        )
    if name == "LogCosh":
        steep = constant(np.clip(divisor, 1e-3, 1 / _TINY))
        return lambda target, output: ops.tanh((output - target) * steep) / np.minimum(steep, 1)

    # The others depend on the size of the label, or of the label plus 1, beside the error.
    origin = mean + (name == "MeanSquaredLogarithmicError")
    typical = np.hypot(origin, divisor)
    spread, centre = constant(divisor / typical), constant(origin / typical)

    def size(scaled: Any) -> Any:
        return ops.maximum(ops.multiply(scaled, spread) + centre, _TINY)

    if name == "MeanAbsolutePercentageError":
        return lambda target, output: (
            ops.sign(output - target)
            / ops.maximum(ops.abs(ops.multiply(target, spread) + centre), _TINY)
        )
    if name == "Poisson":
        return lambda target, output: (output - target) / size(output)

    def logarithmic(target: Any, output: Any) -> Any:
        excess = ops.maximum((output - target) * spread / size(target), _TINY - 1)
        return 2 * ops.log1p(excess) / (size(output) * spread)

    return logarithmic


def _following(slope: Slope) -> Callable[..., Any]:
    def surrogate(target: Any, output: Any, sample_weight: None) -> Any:
        output = ops.cast(output, "float32")
        return ops.mean(ops.stop_gradient(slope(target, output)) * output)

    return surrogate


class Losses:
    """See `steps.Objective`."""

    def __init__(
        self, compiled: Header, labels: list[Encoder], output_shapes: list[list[int]]
    ) -> None:
        self.output_shapes = output_shapes
        self._weights = compiled["loss_weights"] or [1.0] * len(labels)
        self._by_slope = list(map(is_followed_by_slope, labels, compiled["loss"]))
        self._losses = [
            _following(_slope(loss, *map(np.array, label.scaling or ())))
            if by_slope
            else make_loss(loss)
            for label, loss, by_slope in zip(labels, compiled["loss"], self._by_slope)
        ]

    def __call__(
        self, outputs: list[Any], targets: list[Any], row_weights: Any, penalties: list[Any]
    ) -> tuple[Any, Any]:
        total = reported = sum(
            (ops.sum(ops.cast(penalty, "float32")) for penalty in penalties), ops.zeros(())
        )
        for index, (output, target) in enumerate(zip(outputs, targets)):
            term = self._weights[index] * self._losses[index](target, output, row_weights)
            total = total + term
            reported = reported if self._by_slope[index] else reported + term
        return total, reported
