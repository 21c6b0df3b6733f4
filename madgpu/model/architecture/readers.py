"""Finds layers in an architecture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from madgpu.model.architecture import graph
from madgpu.model.architecture.network import MODELS

Json = dict[str, Any]


def all_layers(model: Json) -> Iterator[Json]:
    """Yields every layer of a model, including each nested model and then that model's layers."""
    for layer in model["config"]["layers"]:
        yield layer
        if layer["class_name"] in MODELS:
            yield from all_layers(layer)


def of_input(architecture: Json, position: int | None, class_name: str) -> list[Json]:
    """Returns the configs of the layers of this class that are nearest to the input at `position`.

    If `position` is None, or the model is Sequential, it returns only the first such layer's
    config.
    """
    config = architecture["config"]
    if position is None or architecture["class_name"] != "Functional":
        return [
            each["config"] for each in all_layers(architecture) if each["class_name"] == class_name
        ][:1]
    reached = {graph.endpoints(config["input_layers"], "input_layers")[position][0]}
    while nearest := [
        layer
        for layer in config["layers"]
        if layer["name"] not in reached
        and any(source[0] in reached for source in graph.sources(layer["inbound_nodes"]))
    ]:
        layers = all_layers({"config": {"layers": nearest}})
        if found := [each["config"] for each in layers if each["class_name"] == class_name]:
            return found
        reached.update(layer["name"] for layer in nearest)
    return []
