"""Follows one input through a network, to learn what padding that input with zeros would do."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from madgpu.model.architecture import ends, graph
from madgpu.model.architecture.network import MODELS

Json = dict[str, Any]

_UNCHANGING = ("Identity", "Cast")
# These layers treat each step separately, and pass the mask on.
_STEPWISE = ("Dense", "Dropout", "SpatialDropout1D", "Activation", "ReLU", "Identity")
_RECURRENT = ("SimpleRNN", "LSTM", "GRU")


class _Tensor(enum.Enum):
    """What a tensor has to do with the input that is followed."""

    INPUT = enum.auto()
    # The tensor says which of the input's steps are not 0.
    MASK = enum.auto()
    # The tensor has the input's steps, and Keras knows which of them are padding.
    MASKED = enum.auto()
    # The tensor is the same however much padding the input has.
    INDEPENDENT = enum.auto()
    # The padding may have changed the tensor.
    AFFECTED = enum.auto()


class InputUse:
    """How a network uses one of its inputs.

    The analysis errs on the safe side: an unfamiliar layer is taken to be affected by padding.
    """

    def __init__(self, architecture: Json, position: int) -> None:
        # Whether an Embedding looks up the whole input, so that all its values are ids.
        self.is_ids = False
        given = [_Tensor.INDEPENDENT] * len(ends.inputs(architecture))
        given[position] = _Tensor.INPUT
        # Whether the outputs are the same however many zeros follow a row's last step.
        self.ignores_padding = set(self._outputs(architecture, given)) == {_Tensor.INDEPENDENT}

    def _outputs(self, model: Json, given: Sequence[_Tensor]) -> list[_Tensor]:
        config = model["config"]
        if model["class_name"] == "Sequential":
            for layer in config["layers"]:
                if layer["class_name"] != "InputLayer":
                    given = self._call(layer, {}, given)
            return list(given)
        layers = {layer["name"]: layer for layer in config["layers"]}
        inputs = graph.endpoints(config["input_layers"], "input_layers")
        results = {(name, 0): [tensor] for (name, _, _), tensor in zip(inputs, given)}

        def tensor(name: str, number: int, index: int) -> _Tensor:
            outputs = results.get((name, number), [_Tensor.AFFECTED])
            return outputs[min(index, len(outputs) - 1)]

        for name, number in graph.call_order(config):
            if layers[name]["class_name"] != "InputLayer":
                call = layers[name]["inbound_nodes"][number]
                read = [tensor(*source) for source in graph.sources(call)]
                results[name, number] = self._call(layers[name], call, read)
        return [tensor(*output) for output in graph.outputs(config)]

    def _call(self, layer: Json, call: Json, given: Sequence[_Tensor]) -> list[_Tensor]:
        if set(given) == {_Tensor.INDEPENDENT}:
            return [_Tensor.INDEPENDENT]
        if layer["class_name"] in MODELS:
            inputs = list(map(_without_mask, given))
            return list(map(_without_mask, self._outputs(layer, inputs)))
        if "package" in layer:
            return [_Tensor.AFFECTED]
        if list(given) == [_Tensor.INPUT]:
            return [self._of_input(layer, call)]
        if list(given) == [_Tensor.MASK] and layer["class_name"] == "Any":
            return [_Tensor.MASK if layer["config"].get("axis") in (-1, [-1]) else _Tensor.AFFECTED]
        if given[0] is _Tensor.MASKED and set(given[1:]) <= {_Tensor.MASK}:
            return [_of_masked_steps(layer)]
        return [_Tensor.AFFECTED]

    def _of_input(self, layer: Json, call: Json) -> _Tensor:
        kind = layer["class_name"]
        if kind == "Embedding":
            self.is_ids = True
            return _Tensor.MASKED if layer["config"].get("mask_zero") else _Tensor.AFFECTED
        if kind == "Masking" and not layer["config"].get("mask_value"):
            return _Tensor.MASKED
        # A Functional model's JSON spells a mask out: NotEqual, and then Any over a step's values.
        if kind == "NotEqual" and call.get("args", [])[1:] == [0]:
            return _Tensor.MASK
        return _Tensor.INPUT if kind in _UNCHANGING else _Tensor.AFFECTED


def _without_mask(tensor: _Tensor) -> _Tensor:
    """Not every version of Keras carries a mask into a nested model, or out of one."""
    return _Tensor.AFFECTED if tensor is _Tensor.MASKED else tensor


def _of_masked_steps(layer: Json) -> _Tensor:
    if layer["class_name"] == "Bidirectional":
        layer = layer["config"]["layer"]
    kind, config = layer["class_name"], layer["config"]
    if kind in _STEPWISE:
        return _Tensor.MASKED
    pools = kind == "GlobalAveragePooling1D" and config.get("data_format") != "channels_first"
    gives_last_step = kind in _RECURRENT and not config.get("return_sequences")
    return _Tensor.INDEPENDENT if pools or gives_last_step else _Tensor.AFFECTED
