"""Checks the values of a layer's arguments, other than the layers nested in it."""

from __future__ import annotations

import re
from typing import Any

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError, suggestion
from madgpu.model.allow_lists import packages
from madgpu.model.allow_lists.signatures import (
    choice,
    find_name,
    is_integer,
    is_number,
    mapping,
    shown,
)
from madgpu.model.architecture import allowed_layers as allowed

_NAME_LENGTH = 500
_FOREIGN_LETTER = re.compile(r"[^A-Za-z0-9_-]")
_SUBSCRIPTS = re.compile(r"[A-Za-z.,>-]{1,100}")
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow", "builtins")


def keras_object(module: str, class_name: str, config: dict[str, Any]) -> dict[str, Any]:
    return {"module": module, "class_name": class_name, "config": config, "registered_name": None}


def class_of(serialized: dict[str, Any], what: str) -> str:
    """Returns a serialized object's class name. Refuses a custom class, whatever its name is."""
    class_name = serialized.get("class_name")
    if not isinstance(class_name, str):
        raise MadgpuError(f'{what} needs a "class_name", as in the result of model.to_json()')
    module, registered = serialized.get("module"), serialized.get("registered_name")
    if (isinstance(module, str) and module.partition(".")[0] not in _KERAS_PACKAGES) or (
        ">" in f"{class_name}{registered if isinstance(registered, str) else ''}"
    ):
        raise MadgpuError(
            f"{what} uses the custom class {shown(class_name)}, which is not allowed; "
            + packages.REMEDY,
            NOT_SUPPORTED,
        )
    return class_name


def layer_name(value: Any) -> str:
    """Returns the name in a spelling that every backend accepts.

    Keras 2 allowed slashes in names, and PyTorch refuses dots.
    """
    if isinstance(value, str) and 0 < len(value) <= _NAME_LENGTH:
        name = _FOREIGN_LETTER.sub(lambda match: _spell(match.group()), value)
        name = name if name[0].isalnum() else f"n{name}"
        if len(name) <= _NAME_LENGTH:
            return name
    raise MadgpuError(f"a layer's name must be short text, not {shown(value)}")


def _spell(letter: str) -> str:
    return "_" if letter.isascii() else f"u{ord(letter):x}"


def in_effect(config: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the arguments that have no effect on the result."""
    return {
        key: value
        for key, value in config.items()
        if key not in allowed.IGNORED_ARGUMENTS
        and not (key in allowed.OFF_BY_DEFAULT and (value is None or value is False))
    }


def check_argument(key: str, value: Any, where: str) -> Any:
    what = f'"{key}" of {where}'
    kind = key.rpartition("_")[2]
    if key in allowed.SIZES:
        if not is_integer(value) or value < 1:
            raise MadgpuError(f"{what} must be a positive integer, not {shown(value)}")
        return value
    if value is None:
        return None
    if key == "name":
        return layer_name(value)
    if key == "dtype":
        return _dtype_policy(value, what)
    if kind == "activation":
        return _activation(value, what)
    if kind in allowed.WEIGHT_HELPERS:
        return _weight_helper(kind, value, what)
    if isinstance(value, str) and key in allowed.CHOICES:
        return choice(value.lower(), allowed.CHOICES[key], what)
    if isinstance(value, str) and key in ("equation", "bias_axes") and _SUBSCRIPTS.fullmatch(value):
        return value
    return numbers(value, what)


def numbers(value: Any, what: str) -> Any:
    """Returns a number, a boolean, a null or nested lists of them, and refuses anything else."""
    if value is None or isinstance(value, bool) or is_number(value):
        return value
    if isinstance(value, (list, tuple)):
        return [numbers(item, what) for item in value]
    if isinstance(value, dict):
        wrapper, content = value.get("class_name"), value.get("config")
        if wrapper in ("__tensor__", "__numpy__", "__tuple__"):
            wrapped = content.get("value") if isinstance(content, dict) else content
            return numbers(value.get("items", wrapped), what)
    raise MadgpuError(
        f"{what} must be a finite number, a boolean or a list of them, not {shown(value)}"
    )


def tensor_dtype(value: Any, what: str) -> str:
    # Features reach a model with at most the precision of float32.
    if value is None or value == "float64":
        return "float32"
    return choice(value, allowed.TENSOR_DTYPES, what)


def _dtype_policy(value: Any, what: str) -> str:
    if isinstance(value, dict):
        choice(class_of(value, what), ("DTypePolicy", "FloatDTypePolicy", "Policy"), what)
        value = mapping(value.get("config"), what).get("name")
    if value not in allowed.DTYPE_POLICIES:
        raise MadgpuError(
            f"{what} cannot be {shown(value)}; use one of {', '.join(allowed.DTYPE_POLICIES)}",
            NOT_SUPPORTED,
        )
    return str(value)


def _activation(value: Any, what: str) -> str:
    if isinstance(value, dict) and class_of(value, what) == "function":
        value = value.get("config")
    return choice(value, allowed.ACTIVATIONS, what)


def _weight_helper(kind: str, value: Any, what: str) -> dict[str, Any]:
    serialized = {"class_name": value} if isinstance(value, str) else mapping(value, what)
    spelling, classes = class_of(serialized, what), allowed.WEIGHT_HELPERS[kind]
    class_name = find_name(spelling, classes, allowed.WEIGHT_HELPER_ALIASES)
    if class_name is None or class_name not in classes:
        raise MadgpuError(f"{what} cannot be {shown(spelling)}{suggestion(spelling, classes)}")
    config = in_effect(mapping(serialized.get("config", {}), what))
    config.pop("dtype", None)  # TensorFlow 1 wrote this argument.
    where = f"{class_name} in {what}"
    classes[class_name].check(config, where)
    checked = {key: check_argument(key, item, where) for key, item in config.items()}
    return keras_object(f"keras.{kind}s", class_name, checked)
