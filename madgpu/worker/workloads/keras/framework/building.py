"""Builds a Keras model from a checked architecture.

Models are wired here rather than by Keras's loader, so that an error names its layer and sizes are
checked on the way. Keras 3.12's loader also retries for ever when a layer raises IndexError.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.common import limits
from madgpu.common.errors import BAD_DATA, LIMIT_EXCEEDED, NOT_SUPPORTED, MadgpuError
from madgpu.model.architecture import graph
from madgpu.model.architecture.naming import with_names
from madgpu.model.architecture.network import MODELS, check_architecture, input_shapes
from madgpu.worker.workloads.keras.framework import custom, private, recurrent
from madgpu.worker.workloads.keras.framework.compiling import make_loss, make_optimizer
from madgpu.worker.workloads.keras.framework.errors import explained

__all__ = [
    "assign_keras2_weights",
    "build_model",
    "make_loss",
    "make_optimizer",
    "refresh_normalization",
]

_MASK_READERS = (
    keras.layers.RNN,
    keras.layers.Bidirectional,
    keras.layers.Attention,
    keras.layers.MultiHeadAttention,
    keras.layers.GlobalAveragePooling1D,
)


def build_model(
    architecture: dict[str, Any], shapes: Sequence[Sequence[int | None]]
) -> keras.Model:
    """`shapes` has each input's shape without the batch axis, for what the JSON leaves open."""
    complete = check_architecture(
        _with_inputs(with_names(check_architecture(architecture)), shapes)
    )
    with explained("cannot build the architecture"):
        parameters = _count_parameters(complete)
        if parameters > limits.PARAMETERS:
            raise MadgpuError(
                f"the architecture has {parameters:,} parameters, and the limit is"
                f" {limits.PARAMETERS:,}; use fewer or smaller layers",
                LIMIT_EXCEEDED,
            )
        model = _make(complete)
    recurrent.restrict_cudnn(model)
    return model


def refresh_normalization(model: keras.Model) -> None:
    """Call this after assigning weights, because a Normalization layer keeps its own copy."""
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def assign_keras2_weights(model: keras.Model, flat: NDArray[Any]) -> None:
    """Assigns all of a Keras 2 model's `get_weights()`, concatenated, as MADlib stores them."""
    layers = _plain_layers(model)
    _check_masks_survive(layers)
    ordered = [w for layer in layers for w in layer.trainable_weights + layer.non_trainable_weights]
    weights = list({id(weight): weight for weight in ordered}.values())
    sizes = [math.prod(weight.shape) for weight in weights]
    if flat.size != sum(sizes):
        raise MadgpuError(
            f"the architecture has {sum(sizes):,} weights, but {flat.size:,} are stored;"
            " check that both come from the same model",
            BAD_DATA,
        )
    for weight, values in zip(weights, np.split(flat.ravel(), np.cumsum(sizes))):
        weight.assign(values.reshape(weight.shape).astype(weight.dtype))
    refresh_normalization(model)


def _plain_layers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        return [plain for child in layer.layers for plain in _plain_layers(child)]
    return [layer]


def _check_masks_survive(layers: list[keras.Layer]) -> None:
    """Keras 3.16 drops a mask after a recurrent layer; Keras 2 and 3.12 pass it on."""
    masked, dropped_by = False, None
    for layer in layers:
        if dropped_by and isinstance(layer, _MASK_READERS):
            raise MadgpuError(
                f'Keras {keras.__version__} drops the mask after layer "{dropped_by}", so layer'
                f' "{layer.name}" would not predict what it did in Keras 2; train the model'
                " again, or install Keras 3.12",
                NOT_SUPPORTED,
            )
        masked |= isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
        keeps_steps = getattr(layer, "return_sequences", isinstance(layer, keras.layers.Wrapper))
        if masked and keeps_steps and not layer.supports_masking:
            dropped_by = layer.name


def _with_inputs(model: dict[str, Any], shapes: Sequence[Sequence[int | None]]) -> dict[str, Any]:
    """Declares the inputs that a freshly checked model leaves open, in place."""
    declared = input_shapes(model)
    expected = 1 if declared is None else len(declared)
    if declared is None or any(None in shape for shape in declared):
        if len(shapes) != expected:
            raise MadgpuError(
                f"the architecture has {expected} input(s), but the features give {len(shapes)};"
                " list one feature column for each input"
            )
        declared = [
            _filled(declared[index], shape) if declared else list(shape)
            for index, shape in enumerate(shapes)
        ]
    layers = model["config"]["layers"]
    if model["class_name"] == "Functional":
        names = [end[0] for end in graph.endpoints(model["config"]["input_layers"], "inputs")]
        inputs = {names.index(layer["name"]): layer for layer in layers if layer["name"] in names}
    else:
        if expected > 1:
            raise MadgpuError("a Sequential model takes one input; use a Functional model")
        if layers[0]["class_name"] != "InputLayer":
            layers.insert(0, {"class_name": "InputLayer", "config": {}})
        inputs = {0: layers[0]}
    for index, layer in inputs.items():
        layer["config"]["batch_shape"] = [None, *declared[index]]
    return model


def _filled(declared: list[int | None], given: Sequence[int | None]) -> list[int | None]:
    if None not in declared:
        return declared
    if len(given) != len(declared) or any(
        size not in (None, actual) for size, actual in zip(declared, given)
    ):
        raise MadgpuError(
            f"the architecture takes rows of shape {declared}, but the features have shape"
            f" {list(given)}; change one to fit the other"
        )
    return list(given)


def _count_parameters(architecture: dict[str, Any]) -> int:
    """Builds the model with variables that have a shape but no memory."""
    # Initializers draw their seeds from `random`, and this trial build must not change them.
    random_state = random.getstate()
    try:
        with private.variables_without_memory():
            return sum(math.prod(weight.shape) for weight in _make(architecture).weights)
    finally:
        random.setstate(random_state)


def _make(serialized: dict[str, Any]) -> Any:
    class_name, config = serialized["class_name"], serialized["config"]
    if class_name in MODELS:
        model = _sequential(config) if class_name == "Sequential" else _functional(config)
        if not config.get("trainable", True):
            model.trainable = False
        return model
    with explained(f"cannot make {_described(serialized)}"):
        if class_name == "TimeDistributed":
            return keras.layers.TimeDistributed(**{**config, "layer": _make(config["layer"])})
        # Keras changes the config as it reads it, so it is given a copy.
        return keras.saving.deserialize_keras_object(custom.for_keras(serialized), safe_mode=True)


def _described(serialized: dict[str, Any]) -> str:
    name = serialized["config"].get("name")
    return f"{serialized['class_name']} layer" + (f' "{name}"' if name else "")


def _sequential(config: dict[str, Any]) -> keras.Model:
    layers = [_make(layer) for layer in config["layers"]]
    if isinstance(layers[0], keras.layers.InputLayer):
        tensor = layers[0].output
        for layer, serialized in zip(layers[1:], config["layers"][1:]):
            tensor = _call(layer, serialized, [tensor], {})
    return keras.Sequential(layers, name=config.get("name"))


def _functional(config: dict[str, Any]) -> keras.Model:
    serialized = {layer["name"]: layer for layer in config["layers"]}
    layers = {name: _make(layer) for name, layer in serialized.items()}
    results: dict[tuple[str, int], list[Any]] = {}

    def tensor(name: str, call: int, index: int) -> Any:
        if index >= len(results[name, call]):
            raise MadgpuError(
                f'the architecture reads output {index} of layer "{name}", which has'
                f" {len(results[name, call])}; export it again with model.to_json()"
            )
        return results[name, call][index]

    def operand(value: Any) -> Any:
        if isinstance(value, list):
            return [operand(item) for item in value]
        if isinstance(value, dict) and value["class_name"] == graph.TENSOR:
            return tensor(*value["config"]["keras_history"])
        return keras.saving.deserialize_keras_object(value, safe_mode=True)

    for name, number in graph.call_order(config):
        if serialized[name]["class_name"] == "InputLayer":
            results[name, number] = [layers[name].output]
            continue
        call = serialized[name]["inbound_nodes"][number]
        keywords = {key: operand(value) for key, value in call["kwargs"].items()}
        result = _call(layers[name], serialized[name], operand(call["args"]), keywords)
        results[name, number] = keras.tree.flatten(result)
    inputs = [tensor(*end) for end in graph.endpoints(config["input_layers"], "input_layers")]
    outputs = [tensor(*end) for end in graph.outputs(config)]
    return keras.Model(_unwrapped(inputs), _unwrapped(outputs), name=config["name"])


def _unwrapped(items: Any) -> Any:
    return items[0] if isinstance(items, list) and len(items) == 1 else items


def _call(
    layer: Any, serialized: dict[str, Any], arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    if isinstance(layer, keras.Model):
        arguments = [_unwrapped(argument) for argument in arguments]
    with explained(f"{_described(serialized)} does not fit its input"):
        result = layer(*arguments, **keywords)
    for output in keras.tree.flatten(result):
        shape = list(output.shape[1:])
        values = math.prod(size for size in shape if size is not None)
        if values <= 0:
            raise MadgpuError(
                f"{_described(serialized)} leaves nothing of its input (shape {shape});"
                " use a larger input, or less pooling and cropping"
            )
        if values > limits.PARAMETERS:
            raise MadgpuError(
                f"{_described(serialized)} puts out {values:,} values a row, and the limit is"
                f" {limits.PARAMETERS:,}; use fewer or smaller layers",
                LIMIT_EXCEEDED,
            )
    return result
