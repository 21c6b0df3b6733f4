"""A model that puts out what a layer inside another one does."""

from __future__ import annotations

from typing import Any

import keras

from madgpu.errors import MadgpuError
from madgpu.model.architecture.last_layers import last_layer
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.protocol import Header
from madgpu.worker.keras import private


class _Tapped(keras.Model):  # type: ignore[misc]
    """Keras can cut a graph at its own layers, but not at one inside a sub-model."""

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
                'no one output; choose another with the option "layer"'
            )
        first = keras.tree.flatten(seen)[0]
        return keras.ops.reshape(keras.ops.cast(first, "float32"), [keras.ops.shape(first)[0], -1])


def embedding_model(model: Any, architecture: Header, name: str | None) -> Any:
    """Without a name: what the last layer is given or, if there is none, the model's output."""
    named, wants_input = with_names(architecture), name is None
    if name is not None:
        require_layer(named, name, "layer")
    elif last := last_layer(named, 0):
        name = last[0]["config"]["name"]
    else:
        return _Tapped(model, model, False)
    found = [each for each in private.operations(model) if each.name == name]
    # Of two with one name, a later one is nearer to the output.
    if len(found) > 1 and not wants_input:
        raise MadgpuError(f'{len(found)} layers are named "{name}"; choose another with "layer"')
    return _Tapped(model, found[-1], wants_input)
