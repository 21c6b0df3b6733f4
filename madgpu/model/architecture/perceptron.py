"""The network that a user who gave none gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.model.architecture import graph
from madgpu.model.architecture.network import check_architecture

HIDDEN_UNITS = [128, 64]


@dataclass(frozen=True)
class Head:
    units: int
    activation: str
    # Where each unit's bias starts, if not at 0.
    bias: list[float] | None = None


def default_architecture(
    inputs: int, hidden_units: Sequence[int], outputs: Sequence[Head]
) -> dict[str, Any]:
    """A multilayer perceptron: Sequential for one output, Functional for several."""
    trunk: list[dict[str, Any]] = [_layer("InputLayer", "features", shape=[inputs])] + [
        _layer("Dense", f"hidden_{number}", units=units, activation="relu")
        for number, units in enumerate(hidden_units, 1)
    ]
    if len(outputs) == 1:
        config: dict[str, Any] = {
            "name": "perceptron",
            "layers": [*trunk, _head_layer(outputs[0], "output")],
        }
        return check_architecture({"class_name": "Sequential", "config": config})
    heads = [_head_layer(head, f"output_{number}") for number, head in enumerate(outputs, 1)]
    for chain in [trunk, *([trunk[-1], head] for head in heads)]:
        for index in range(1, len(chain)):
            history = [chain[index - 1]["name"], 0, 0]
            tensor = {"class_name": graph.TENSOR, "config": {"keras_history": history}}
            chain[index]["inbound_nodes"] = [{"args": [tensor]}]
    config = {
        "name": "perceptron",
        "layers": trunk + heads,
        "input_layers": ["features", 0, 0],
        "output_layers": [[head["name"], 0, 0] for head in heads],
    }
    return check_architecture({"class_name": "Functional", "config": config})


def _layer(class_name: str, name: str, **config: Any) -> dict[str, Any]:
    return {"class_name": class_name, "name": name, "config": {"name": name, **config}}


def _head_layer(head: Head, name: str) -> dict[str, Any]:
    start = {"class_name": "Constant", "config": {"value": head.bias}}
    bias = {"bias_initializer": start} if head.bias else {}
    return _layer("Dense", name, units=head.units, activation=head.activation, **bias)
