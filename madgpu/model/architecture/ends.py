"""The names of a model's inputs and outputs, and the columns that they meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from madgpu.model.architecture import graph

# What one input or output answers to: its key, if the model has a dictionary, and its layer's name.
Names = list[str]

_KEYS = ("input_layers", "output_layers")


def _names(architecture: dict[str, Any], key: str) -> list[Names]:
    listed = architecture["config"][key]
    layers = [[name] for name, _, _ in graph.endpoints(listed, key)]
    if isinstance(listed, dict):
        return [[own, *layer] for own, layer in zip(sorted(listed), layers)]
    return layers


def inputs(architecture: dict[str, Any]) -> list[Names]:
    return _names(architecture, _KEYS[0]) if architecture["class_name"] == "Functional" else [[]]


def outputs(architecture: dict[str, Any]) -> list[Names]:
    if architecture["class_name"] == "Functional":
        return _names(architecture, _KEYS[1])
    last = architecture["config"]["layers"][-1]
    if last["class_name"] == "Functional":
        return outputs(last)
    return [[last["config"]["name"]] if "name" in last["config"] else []]


def without_keys(architecture: dict[str, Any]) -> dict[str, Any]:
    """For comparing with a model of format 1, which kept none."""
    config = architecture["config"]
    listed = {key: graph.endpoints(config[key], key) for key in _KEYS if key in config}
    return {**architecture, "config": {**config, **listed}}


def _by_name(ends: Sequence[Names], columns: Sequence[str]) -> dict[int, int]:
    found: dict[int, int] = {}
    for fold in (str, str.lower):
        for choice in (0, -1):
            for end, names in enumerate(ends):
                for index, column in enumerate(columns):
                    free = end not in found and index not in found.values()
                    if names and free and fold(names[choice]) == fold(column):
                        found[end] = index
    return found


def match(ends: Sequence[Names], columns: Sequence[str]) -> list[int]:
    """Each end's column: the one of its name, and otherwise the next that is left."""
    found = _by_name(ends, columns)
    left = (index for index in range(len(columns)) if index not in found.values())
    return [found[end] if end in found else next(left) for end in range(len(ends))]


def explain(kind: str, ends: Sequence[Names], columns: Sequence[str]) -> str | None:
    """Says who meets whom, if neither names alone nor the user's own order decided that."""
    if not 1 < len(ends) == len(columns) or len(_by_name(ends, columns)) == len(ends):
        return None
    order = match(ends, columns)
    if order == sorted(order) and all(len(names) == 1 for names in ends):
        return None
    pairs = ", ".join(f'"{names[0]}" has "{columns[index]}"' for names, index in zip(ends, order))
    return (
        f"the model's {kind} meet columns as follows: {pairs}; to choose, name each as its column"
    )
