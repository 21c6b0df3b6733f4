"""Matches columns to a model's inputs and outputs, which are called its ends here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from madgpu.model.architecture import graph

# The names by which one input or output can be referred to: its key, if the model has a dictionary
# of them, and then its layer's name.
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
    """Returns the architecture with its inputs and outputs as lists, and not as dictionaries.

    A model stored in format 1 kept no keys, so they are removed before a comparison with one.
    """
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
    """Returns the position of the column for each input or output.

    An end gets the column that has its name, and otherwise the next column that is still unmatched.
    """
    found = _by_name(ends, columns)
    left = (index for index in range(len(columns)) if index not in found.values())
    return [found[end] if end in found else next(left) for end in range(len(ends))]


def explain(kind: str, ends: Sequence[Names], columns: Sequence[str]) -> str | None:
    """Returns a notice that says which column each input or output gets.

    Returns None if names alone, or the user's own order, decided the matches.
    """
    if not 1 < len(ends) == len(columns) or len(_by_name(ends, columns)) == len(ends):
        return None
    order = match(ends, columns)
    if order == sorted(order) and all(len(names) == 1 for names in ends):
        return None
    pairs = ", ".join(f'"{names[0]}" has "{columns[index]}"' for names, index in zip(ends, order))
    return (
        f"the model's {kind} meet columns as follows: {pairs}; to choose, name each as its column"
    )
