"""Reads the number of units and the activation of each output from a model's JSON."""

from __future__ import annotations

from typing import Any, NamedTuple

from madgpu.model.architecture import graph
from madgpu.model.architecture.network import MODELS

# These layers change the shape of the values, but not their range.
_RESHAPING = ("Flatten", "Reshape", "GlobalMaxPooling", "GlobalAveragePooling", "Cropping")

# An output layer whose name has this prefix averages the answers of an ensemble's members.
ENSEMBLE_MEAN = "madgpu_ensemble_mean"
# A layer whose name has this prefix adds a trend to the members' answers, which are its first
# input.
TREND = "madgpu_trend"


class OutputHead(NamedTuple):
    """The units and the activation of one output. Each is None if the JSON does not show it."""

    units: int | None = None
    # The value "rescaled" means a linear output that the model itself converts to the label's
    # units.
    activation: str | None = None


def output_heads(architecture: dict[str, Any]) -> list[OutputHead]:
    config = architecture["config"]
    if architecture["class_name"] == "Sequential":
        heads = [OutputHead()]
        for layer in config["layers"]:
            heads = _heads_after(layer, heads[0])
        return heads
    layers = {layer["name"]: layer for layer in config["layers"]}
    results: dict[tuple[str, int], list[OutputHead]] = {}

    def head(name: str, call: int, index: int) -> OutputHead:
        heads = results[name, call]
        return heads[index] if index < len(heads) else OutputHead()

    for name, call in graph.call_order(config):
        source = next(graph.sources(layers[name]["inbound_nodes"][call : call + 1]), None)
        results[name, call] = _heads_after(layers[name], head(*source) if source else OutputHead())
        if source and source[0].startswith(TREND):
            results[name, call] = [head(*source)]
        elif source and name.startswith((ENSEMBLE_MEAN, TREND)):
            results[name, call] = [_members_head(layers[source[0]]["config"])]
    return [head(*output) for output in graph.outputs(config)]


def _members_head(config: dict[str, Any]) -> OutputHead:
    shape, activation = config.get("output_shape"), config.get("activation")
    known = isinstance(shape, list) and len(shape) == 2 and isinstance(activation, str)
    return OutputHead(config["output_shape"][-1], activation) if known else OutputHead()


def _heads_after(layer: dict[str, Any], before: OutputHead) -> list[OutputHead]:
    class_name, config = layer["class_name"], layer["config"]
    activation = config.get("activation") or "linear"
    named = activation if isinstance(activation, str) else None
    if "package" in layer:
        return [OutputHead()]
    if class_name in MODELS:
        return output_heads(layer)
    if class_name == "TimeDistributed":
        return _heads_after(config["layer"], before)
    if class_name == "Dense":
        return [OutputHead(config["units"], named)]
    if class_name.startswith("Conv") and "LSTM" not in class_name:
        return [OutputHead(None, named)]
    if class_name in ("Softmax", "Sigmoid", "Softplus"):
        return [OutputHead(before.units, class_name.lower())]
    if class_name == "Activation" and activation != "linear":
        return [OutputHead(before.units, named)]
    if class_name in ("Activation", "Dropout", "Identity"):
        return [before]
    if class_name == "Rescaling":
        return [OutputHead(before.units, "rescaled" if before.activation == "linear" else None)]
    if class_name.startswith(_RESHAPING) and before.activation != "linear":
        return [OutputHead(None, before.activation)]
    return [OutputHead()]
