"""Finds and sets the layers that training does not change.

An architecture's JSON does not carry the weights or statistics of such layers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture import allowed_layers as allowed
from madgpu.model.architecture import ends
from madgpu.model.architecture.last_layers import freeze_layer, last_layer, thaw_models
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.model.architecture.network import MODELS
from madgpu.model.architecture.readers import all_layers


def _has_weights(layer: dict[str, Any]) -> bool:
    if "package" in layer:
        return True
    inner = layer["config"].get("layer") or layer["config"].get("cell")
    if inner:
        return _has_weights(inner)
    signature = allowed.LAYERS.get(layer["class_name"])
    return bool(signature and any(name.endswith("_initializer") for name in signature.accepted))


def unlearnable_layers(layer: dict[str, Any], frozen: bool = False) -> Iterator[str]:
    """Yields the names of the layers whose state training cannot learn.

    These are the frozen layers that have weights, and the Normalization layers that get their
    statistics from `adapt`.
    """
    class_name, config = layer["class_name"], layer["config"]
    frozen = frozen or config.get("trainable") is False
    if class_name in (*MODELS, "Pipeline"):
        for inner in config["layers"]:
            yield from unlearnable_layers(inner, frozen)
    elif (frozen and _has_weights(layer)) or (
        class_name == "Normalization" and config.get("mean") is None
    ):
        yield config.get("name", class_name)
    elif "layer" in config and "package" not in layer:
        yield from unlearnable_layers(config["layer"], frozen)


def _free(value: Any) -> None:
    """Removes "trainable" from every layer in place, also from the layers inside wrappers."""
    if isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict):
        value["config"].pop("trainable", None)
    for inner in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        _free(inner)


def without_freezing(architecture: dict[str, Any]) -> dict[str, Any]:
    freed = with_names(architecture)
    _free(freed)
    return freed


def _plain(layer: dict[str, Any]) -> list[dict[str, Any]]:
    layers = all_layers(layer) if layer["class_name"] in MODELS else [layer]
    return [each for each in layers if each["class_name"] not in MODELS]


def frozen_layers(architecture: dict[str, Any]) -> set[str]:
    """Returns the names of all frozen layers, even if the JSON does not show them to have weights.

    The Normalization layers that need `adapt` are included.
    """
    thaw_models(named := with_names(architecture))
    plain = (each["config"] for each in _plain(named))
    return {*unlearnable_layers(named), *(c["name"] for c in plain if c.get("trainable") is False)}


def with_frozen(architecture: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Returns a copy of the architecture in which only the named layers are frozen.

    "*", or the network's own name, stands for all layers except the last layer of each output.
    """
    model = without_freezing(architecture)
    by_name = [(each["config"].get("name"), each) for each in all_layers(model)]
    for name in names:
        chosen = [layer for own, each in by_name if own == name for layer in _plain(each)]
        if not chosen and name in ("*", model["config"].get("name")):
            last = [
                id(each) for n in range(len(ends.outputs(model))) for each in last_layer(model, n)
            ]
            chosen = [each for each in _plain(model) if id(each) not in last]
        elif not chosen:
            require_layer(model, name, "freeze")
        for each in chosen:
            freeze_layer(each)
    if names and not any(
        _has_weights(each) and "trainable" not in each["config"] for each in _plain(model)
    ):
        raise MadgpuError('"freeze" leaves no layer with weights to train; name fewer layers')
    return model
