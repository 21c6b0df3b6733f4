"""Finds the last layer of each of a model's outputs, and replaces it for another task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture import graph
from madgpu.model.architecture.heads import ENSEMBLE_MEAN, TREND
from madgpu.model.architecture.naming import unused_name, with_names
from madgpu.model.architecture.network import MODELS, check_architecture
from madgpu.model.architecture.readers import all_layers
from madgpu.model.architecture.wiring import Head, layer, tensor
from madgpu.model.encoders.base import Encoder

Json = dict[str, Any]

# These classes may follow a last layer. The first group adjusts its values, and the second reshapes
# them.
_FINISHING = ("Activation", "Softmax", "Rescaling", "Identity", "Dropout")
_FLATTENING = ("Flatten", "Reshape")
_OF_ANSWERS = (None, "linear", "softmax", "log_softmax", "sigmoid", "softplus", "exponential")


def _backwards(model: Json, output: int) -> Iterator[Json]:
    """Yields the layers that lead to an output, the last one first.

    It stops after a layer that does not read exactly one tensor.
    """
    config = model["config"]
    if model["class_name"] == "Sequential":
        for each in reversed(config["layers"]):
            yield from _backwards(each, output) if each["class_name"] in MODELS else [each]
            if each["class_name"] == "Functional":
                return
        return
    layers = {each["name"]: each for each in config["layers"]}
    sources: list[Sequence[Any]] = [graph.outputs(config)[output]]
    while len(sources) == 1:
        name, call, index = sources[0]
        if layers[name]["class_name"] in MODELS:
            yield from _backwards(layers[name], index)
            return
        yield layers[name]
        sources = list(graph.sources(layers[name]["inbound_nodes"][call : call + 1]))
        sources = sources[:1] if name.startswith(TREND) else sources


def last_layer(architecture: Json, output: int) -> list[Json]:
    """Returns the layer that computes an output's answers, and then the layers that follow it.

    The list is empty if there is no such layer, as in a network whose outputs are features.
    """
    found: list[Json] = []
    for each in _backwards(architecture, output):
        kind, config = each["class_name"], each["config"]
        if config.get("activation") not in _OF_ANSWERS:
            break
        if each.get("name", "").startswith(TREND):
            continue
        found.insert(0, each)
        flattened = any(other["class_name"] in _FLATTENING for other in found)
        averaged = any(other.get("name", "").startswith(ENSEMBLE_MEAN) for other in found)
        if kind == "Dense" or (kind, averaged) == ("EinsumDense", True):
            return found
        if kind == "Conv2D" and flattened and config["kernel_size"] in (1, [1, 1]):
            return found
        if kind not in (*_FINISHING, *_FLATTENING) and not (averaged and len(found) == 1):
            break
    return []


def last_layer_names(architecture: Json, outputs: int) -> list[str]:
    return [last_layer(with_names(architecture), n)[0]["config"]["name"] for n in range(outputs)]


def thaw_models(model: Json) -> None:
    """Replaces the freezing of a whole model by the freezing of each of its layers, in place.

    A single layer can then be unfrozen.
    """
    for each in (model, *all_layers(model)):
        if each["class_name"] in MODELS and each["config"].pop("trainable", True) is False:
            for inner in each["config"]["layers"]:
                freeze_layer(inner)


def freeze_layer(each: Json) -> None:
    """Freezes a layer in place. Inputs and operations are skipped, as they have no such setting."""
    if each["class_name"] != "InputLayer" and not each["module"].startswith(
        ("keras.src.ops", "keras.src.activ")
    ):
        each["config"]["trainable"] = False


def _rewrite(layers: list[Json], head: Head) -> None:
    last, *following = layers
    config = last["config"]
    for key in ("trainable", "bias_initializer", "use_bias"):
        config.pop(key, None)
    config.update(head.config)
    if last["class_name"] == "EinsumDense":
        config["output_shape"] = [*config["output_shape"][:-1], head.units]
    else:
        config["units" if last["class_name"] == "Dense" else "filters"] = head.units
    for each in following:
        if each["class_name"] in (*_FINISHING, *_FLATTENING):
            kind = "Flatten" if each["class_name"] in _FLATTENING else "Identity"
            each.update(layer(kind, each["config"]["name"]), module="keras.layers")


def _append(model: Json, output: int, head: Head, axes: int) -> None:
    config = model["config"]
    pooling: list[tuple[str, str, Json]] = (
        [(f"GlobalAveragePooling{axes - 1}D", "pooled", {})] if 1 < axes <= 4 else []
    )
    for kind, stem, own in (*pooling, ("Dense", "output", {"units": head.units, **head.config})):
        new = layer(kind, unused_name(stem, model), **own)
        if model["class_name"] == "Functional":
            ends = graph.endpoints(config["output_layers"], "output_layers")
            new["inbound_nodes"] = [{"args": [tensor(*graph.outputs(config)[output])]}]
            config["output_layers"] = [*ends[:output], [new["name"], 0, 0], *ends[output + 1 :]]
        config["layers"].append(new)


def with_new_last_layers(
    architecture: Json, heads: Sequence[Head], labels: Sequence[Encoder]
) -> Json:
    """Returns a copy of the architecture with a new last layer for each of `heads`.

    `labels` are the labels that the network was trained on before.
    """
    if len(heads) != len(labels):
        raise MadgpuError(
            f"the model in initial_weights has {len(labels)} outputs but there are {len(heads)} "
            "labels; give an architecture, whose layers then take their weights by name"
        )
    model = with_names(architecture)
    thaw_models(model)
    for output, (head, label) in enumerate(zip(heads, labels)):
        if layers := last_layer(model, output):
            _rewrite(layers, head)
        elif label.shape == []:
            raise MadgpuError(
                "the model in initial_weights does not end in a Dense layer that another could "
                "replace; give an architecture, whose layers then take their weights by name"
            )
        else:
            _append(model, output, head, len(label.shape or []) if label.shape is not None else 3)
    return check_architecture(model)
