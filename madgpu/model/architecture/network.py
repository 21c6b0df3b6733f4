"""Turns untrusted Keras JSON into a clean Keras 3 architecture, and reads facts from one.

The result is written afresh from the allow-lists, so nothing unchecked can reach Keras.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, NOT_SUPPORTED, MadgpuError
from madgpu.common.options import load_json
from madgpu.model.allow_lists import packages, unsupported
from madgpu.model.allow_lists.signatures import (
    check_depth,
    choice,
    is_integer,
    mapping,
    sequence,
    shown,
    signature,
)
from madgpu.model.architecture import allowed_layers as allowed
from madgpu.model.architecture import graph, keras2
from madgpu.model.architecture.layer_arguments import (
    check_argument,
    class_of,
    in_effect,
    keras_object,
    layer_name,
    tensor_dtype,
)

MODELS = ("Sequential", "Functional")

_INPUT = signature("name dtype shape input_shape batch_shape batch_input_shape batch_size")
_INPUT_RANK = 16


def parse_architecture(text: str) -> dict[str, Any]:
    if len(text.encode(errors="replace")) > limits.ARCHITECTURE_BYTES:
        raise MadgpuError(
            f"the architecture is larger than {limits.ARCHITECTURE_BYTES // 2**20} MB;"
            " pass model.to_json(), without weights",
            LIMIT_EXCEEDED,
        )
    return check_architecture(load_json(text, "the architecture"))


def check_architecture(config: Any) -> dict[str, Any]:
    """Returns clean Keras 3 JSON, which passes this check unchanged."""
    check_depth(config, limits.ARCHITECTURE_DEPTH, "the architecture")
    if isinstance(config, list):
        config = {"class_name": "Sequential", "config": config}
    model = mapping(config, "the architecture")
    class_name = class_of(model, "the architecture")
    if class_name not in (*MODELS, "Model"):
        raise MadgpuError(
            f"the architecture must be a Sequential or Functional model, not {shown(class_name)};"
            " a subclassed model is code, so rewrite it with the functional API",
            NOT_SUPPORTED,
        )
    checked = _Checker(keras2.wrote(model)).layer(model)
    _keep_keys(model, checked)
    # Conversion can add levels, and the result must pass again.
    check_depth(checked, limits.ARCHITECTURE_DEPTH, "the architecture")
    return checked


def _keep_keys(given: dict[str, Any], checked: dict[str, Any]) -> None:
    """Restores the dictionary keys of the outermost model's inputs and outputs in `checked`.

    They are kept because columns can be matched to them by name.
    """
    for key in ("input_layers", "output_layers") if checked["class_name"] == "Functional" else ():
        keyed, endpoints = given["config"][key], graph.endpoints(checked["config"][key], key)
        if isinstance(keyed, dict) and len(keyed) == len(endpoints):
            checked["config"][key] = dict(zip(sorted(keyed), endpoints))


class _Checker:
    def __init__(self, from_keras2: bool) -> None:
        self._from_keras2 = from_keras2
        self._layer_count = 0

    def layer(self, value: Any, may_be_input: bool = False) -> dict[str, Any]:
        self._count(1)
        serialized = mapping(value, "a layer")
        if custom := _custom_layer(serialized):
            return self._custom(custom, mapping(serialized.get("config", {}), "a layer's config"))
        class_name = class_of(serialized, "a layer")
        class_name = allowed.LAYER_ALIASES.get(class_name, class_name)
        config = serialized.get("config", {})
        if class_name == "Sequential" and isinstance(config, list):
            config = {"layers": config}
        config = mapping(config, f"the config of {shown(class_name)}")
        if class_name == "Sequential":
            return self._sequential(config)
        if class_name == "Functional":
            return self._functional(config)
        if class_name != "InputLayer":
            return self._plain_layer(class_name, config)
        if not may_be_input:
            raise MadgpuError("an InputLayer can only start a model; move or remove it")
        return _input_layer(config)

    def _custom(self, custom: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
        where = f"{shown(custom['class_name'])} layer"

        def argument(key: str, value: Any) -> Any:
            def nested(serialized: dict[str, Any]) -> Any:
                kind = str(serialized.get("module")).rpartition(".")[2].removesuffix("s")
                if kind in allowed.WEIGHT_HELPERS:
                    return check_argument(kind, serialized, where)
                return self.layer(serialized)

            if key in allowed.COMMON_ARGUMENTS:
                return check_argument(key, value, where)
            return packages.plain(value, f'"{key}" of {where}', nested)

        return {**custom, "config": {key: argument(key, value) for key, value in config.items()}}

    def _count(self, layers: int) -> None:
        self._layer_count += layers
        if self._layer_count > limits.LAYERS:
            raise MadgpuError(
                f"the architecture has more than {limits.LAYERS} layers, counting every use of a"
                " shared one; use a smaller model",
                LIMIT_EXCEEDED,
            )

    def _plain_layer(self, class_name: str, config: dict[str, Any]) -> dict[str, Any]:
        class_name, config = keras2.upgrade_layer(class_name, config, self._from_keras2)
        if class_name not in allowed.LAYERS:
            remedy = unsupported.remedy(class_name, unsupported.LAYERS, allowed.LAYERS)
            message = f"the layer class {shown(class_name)} is not allowed{remedy}"
            raise MadgpuError(message, NOT_SUPPORTED)
        where = f"{class_name} layer" + (f" {shown(config['name'])}" if "name" in config else "")
        config = in_effect(config)
        if "stateful" in config:
            message = f"{where} is stateful, but a table's rows have no order; set stateful=False"
            raise MadgpuError(message, NOT_SUPPORTED)
        allowed.LAYERS[class_name].check(config, where, also=allowed.COMMON_ARGUMENTS)
        if class_name == "Rescaling":
            config.setdefault("offset", 0.0)  # Keras needs it to load a Rescaling layer.
        checked = {
            key: self.layer(value)
            if (class_name, key) == ("TimeDistributed", "layer")
            else self._argument(key, value, where)
            for key, value in config.items()
        }
        return keras_object(allowed.MODULES.get(class_name, "keras.layers"), class_name, checked)

    def _argument(self, key: str, value: Any, where: str) -> Any:
        what = f'"{key}" of {where}'
        if key in ("layers", "cells"):
            return [self._inner_layer(key, item, what) for item in sequence(value, what)]
        is_object = isinstance(value, dict) and value.get("class_name") != "function"
        if key in ("layer", "cell") or (key in allowed.INNER_LAYERS and is_object):
            return self._inner_layer(key, value, what)
        return check_argument(key, value, where)

    def _inner_layer(self, key: str, value: Any, what: str) -> dict[str, Any]:
        layer = self.layer(value)
        if "package" not in layer:
            choice(layer["class_name"], allowed.INNER_LAYERS[key], what)
        return layer

    def _sequential(self, config: dict[str, Any]) -> dict[str, Any]:
        given = _layer_list(config)
        if given[0].get("class_name") not in ("InputLayer", "Input"):
            implied = keras2.declared_input(given[0])
            given = [implied, *given] if implied else given
        layers = [self.layer(item, may_be_input=not index) for index, item in enumerate(given)]
        if layers[-1]["class_name"] == "InputLayer":
            raise MadgpuError("the model has only an input; add a layer")
        _check_unique([layer["config"].get("name") for layer in layers])
        model = keras_object("keras", "Sequential", {**_model_settings(config), "layers": layers})
        if layers[0]["class_name"] == "InputLayer":
            model["build_config"] = {"input_shape": list(layers[0]["config"]["batch_shape"])}
        return model

    def _functional(self, config: dict[str, Any]) -> dict[str, Any]:
        given = _layer_list(config)
        ends = {
            key: graph.endpoints(config.get(key), f'"{key}" of a Functional model')
            for key in ("input_layers", "output_layers")
        }
        keras2.upgrade_graph(given, ends["output_layers"])
        layers = [self._graph_layer(item) for item in given]
        _check_unique([layer["name"] for layer in layers])
        checked = {"name": "functional", **_model_settings(config), "layers": layers}
        for key, endpoints in ends.items():
            if not 0 < len(endpoints) <= limits.LAYERS:
                raise MadgpuError(f'"{key}" must name between 1 and {limits.LAYERS} layers')
            named = [[layer_name(name), call, index] for name, call, index in endpoints]
            checked[key] = named[0] if len(named) == 1 else named
        inputs = [[layer["name"], 0, 0] for layer in layers if layer["class_name"] == "InputLayer"]
        if sorted(inputs) != sorted(graph.endpoints(checked["input_layers"], "input_layers")):
            raise MadgpuError('"input_layers" must name each InputLayer of the model once')
        graph.call_order(checked)
        return keras_object("keras.src.models.functional", "Functional", checked)

    def _graph_layer(self, serialized: dict[str, Any]) -> dict[str, Any]:
        name = layer_name(serialized.get("name"))
        where = f'layer "{name}"'
        count_before = self._layer_count
        # The module is read only to tell an operation, such as Add, from the layer of the same
        # name. It is never passed on to Keras.
        module = serialized.get("module")
        if isinstance(module, str) and module.startswith(("keras.src.ops", "keras.src.activ")):
            self._count(1)
            layer = _operation(serialized, where)
        else:
            layer = self.layer(serialized, may_be_input=True)
        calls = serialized["inbound_nodes"]
        if calls and layer["class_name"] == "InputLayer":
            raise MadgpuError(f"{where} is an input, so its inbound_nodes must be empty")
        # Every further call of a layer counts towards the limit too. Otherwise shared models inside
        # shared models could multiply the work without bound.
        self._count((self._layer_count - count_before) * max(len(calls) - 1, 0))
        layer["config"]["name"] = name
        if layer["class_name"] == "Functional":
            calls = [graph.in_input_order(call, serialized["config"]) for call in calls]
        calls = [graph.check_call(call, where) for call in calls]
        return {**layer, "name": name, "inbound_nodes": calls}


def _custom_layer(serialized: dict[str, Any]) -> dict[str, Any] | None:
    name = serialized.get("class_name")
    own = (*MODELS, "InputLayer", *allowed.LAYER_ALIASES, *allowed.LAYERS)
    by_hand = isinstance(name, str) and name not in own and "module" not in serialized
    found = packages.find_serialized(serialized, ["layer"])
    return found or (packages.find(str(name), ["layer"]) if by_hand else None)


def _layer_list(config: dict[str, Any]) -> list[dict[str, Any]]:
    layers = sequence(config.get("layers"), 'the "layers" of a model')
    if not layers:
        raise MadgpuError("the model has no layers; add at least one")
    # Keeping one layer more than the limit is enough for `_count` to refuse the model.
    return [mapping(layer, "a layer") for layer in layers[: limits.LAYERS + 1]]


def _model_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if config.get("name") is not None:
        settings["name"] = layer_name(config["name"])
    # Passing trainable=True on to Keras would unfreeze the model's frozen layers.
    if config.get("trainable") is False:
        settings["trainable"] = False
    return settings


def _check_unique(names: list[str | None]) -> None:
    for name, count in Counter(names).items():
        if name is not None and count > 1:
            raise MadgpuError(f'{count} layers are named "{name}"; give each its own name')


def _input_layer(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in in_effect(config).items() if value is not None}
    _INPUT.check(config, "an InputLayer")
    what = "the shape of an InputLayer"
    batch_shape = config.get("batch_shape", config.get("batch_input_shape"))
    if batch_shape is None:
        shape = sequence(config.get("shape", config.get("input_shape")), what)
    else:
        shape = sequence(batch_shape, what)[1:]
    sizes = [size for size in shape if size is not None]
    if len(shape) > _INPUT_RANK or not all(is_integer(size) and size > 0 for size in sizes):
        raise MadgpuError(
            f"{what} must be up to {_INPUT_RANK} positive integers or nulls, not {shown(shape)}"
        )
    if math.prod(sizes) > limits.ROW_VALUES:
        raise MadgpuError(
            f"an input of shape {shape} has more than {limits.ROW_VALUES} values a row;"
            " use a smaller one",
            LIMIT_EXCEEDED,
        )
    checked = {
        "batch_shape": [None, *shape],
        "dtype": tensor_dtype(config.get("dtype"), "the dtype of an InputLayer"),
    }
    if "name" in config:
        checked["name"] = layer_name(config["name"])
    return keras_object("keras.layers", "InputLayer", checked)


def _operation(serialized: dict[str, Any], where: str) -> dict[str, Any]:
    class_name = class_of(serialized, where)
    for module, operations in allowed.OPERATIONS.items():
        if class_name in operations:
            config = mapping(serialized.get("config", {}), f"the config of {where}")
            config.pop("name", None)
            operations[class_name].check(config, where)
            checked = {
                key: tensor_dtype(value, f"the dtype of {where}")
                if key == "dtype"
                else check_argument(key, value, where)
                for key, value in config.items()
            }
            return keras_object(module, class_name, checked)
    raise MadgpuError(
        f"the operation {shown(class_name)} in {where} is not allowed; use a Keras layer instead",
        NOT_SUPPORTED,
    )


def input_shapes(architecture: dict[str, Any]) -> list[list[int | None]] | None:
    """Each input's shape without the batch axis; None if a Sequential model declares none."""
    config = architecture["config"]
    if architecture["class_name"] == "Functional":
        layers = {layer["name"]: layer for layer in config["layers"]}
        inputs = graph.endpoints(config["input_layers"], "input_layers")
        return [layers[name]["config"]["batch_shape"][1:] for name, _, _ in inputs]
    first = config["layers"][0]
    if first["class_name"] == "InputLayer":
        return [first["config"]["batch_shape"][1:]]
    return input_shapes(first) if first["class_name"] in MODELS else None
