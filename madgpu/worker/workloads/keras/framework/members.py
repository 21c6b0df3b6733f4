"""The models by which an ensemble is trained. They have the same layers as the stored model."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from madgpu.model.architecture.ensemble import FIRST_BEHIND_OWN_GATES, FOLDS, OWN_GATES
from madgpu.model.architecture.heads import ENSEMBLE_MEAN


class _GatedFirstLayer(keras.layers.Layer):  # type: ignore[misc]
    """Computes the members' own gates and their first layer in one matrix product.

    It multiplies the gates into the kernel instead of into every row, which is three times as fast.
    """

    def __init__(self, gates: Any, first: Any) -> None:
        super().__init__(name="gated_first_layer")
        self._gates, self._first, self.built = gates, first, True

    def call(self, inputs: Any) -> Any:
        width, *shape = self._first.kernel.shape
        kernel = ops.multiply(self._first.kernel, ops.expand_dims(self._gates.kernel, -1))
        sums = ops.reshape(ops.matmul(inputs, ops.reshape(kernel, [width, -1])), [-1, *shape])
        return self._first.activation(sums + self._first.bias)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[0], *self._first.kernel.shape[1:]


def _with_fused_gates(model: Any) -> Any:
    by_equation = {getattr(each, "equation", None): each for each in model.layers}
    gates, first = by_equation.get(OWN_GATES), by_equation.get(FIRST_BEHIND_OWN_GATES)
    if gates is None or first is None or first.input is not gates.output:
        return model

    def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if layer is gates:
            return arguments[0]
        return (_GatedFirstLayer(gates, first) if layer is first else layer)(*arguments, **keywords)

    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)


def with_members(model: Any) -> Any:
    """For an ensemble, returns a model that also gives each member's answer."""
    outputs = keras.tree.flatten(model.outputs)
    means = {
        id(each.output): each.input for each in model.layers if each.name.startswith(ENSEMBLE_MEAN)
    }
    members = [means.get(id(output)) for output in outputs]
    if any(each is None or len(each.shape) != 3 for each in members):
        return model
    return _with_fused_gates(keras.Model(model.input, [*outputs, *members]))


class Folded(keras.Model):  # type: ignore[misc]
    """Wraps `with_members`, for rows that each come with the member that holds them out.

    That member alone answers in validation, and all the others do in training. The last output is
    each member's share in the answer.
    """

    def __init__(self, ensemble: Any) -> None:
        super().__init__(name="folded")
        self._ensemble, self.built = ensemble, True

    def call(self, inputs: list[Any], training: bool = False) -> list[Any]:
        features, held_out_by = inputs
        outputs = self._ensemble(features, training=training)
        members = outputs[len(outputs) // 2 :]
        shares = (1 - held_out_by) / (FOLDS - 1) if training else held_out_by
        answers = [ops.sum(each * ops.expand_dims(shares, -1), axis=1) for each in members]
        return [*answers, *members, shares]
