"""Names for the layers that have none, so that options and other models can refer to them."""

from __future__ import annotations

import copy
import itertools
import re
from typing import Any

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.model.architecture.network import MODELS
from madgpu.model.architecture.readers import all_layers

Json = dict[str, Any]


def unused_name(stem: str, model: Json) -> str:
    taken = {layer["config"].get("name") for layer in all_layers(model)}
    names = (f"{stem}_{number}" if number else stem for number in itertools.count())
    return next(name for name in names if name not in taken)


def with_names(architecture: Json) -> Json:
    """Returns a copy in which unnamed layers have names such as dense and dense_1.

    These are the names that Keras would give them in a new process.
    """
    named = copy.deepcopy(architecture)
    for layer in all_layers(named):
        if "name" not in layer["config"] and layer["class_name"] != "InputLayer":
            words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", layer["class_name"].rpartition(">")[2])
            layer["config"]["name"] = unused_name(words.lower(), named)
    return named


def require_layer(architecture: Json, name: str, option: str) -> None:
    """Raises an error unless a layer has this name. `architecture` must come from `with_names`."""
    layers = [each for each in all_layers(architecture) if each["class_name"] != "InputLayer"]
    names = [each["config"]["name"] for each in layers]
    if name not in names:
        models = [each["config"]["name"] for each in layers if each["class_name"] in MODELS]
        some = f"; it has {', '.join(dict.fromkeys([*models[:5], *names[-10:]]))}" + (
            ", ..." if len(names) > 10 else ""
        )
        raise MadgpuError(
            f'"{option}" names "{name}", but the network has no such layer'
            + (suggestion(name, names) or some)
        )
