"""Writes `.keras` files that stock Keras loads, and reads untrusted ones."""

from __future__ import annotations

import io
import json
import math
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Optional

import keras
import numpy as np

from madgpu.common import limits
from madgpu.common.errors import BAD_DATA, LIMIT_EXCEEDED, NOT_SUPPORTED, MadgpuError
from madgpu.common.options import load_json
from madgpu.model.allow_lists import packages
from madgpu.model.allow_lists.signatures import shown
from madgpu.model.architecture.network import check_architecture, input_shapes
from madgpu.model.compile.outputs import from_keras
from madgpu.model.compile.params import check_compile_params
from madgpu.worker.workloads.keras.framework.building import build_model
from madgpu.worker.workloads.keras.framework.errors import explained
from madgpu.worker.workloads.keras.framework.steps import flatten, unwrap
from madgpu.worker.workloads.keras.framework.weights_file import (
    copy_plain_weights,
    has_trained_optimizer,
)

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
_MOST_METRICS = 100
_ZIP_DIRECTORY_ENTRY = b"PK\x01\x02"
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SAVE_AGAIN = "load it in Keras and save it with model.save('model.keras')"


def write_keras_file(model: keras.Model, notes: dict[str, Any], directory: str) -> bytes:
    config = keras.saving.serialize_keras_object(model)
    buffer = io.BytesIO()
    # Keras's own save would also use the system's temporary directory.
    with tempfile.TemporaryDirectory(dir=directory) as private:
        weights = Path(private, _WEIGHTS)
        model.save_weights(weights)
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(_METADATA, json.dumps({"keras_version": keras.__version__}))
            archive.writestr(_CONFIG, json.dumps(config))
            archive.writestr(_NOTES, json.dumps(notes))
            archive.write(weights, _WEIGHTS)
    _check_file_size(buffer.getbuffer().nbytes)
    return buffer.getvalue()


def with_scalings(
    model: keras.Model, before: list[Scaling], after: list[Scaling], order: list[int]
) -> keras.Model:
    """Wraps the model, so that each input and each output becomes x * scale + offset.

    A scaling lists its values flattened. The new model takes the inputs in the given `order`.
    """
    if not any([*before, *after]) and order == sorted(order):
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

    def rescaled(tensor: Any, scaling: Scaling, name: str) -> Any:
        if scaling is None:
            return tensor
        scale, offset = (_shaped(values, tensor.shape[1:]) for values in scaling)
        return keras.layers.Rescaling(scale, offset, name=unused(name))(tensor)

    scaled = [rescaled(x, scaling, f"scale_{x.name}") for x, scaling in zip(inputs, before)]
    results = zip(flatten(model(unwrap(scaled))), after)
    outputs = [rescaled(y, scaling, "in_label_units") for y, scaling in results]
    ordered = [inputs[index] for index in order]
    return keras.Model(unwrap(ordered), unwrap(outputs), name=f"scaled_{model.name}")


def _shaped(values: list[float], shape: tuple[int, ...]) -> Any:
    """Returns the shortest constant that broadcasts to these values, since it is stored as JSON."""
    if len(set(values)) == 1:
        return float(values[0])
    if None in shape or len(values) != math.prod(shape):
        raise ValueError(f"{len(values)} scaling values for an input of shape {shape}")
    return np.asarray(values, dtype=float).reshape(shape).tolist()


class KerasFile(NamedTuple):
    architecture: dict[str, Any]
    model: keras.Model
    # These are None if the file does not have them.
    compile_params: dict[str, Any] | None
    notes: dict[str, Any] | None
    # Describes the parts of the file that madgpu does not keep.
    dropped: list[str]


def read_keras_file(data: bytes, directory: str) -> KerasFile:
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
        compiled, dropped = _compile_params(config.get("compile_config"))
        if compiled and has_trained_optimizer(weights):
            dropped.append("the optimizer's state: a warm start begins without it")
    notes = _json_object(members, _NOTES) if _NOTES in members else None
    return KerasFile(architecture, model, compiled, notes, dropped)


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
    # Count the entries first, because zipfile parses the whole directory when it opens a file.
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
                # The size argument stops a member from expanding beyond the size that it declares.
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


def _compile_params(config: Any) -> tuple[dict[str, Any] | None, list[str]]:
    """Returns the compile parameters that madgpu accepts, and the reason for each that it drops."""
    if not isinstance(config, dict) or not config:
        return None, []
    kept: dict[str, Any] = {}
    dropped = []

    def accepted(key: str, value: Any, what: str) -> bool:
        try:
            packages.require(check_compile_params({**kept, key: value}))
        except MadgpuError as error:
            dropped.append(f"{what}: {error}")
            return False
        kept[key] = value
        return True

    for key, value in from_keras(config).items():
        if key == "metrics" and isinstance(value, list):
            for metric in value[:_MOST_METRICS]:
                accepted(key, [*kept.get(key, []), metric], "a metric")
        else:
            accepted(key, value, f"its {key}")
    return check_compile_params(kept), dropped
