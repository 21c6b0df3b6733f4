"""What a warm start may not change."""

from __future__ import annotations

from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture.ends import without_keys
from madgpu.model.architecture.frozen import frozen_layers, without_freezing
from madgpu.model.description import Json, Model

_FIXED_OPTIONS = ("hidden_units", "scale", "task", "exclude", "encode", "image_size")


def _outline(architecture: Json) -> Json:
    return without_keys(without_freezing(architecture))


def _repeats_kinds(model: Model, kinds: dict[str, str]) -> bool:
    """Whether the option "encode" only repeats how the model already reads those columns.

    An imported model reads pictures and token ids without being told to, and a warm start may spell
    that out.
    """
    read = {e.column_name: e.choice for e in model.encoding.features if e.is_decoded}
    return bool(kinds) and kinds.items() <= {**read, **model.fixed.get("encode", {})}.items()


def refuse_initial_weights(options: Json) -> None:
    if "initial_weights" in options:
        raise MadgpuError(
            "warm_start goes on from the model's own weights; leave initial_weights out"
        )


def check_unchanged(
    previous: Model,
    labels: list[str],
    features: list[str] | None,
    architecture: Json | None,
    options: Json,
) -> None:
    encoding = previous.encoding
    given: dict[str, Any] = {
        "label": labels,
        "features": features,
        "architecture": architecture and _outline(architecture),
        **{key: options.get(key) for key in _FIXED_OPTIONS},
    }
    stored: dict[str, Any] = {
        "label": [label.name for label in encoding.labels],
        "features": list(encoding.by_column()),
        "architecture": _outline(previous.architecture),
        "task": previous.task,
        **previous.fixed,
    }
    same = architecture and given["architecture"] == stored["architecture"]
    refrozen = architecture and frozen_layers(architecture) != frozen_layers(previous.architecture)
    if same and refrozen and "freeze" not in options:
        raise MadgpuError(
            "the architecture has other frozen layers than the model; name those to hold fixed in "
            'the option "freeze", or leave the architecture out'
        )
    # The order of the labels may differ. They are stored in the order of the network's outputs,
    # which may have been matched to them by name.
    if sorted(labels) == sorted(stored["label"]):
        del given["label"]
    if _repeats_kinds(previous, options.get("encode", {})):
        del given["encode"]
    for key, value in given.items():
        if value is not None and value != stored.get(key):
            was = "" if key == "architecture" else f" ({stored.get(key)})"
            raise MadgpuError(
                f"warm_start cannot change the model's {key}{was}; leave that as it was, or "
                "start afresh with replace"
            )
