"""The objective that training minimizes.

A regression label is usually scaled, but its loss is still defined in the label's own units. In
float32 that loss would vanish or overflow, so training follows its gradient (the "slope"), divided
by a constant that brings it near 1. The loss itself is then computed with the metrics, in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.framework import custom_scores
from madgpu.worker.workloads.keras.framework.compiling import make_loss

_TINY = 1e-7

# A slope takes the scaled label and the output, and returns the loss's gradient for the output.
Slope = Callable[[Any, Any], Any]


def is_followed_by_slope(label: Encoder, loss: Header) -> bool:
    if "package" in loss:
        return False
    regression = loss_family(loss) == "regression" and loss["class_name"] != "CosineSimilarity"
    return regression and label.scaling is not None


def scaling_that_matters(label: Encoder, loss: Header) -> object:
    """Returns a key that is equal for two labels if they can share a traced step."""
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

    # The remaining losses depend not only on the error, but also on the size of the label (or of
    # the label plus 1).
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
    def surrogate(target: Any, output: Any, sample_weight: Any) -> Any:
        output = ops.cast(output, "float32")
        terms = ops.stop_gradient(slope(target, output)) * output
        return ops.mean(
            terms if sample_weight is None else terms * ops.expand_dims(sample_weight, -1)
        )

    return surrogate


def _loss_for(label: Encoder, loss: Header, shape: list[int]) -> Any:
    if "package" in loss:
        return custom_scores.make_loss(loss, shape, label.scaling)
    if is_followed_by_slope(label, loss):
        return _following(_slope(loss, *map(np.array, label.scaling or ())))
    return make_loss(loss)


def _members_weights(members: int, row_weights: Any, shares: Any = None) -> Any:
    """Returns a weight for each pair of a row and a member, or None if all count alike."""
    weights = None if row_weights is None else ops.repeat(row_weights, members)
    if shares is None:
        return weights
    own = ops.reshape(shares * members, [-1])
    return own if weights is None else own * weights


class Losses:
    """Implements `steps.Objective`.

    For an ensemble, the members' answers follow the outputs. With folds, the members' shares in
    each row come last: see `members.py`.
    """

    def __init__(
        self, compiled: Header, labels: list[Encoder], output_shapes: list[list[int]]
    ) -> None:
        self.output_shapes = output_shapes
        self._weights = compiled["loss_weights"] or [1.0] * len(labels)
        self._by_slope = list(map(is_followed_by_slope, labels, compiled["loss"]))
        self._losses = list(map(_loss_for, labels, compiled["loss"], output_shapes))

    def __call__(
        self, outputs: list[Any], targets: list[Any], row_weights: Any, penalties: list[Any]
    ) -> tuple[Any, Any]:
        penalty = sum((ops.sum(ops.cast(each, "float32")) for each in penalties), ops.zeros(()))
        members, shares = outputs[len(targets) : 2 * len(targets)], outputs[2 * len(targets) :]
        # An ensemble's penalty only guides training, so it is left out of the reported loss.
        total = reported = ops.zeros(()) if members else penalty
        for index, (output, target) in enumerate(zip(outputs, targets)):
            term = self._term(index, target, output, row_weights)
            reported = reported if self._by_slope[index] else reported + term
            if members:
                weights = _members_weights(members[index].shape[1], row_weights, *shares)
                term = self._members_term(index, target, members[index], weights, penalty)
            total = total + term
        return total, reported

    def _term(self, index: int, target: Any, output: Any, row_weights: Any) -> Any:
        if row_weights is not None:
            row_weights = ops.reshape(row_weights, [-1] + [1] * (len(output.shape) - 2))
        return self._weights[index] * self._losses[index](target, output, row_weights)

    def _members_term(
        self, index: int, target: Any, answers: Any, row_weights: Any, penalty: Any
    ) -> Any:
        """Each member learns from its own error. Trained as one, all would make the same errors."""
        members, units = answers.shape[1:]
        answers, target = ops.reshape(answers, [-1, units]), ops.repeat(target, members, axis=0)
        term = error = self._term(index, target, answers, row_weights)
        if self._by_slope[index]:
            squares = ops.mean(ops.square(answers - target), axis=1)
            error = ops.mean(squares if row_weights is None else squares * row_weights)
        # The penalty shrinks with the remaining error, so a label without noise is learnt exactly.
        return term + penalty * ops.stop_gradient(ops.sqrt(ops.abs(error))) / len(self._losses)
