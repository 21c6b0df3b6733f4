"""Layers whose state training cannot learn, and which JSON does not carry."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from madgpu.model.architecture import allowed_layers as allowed
from madgpu.model.architecture.network import MODELS


def _has_weights(layer: dict[str, Any]) -> bool:
    inner = layer["config"].get("layer") or layer["config"].get("cell")
    if inner:
        return _has_weights(inner)
    signature = allowed.LAYERS.get(layer["class_name"])
    return bool(signature and any(name.endswith("_initializer") for name in signature.accepted))


def unlearnable_layers(layer: dict[str, Any], frozen: bool = False) -> Iterator[str]:
    """The names of the frozen layers that have weights, and of the adapted ones."""
    class_name, config = layer["class_name"], layer["config"]
    frozen = frozen or config.get("trainable") is False
    if class_name in (*MODELS, "Pipeline"):
        for inner in config["layers"]:
            yield from unlearnable_layers(inner, frozen)
    elif (frozen and _has_weights(layer)) or (
        class_name == "Normalization" and config.get("mean") is None
    ):
        yield config.get("name", class_name)
    elif "layer" in config:
        yield from unlearnable_layers(config["layer"], frozen)
