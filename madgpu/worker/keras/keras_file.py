"""Writes `.keras` files that stock Keras loads, and reads untrusted ones."""

from __future__ import annotations

import io
import json
import math
import tempfile
import zipfile
from pathlib import Path
from typing import Any, Optional

import keras
import numpy as np

from madgpu.errors import BAD_DATA, LIMIT_EXCEEDED, NOT_SUPPORTED, MadgpuError
from madgpu.model import limits
from madgpu.model.architecture.network import check_architecture, input_shapes
from madgpu.model.compile.params import check_compile_params
from madgpu.model.options import load_json
from madgpu.model.signatures import mapping, shown
from madgpu.worker.keras.building import build_model
from madgpu.worker.keras.errors import explained
from madgpu.worker.keras.weights_file import copy_plain_weights

Scaling = Optional[tuple[list[float], list[float]]]

_CONFIG = "config.json"
_METADATA = "metadata.json"
_NOTES = "madgpu.json"
_WEIGHTS = "model.weights.h5"
_LARGEST_MEMBER = {
    _CONFIG: limits.ARCHITECTURE_BYTES,
    _METADATA: 2**16,
    _NOTES: limits.ARCHITECTURE_BYTES,
    _WEIGHTS: limits.KERAS_FILE_BYTES,
}
_MOST_MEMBERS = 10_000
_ZIP_DIRECTORY_ENTRY = b"PK\x01\x02"
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SAVE_AGAIN = "load it in Keras and save it with model.save('model.keras')"


def write_keras_file(
    model: keras.Model, scalings: list[Scaling], notes: dict[str, Any], directory: str
) -> bytes:
    """The file's model first turns input i, flattened, into x * scale + offset by scalings[i]."""
    exported = _with_scalings(model, scalings)
    config = keras.saving.serialize_keras_object(exported)
    # A compiled model's metrics may be madgpu's own subclasses.
    for serialized in (config, *config["config"]["layers"]):
        serialized.pop("compile_config", None)
    buffer = io.BytesIO()
    # Keras's own save would also use the system's temporary directory.
    with tempfile.TemporaryDirectory(dir=directory) as private:
        weights = Path(private, _WEIGHTS)
        exported.save_weights(weights)
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(_METADATA, json.dumps({"keras_version": keras.__version__}))
            archive.writestr(_CONFIG, json.dumps(config))
            archive.writestr(_NOTES, json.dumps(notes))
            archive.write(weights, _WEIGHTS)
    _check_file_size(buffer.getbuffer().nbytes)
    return buffer.getvalue()


def _with_scalings(model: keras.Model, scalings: list[Scaling]) -> keras.Model:
    if len(scalings) != len(model.inputs):
        raise ValueError(f"{len(scalings)} scalings for {len(model.inputs)} inputs")
    if all(scaling is None for scaling in scalings):
        return model
    taken = {model.name}

    def unused(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    inputs = [
        keras.Input(tensor.shape[1:], dtype=tensor.dtype, name=unused(tensor.name))
        for tensor in model.inputs
    ]
    scaled = list(inputs)
    for index, scaling in enumerate(scalings):
        if scaling is not None:
            scale, offset = (_shaped(values, inputs[index].shape[1:]) for values in scaling)
            name = unused(f"scale_{inputs[index].name}")
            scaled[index] = keras.layers.Rescaling(scale, offset, name=name)(inputs[index])
    if len(inputs) == 1:
        return keras.Model(inputs[0], model(scaled[0]), name=f"scaled_{model.name}")
    return keras.Model(inputs, model(scaled), name=f"scaled_{model.name}")


def _shaped(values: list[float], shape: tuple[int, ...]) -> Any:
    """The shortest constant that broadcasts to the same values; it is stored as JSON."""
    if len(set(values)) == 1:
        return float(values[0])
    if None in shape or len(values) != math.prod(shape):
        raise ValueError(f"{len(values)} scaling values for an input of shape {shape}")
    return np.asarray(values, dtype=float).reshape(shape).tolist()


def read_keras_file(
    data: bytes, directory: str
) -> tuple[dict[str, Any], keras.Model, dict[str, Any] | None, dict[str, Any] | None]:
    """Returns the architecture, the model, and the file's compile parameters and notes if any."""
    members = _members(data)
    config = _json_object(members, _CONFIG)
    # Only the metadata says that Keras 2 wrote the config, which changes what some names mean.
    metadata = _json_object(members, _METADATA) if _METADATA in members else {}
    architecture = check_architecture({**config, "keras_version": metadata.get("keras_version")})
    shapes = input_shapes(architecture)
    if shapes is None:
        raise MadgpuError(
            "the model in the Keras file was never built, so it has no weights;"
            " start it with keras.Input, train it and save it again",
            BAD_DATA,
        )
    model = build_model(architecture, shapes)
    with tempfile.TemporaryDirectory(dir=directory) as private:
        weights = str(Path(private, _WEIGHTS))
        with explained("cannot read the weights in the Keras file"):
            copy_plain_weights(members[_WEIGHTS], weights)
        with explained("the weights in the Keras file do not fit its architecture"):
            model.load_weights(weights)
    notes = _json_object(members, _NOTES) if _NOTES in members else None
    return architecture, model, _compile_params(config.get("compile_config")), notes


def _check_file_size(size: int) -> None:
    if size > limits.KERAS_FILE_BYTES:
        raise MadgpuError(
            f"the Keras file is larger than {limits.KERAS_FILE_BYTES // 2**20} MB;"
            " use a smaller model, or save it without its optimizer",
            LIMIT_EXCEEDED,
        )


def _members(data: bytes) -> dict[str, bytes]:
    """Reads the archive into memory. No member's name is ever used as a path."""
    _check_file_size(len(data))
    if data.startswith(_HDF5_SIGNATURE):
        raise MadgpuError(
            f"this is a legacy .h5 file or a file of weights, not a .keras file; {_SAVE_AGAIN}",
            NOT_SUPPORTED,
        )
    # zipfile parses the whole directory before it can be asked how long that is.
    if data.count(_ZIP_DIRECTORY_ENTRY) > _MOST_MEMBERS:
        raise MadgpuError(f"the Keras file has too many members; {_SAVE_AGAIN}", LIMIT_EXCEEDED)
    members: dict[str, bytes] = {}
    with (
        explained("this is not a readable .keras file, as model.save('model.keras') writes"),
        zipfile.ZipFile(io.BytesIO(data)) as archive,
    ):
        for member in archive.infolist():
            if member.filename.startswith("assets/") and member.is_dir():
                continue
            _check_member(member, members)
            with archive.open(member) as stream:
                # With a size, a member that lies about its own cannot expand beyond it.
                members[member.filename] = stream.read(member.file_size)
    for name in (_CONFIG, _WEIGHTS):
        if name not in members:
            raise MadgpuError(f"the Keras file has no {name}; {_SAVE_AGAIN}", BAD_DATA)
    return members


def _check_member(member: zipfile.ZipInfo, seen: dict[str, bytes]) -> None:
    name = member.filename
    if name not in _LARGEST_MEMBER or name in seen:
        raise MadgpuError(
            f"the Keras file holds {shown(name)}, but only one each of"
            f" {', '.join(_LARGEST_MEMBER)} is allowed; save a model without assets such as"
            " vocabularies, with model.save('model.keras')",
            NOT_SUPPORTED,
        )
    # zipfile cannot bound the output of the other methods.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        message = f"{name} in the Keras file uses an unsupported compression; {_SAVE_AGAIN}"
        raise MadgpuError(message, NOT_SUPPORTED)
    if member.file_size > _LARGEST_MEMBER[name]:
        raise MadgpuError(
            f"{name} in the Keras file unpacks to {member.file_size:,} bytes, and the limit is"
            f" {_LARGEST_MEMBER[name]:,}; use a smaller model",
            LIMIT_EXCEEDED,
        )


def _json_object(members: dict[str, bytes], name: str) -> dict[str, Any]:
    value = load_json(members[name].decode(errors="replace"), f"the Keras file's {name}")
    if not isinstance(value, dict):
        raise MadgpuError(f"the Keras file's {name} is not a JSON object; {_SAVE_AGAIN}", BAD_DATA)
    return value


def _compile_params(config: Any) -> dict[str, Any] | None:
    """None where the model was not compiled, or with something that is not allowed."""
    if not isinstance(config, dict) or not config:
        return None
    given = {key: config.get(key) for key in ("optimizer", "loss", "metrics", "loss_weights")}
    try:
        optimizer = mapping(given["optimizer"] or {}, "the optimizer")
        if optimizer.get("class_name") == "LossScaleOptimizer":
            # Keras wraps the optimizer of a mixed-precision model, and will do so again.
            wrapper = mapping(optimizer.get("config"), "the optimizer's config")
            given["optimizer"] = wrapper.get("inner_optimizer")
        return check_compile_params(given)
    except MadgpuError:
        return None
