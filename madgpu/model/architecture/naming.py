"""Names for the layers that have none, so that options and other models can refer to them."""

from __future__ import annotations

import copy
import itertools
import re
from typing import Any

from madgpu.errors import MadgpuError, suggestion
from madgpu.model.architecture.network import MODELS
from madgpu.model.architecture.readers import all_layers

Json = dict[str, Any]


def unused_name(stem: str, model: Json) -> str:
    taken = {layer["config"].get("name") for layer in all_layers(model)}
    names = (f"{stem}_{number}" if number else stem for number in itertools.count())
    return next(name for name in names if name not in taken)


def with_names(architecture: Json) -> Json:
    """A copy, named as Keras would in a new process: dense, dense_1 and so on."""
    named = copy.deepcopy(architecture)
    for layer in all_layers(named):
        if "name" not in layer["config"] and layer["class_name"] != "InputLayer":
            words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", layer["class_name"].rpartition(">")[2])
            layer["config"]["name"] = unused_name(words.lower(), named)
    return named


def require_layer(architecture: Json, name: str, option: str) -> None:
    """`architecture` has its names."""
    layers = [each for each in all_layers(architecture) if each["class_name"] != "InputLayer"]
    names = [each["config"]["name"] for each in layers]
    if name not in names:
        models = [each["config"]["name"] for each in layers if each["class_name"] in MODELS]
        some = f"; it has {', '.join(dict.fromkeys([*models[:5], *names[-10:]]))}" + ", ..." * (
            len(names) > 10
        )
        raise MadgpuError(
            f'"{option}" names "{name}", but the network has no such layer'
            + (suggestion(name, names) or some)
        )
