"""A model that puts out what a layer inside another one does."""

from __future__ import annotations

from typing import Any

import keras

from madgpu.errors import MadgpuError
from madgpu.model.architecture.last_layers import last_layer
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.protocol import Header
from madgpu.worker.keras import private


def _tapped(model: Any, layer: Any, wants_input: bool) -> Any:
    """Keras can cut a graph at its own layers, but not at one inside a sub-model."""

    def call(self: Any, inputs: Any) -> Any:
        seen = []

        def spy(*arguments: Any, **keywords: Any) -> Any:
            result = type(layer).call(layer, *arguments, **keywords)
            seen.append(arguments[0] if wants_input else result)
            return result

        if layer:
            layer.call = spy
        try:
            outputs = self.whole(inputs, training=False)
        finally:
            if layer:
                del layer.call
        if layer and len(seen) != 1:
            raise MadgpuError(
                f'the network calls layer "{layer.name}" {len(seen)} times for a row, so it has '
                'no one output; choose another with the option "layer"'
            )
        first = keras.tree.flatten(seen or outputs)[0]
        return keras.ops.reshape(keras.ops.cast(first, "float32"), [keras.ops.shape(first)[0], -1])

    tapped = type("Tapped", (keras.Model,), {"call": call})()
    tapped.whole, tapped.built = model, True
    return tapped


def embedding_model(model: Any, architecture: Header, name: str | None) -> Any:
    """Without a name: what the last layer is given or, if there is none, the model's output."""
    named, wants_input = with_names(architecture), name is None
    if name is not None:
        require_layer(named, name, "layer")
    elif last := last_layer(named, 0):
        name = last[0]["config"]["name"]
    else:
        return _tapped(model, None, False)
    found = [each for each in private.operations(model) if each.name == name]
    # Of two with one name, a later one is nearer to the output.
    if len(found) > 1 and not wants_input:
        raise MadgpuError(f'{len(found)} layers are named "{name}"; choose another with "layer"')
    return _tapped(model, found[-1], wants_input)
