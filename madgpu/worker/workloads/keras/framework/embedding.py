"""Makes a model that returns the output of a layer inside another model."""

from __future__ import annotations

from typing import Any

import keras

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture.last_layers import last_layer
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.framework import private


class _Tapped(keras.Model):  # type: ignore[misc]
    """Runs a whole model, and returns the input or the output of one of its layers.

    Keras can cut a model's graph at its own layers, but not at a layer inside a sub-model.
    """

    def __init__(self, whole: Any, layer: Any, wants_input: bool) -> None:
        # TensorFlow refuses the default name, which begins with an underscore.
        super().__init__(name="tapped")
        self._whole, self._tap, self._wants_input, self.built = whole, layer, wants_input, True

    def call(self, inputs: Any) -> Any:
        layer, seen = self._tap, []

        def spy(*arguments: Any, **keywords: Any) -> Any:
            result = type(layer).call(layer, *arguments, **keywords)
            seen.append(arguments[0] if self._wants_input else result)
            return result

        layer.call = spy
        try:
            self._whole(inputs, training=False)
        finally:
            del layer.call
        if len(seen) != 1:
            raise MadgpuError(
                f'the network calls layer "{layer.name}" {len(seen)} times for a row, so it has '
                'no single output; choose another with the option "layer"'
            )
        first = keras.tree.flatten(seen)[0]
        return keras.ops.reshape(keras.ops.cast(first, "float32"), [keras.ops.shape(first)[0], -1])


def embedding_model(model: Any, architecture: Header, name: str | None) -> Any:
    """Returns a model that gives the named layer's output.

    Without a name, it gives the input of the last layer or, if there is no such layer, the model's
    output.
    """
    named, wants_input = with_names(architecture), name is None
    if name is not None:
        require_layer(named, name, "layer")
    elif last := last_layer(named, 0):
        name = last[0]["config"]["name"]
    else:
        return _Tapped(model, model, False)
    found = [each for each in private.operations(model) if each.name == name]
    # If several layers have the name, the last one is nearest to the output.
    if len(found) > 1 and not wants_input:
        raise MadgpuError(f'{len(found)} layers are named "{name}"; choose another with "layer"')
    return _Tapped(model, found[-1], wants_input)
