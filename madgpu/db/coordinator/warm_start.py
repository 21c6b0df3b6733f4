"""What a warm start may not change."""

from __future__ import annotations

from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.architecture.ends import without_keys
from madgpu.model.description import Json, Model

_FIXED_OPTIONS = ("hidden_units", "scale", "task", "exclude", "encode")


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
        "architecture": architecture and without_keys(architecture),
        **{key: options.get(key) for key in _FIXED_OPTIONS},
    }
    stored: dict[str, Any] = {
        "label": [label.name for label in encoding.labels],
        "features": list(encoding.by_column()),
        "architecture": without_keys(previous.architecture),
        "task": previous.task,
        **previous.fixed,
    }
    # Labels are stored in the order of the outputs, which names may have decided.
    if sorted(labels) == sorted(stored["label"]):
        del given["label"]
    for key, value in given.items():
        if value is not None and value != stored.get(key):
            was = "" if key == "architecture" else f" ({stored.get(key)})"
            raise MadgpuError(
                f"warm_start cannot change the model's {key}{was}; leave that as it was, or "
                "start afresh with replace"
            )
