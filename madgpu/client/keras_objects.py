"""Converts between Keras objects and SQL arguments. Only `load_model` imports Keras."""

from __future__ import annotations

import io
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from madgpu.client.session import to_json
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.common.limits import KERAS_FILE_BYTES
from madgpu.model.allow_lists import packages
from madgpu.model.architecture.frozen import unlearnable_layers
from madgpu.model.architecture.network import parse_architecture
from madgpu.model.compile.outputs import from_keras


def architecture_json(architecture: Any) -> str | None:
    if architecture is None or isinstance(architecture, str):
        return architecture
    if isinstance(architecture, Mapping):
        return to_json(architecture)
    if isinstance(architecture, os.PathLike):
        return Path(architecture).read_text(encoding="utf-8-sig")
    if hasattr(architecture, "to_json") and hasattr(architecture, "layers"):
        _require_unshared(architecture)
        return str(architecture.to_json())
    raise MadgpuError(
        f"the architecture is a {type(architecture).__name__}; pass a keras.Model, or its JSON "
        "as text, a dict or a Path"
    )


def _require_unshared(model: Any) -> None:
    def leaves(layer: Any) -> list[Any]:
        inner = getattr(layer, "layers", None)
        return [layer] if inner is None else [leaf for each in inner for leaf in leaves(each)]

    seen = set()
    for layer in leaves(model):
        if getattr(layer, "weights", None) and id(layer) in seen:
            raise MadgpuError(
                f'layer "{layer.name}" is shared between two nested models, which JSON would turn '
                "into two layers; call it from one model only"
            )
        seen.add(id(layer))


def outline(model: Any) -> dict[str, Any]:
    with packages.on_trust():
        return parse_architecture(model.to_json())


def has_unlearnable_state(model: Any) -> bool:
    """Whether it is a built keras.Model with frozen or adapted layers."""
    if not (hasattr(model, "to_json") and getattr(model, "built", False)):
        return False
    return any(unlearnable_layers(outline(model)))


def uncompiled_file(model: Any) -> bytes:
    buffer = io.BytesIO()
    config = json.loads(model.to_json())
    config.pop("compile_config", None)
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(buffer, "w") as archive:
        weights = Path(directory, "model.weights.h5")
        model.save_weights(weights)
        archive.write(weights, weights.name)
        archive.writestr("config.json", json.dumps(config))
    return buffer.getvalue()


def compile_text(compile_params: str | Mapping[str, Any] | None, architecture: Any) -> str | None:
    """Return the given parameters as text, or else those that a keras.Model was compiled with."""
    if compile_params is None and getattr(architecture, "compiled", False):
        compile_params = from_keras(architecture.get_compile_config())
    if compile_params is None or isinstance(compile_params, str):
        return compile_params
    return to_json({name: _serialized(value) for name, value in compile_params.items()})


def plain_space(space: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the Keras models, optimizers and losses in a search space to JSON values."""
    plain = {name: _serialized(choices) for name, choices in space.items()}
    if isinstance(space.get("architecture"), (list, tuple)):
        plain["architecture"] = [
            choice if isinstance(choice, str) else json.loads(architecture_json(choice) or "null")
            for choice in space["architecture"]
        ]
    return plain


def keras_file(model: Any) -> bytes:
    """The content of a .keras file, from its path, its bytes or a keras.Model."""
    if isinstance(model, (bytes, bytearray, memoryview)):
        return bytes(model)
    if isinstance(model, (str, os.PathLike)):
        path = Path(model).expanduser()
        if path.stat().st_size > KERAS_FILE_BYTES:
            raise MadgpuError(
                f"{path} has {path.stat().st_size // 2**20} MB, and a model may have at most "
                f"{KERAS_FILE_BYTES // 2**20} MB; save it without its optimizer",
                LIMIT_EXCEEDED,
            )
        return path.read_bytes()
    if not hasattr(model, "save"):
        raise MadgpuError(
            f"cannot import a {type(model).__name__}; pass a keras.Model, or a .keras file's "
            "path or bytes"
        )
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model.keras"))
        return Path(directory, "model.keras").read_bytes()


def load_model(content: bytes) -> Any:
    import keras

    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.keras").write_bytes(content)
        return keras.saving.load_model(Path(directory, "model.keras"), safe_mode=True)


def _serialized(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_serialized(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _serialized(item) for name, item in value.items()}
    keras = sys.modules.get("keras")
    if keras and callable(value) and not value.__module__.startswith("keras."):
        return keras.saving.serialize_keras_object(value)
    if hasattr(value, "get_config"):
        return {"class_name": type(value).__name__, "config": value.get_config()}
    return value
