"""Rewrites the pieces of Keras 2 JSON that Keras 3 spells or understands differently.

The results are still untrusted: the architecture check reads them like any other input.
"""

from __future__ import annotations

from typing import Any

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.model.allow_lists.signatures import is_integer, mapping, sequence, shown

# Keras 2 wrote these arguments. They do not change the result, and Keras 3 refuses them.
_UNUSED_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
_UNUSED = {
    "Embedding": ("input_length",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "AdditiveAttention": ("score_mode",),
    **{f"SpatialDropout{rank}D": ("trainable",) for rank in "123"},
    **{f"Conv{rank}DTranspose": ("groups",) for rank in "123"},
    **{f"DepthwiseConv{rank}D": _UNUSED_KERNEL for rank in "12"},
    **{f"SeparableConv{rank}D": _UNUSED_KERNEL for rank in "12"},
}

# Keras 2's hard_sigmoid is clip(0.2 x + 0.5, 0, 1). Keras 3 changed the slope to 1/6.
_HARD_SIGMOID = {
    "class_name": "Pipeline",
    "config": {
        "layers": [
            {"class_name": "Rescaling", "config": {"scale": 0.2, "offset": 0.5}},
            {"class_name": "ReLU", "config": {"max_value": 1.0}},
        ]
    },
}

_RECURRENT = ("RNN", "SimpleRNN", "GRU", "LSTM", "Bidirectional", "ConvLSTM2D")

_ARITHMETIC = {
    "__operators__.add": "Add",
    "math.add": "Add",
    "math.subtract": "Subtract",
    "math.multiply": "Multiply",
    "math.truediv": "TrueDivide",
}


def wrote(model: dict[str, Any]) -> bool:
    """Whether Keras 2 wrote this model, which decides what some names and defaults mean."""
    version = model.get("keras_version")
    if isinstance(version, str):
        return version.startswith("2.")
    return isinstance(model.get("config"), list)


def declared_input(layer: dict[str, Any]) -> dict[str, Any] | None:
    """The InputLayer that the first layer of a Sequential model implies, if it gives a shape."""
    config = mapping(layer.get("config", {}), "a layer's config")
    if config.get("batch_input_shape") is not None:
        shape = {"batch_shape": config["batch_input_shape"]}
    elif config.get("input_shape") is not None:
        shape = {"shape": config["input_shape"]}
    elif layer.get("class_name") == "Dense" and config.get("input_dim") is not None:
        shape = {"shape": [config["input_dim"]]}
    else:
        return None
    return {"class_name": "InputLayer", "config": shape}


def upgrade_layer(
    class_name: str, config: dict[str, Any], from_keras2: bool
) -> tuple[str, dict[str, Any]]:
    unused = ("batch_input_shape", "input_shape", *_UNUSED.get(class_name, ()))
    config = {key: value for key, value in config.items() if key not in unused}
    if class_name == "Dense":
        config.pop("input_dim", None)
    elif class_name == "LeakyReLU" and "alpha" in config:
        config["negative_slope"] = config.pop("alpha")
    elif class_name == "ThresholdedReLU":
        class_name, config["threshold"] = "ReLU", config.pop("theta", 1.0)
    elif class_name == "BatchNormalization":
        axis = config.get("axis")
        if isinstance(axis, list) and len(axis) == 1:
            config["axis"] = axis[0]
    if from_keras2:
        if class_name in ("GRU", "GRUCell"):
            config.setdefault("reset_after", False)
        for key in ("activation", "recurrent_activation"):
            if config.get(key) == "hard_sigmoid":
                config[key] = _HARD_SIGMOID
        # Keras 2 gave a layer that reads integers, such as Embedding, the dtype of its input.
        if config.get("dtype") in ("int32", "int64"):
            del config["dtype"]
    return class_name, config


def upgrade_graph(layers: list[dict[str, Any]], outputs: list[list[Any]]) -> None:
    """Rewrites list-style calls in place. A graph in Keras 3's style is left as it is."""
    references: list[list[Any]] = []
    for layer in layers:
        calls = sequence(layer.get("inbound_nodes", []), "inbound_nodes")
        if layer.get("class_name") == "TFOpLambda":
            layer.update(_arithmetic(layer, calls, references))
        else:
            layer["inbound_nodes"] = [
                call
                if isinstance(call, dict) and "args" in call
                else _call(call, references, recurrent=layer.get("class_name") in _RECURRENT)
                for call in calls
            ]
    if references:
        _renumber_model_calls(layers, references, outputs)


def _is_reference(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and is_integer(value[1])
    )


def _tensors(value: Any, references: list[list[Any]], keywords: dict[str, Any]) -> Any:
    """Converts `[layer, call, output, keywords]` wherever it occurs, collecting the keywords."""
    if _is_reference(value):
        if len(value) == 4:
            keywords.update(mapping(value[3], "the keyword arguments of a call"))
        if value[0] == "_CONSTANT_VALUE":
            return value[2]
        references.append(value[:3])
        return {"class_name": "__keras_tensor__", "config": {"keras_history": references[-1]}}
    if isinstance(value, list):
        return [_tensors(item, references, keywords) for item in value]
    if isinstance(value, dict):
        return {key: _tensors(item, references, keywords) for key, item in value.items()}
    return value


def _call(call: Any, references: list[list[Any]], recurrent: bool = False) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    inputs = _tensors(call, references, keywords)
    if isinstance(inputs, list) and len(inputs) == 1:
        inputs = inputs[0]
    keywords = _tensors(keywords, references, {})
    if recurrent and isinstance(inputs, list) and inputs:
        # Keras 2 lists the initial state among the inputs.
        inputs, keywords["initial_state"] = inputs[0], inputs[1:]
    return {"args": [inputs], "kwargs": keywords}


def _arithmetic(
    layer: dict[str, Any], calls: list[Any], references: list[list[Any]]
) -> dict[str, Any]:
    function = mapping(layer.get("config"), "a layer's config").get("function")
    if not isinstance(function, str) or function not in _ARITHMETIC:
        raise MadgpuError(
            f"the TensorFlow function {shown(function)} is not allowed in an architecture;"
            " use a Keras layer instead",
            NOT_SUPPORTED,
        )
    converted = [_call(call, references) for call in calls]
    return {
        "module": "keras.src.ops.numpy",
        "class_name": _ARITHMETIC[function],
        "registered_name": None,
        "config": {},
        "inbound_nodes": [{"args": [*call["args"], call["kwargs"].get("y")]} for call in converted],
    }


def _renumber_model_calls(
    layers: list[dict[str, Any]], references: list[list[Any]], outputs: list[list[Any]]
) -> None:
    """Keras 2 counts a nested model's calls from 0 or 1, by release and by how it was built.

    Keras 3 counts from 0, except that `output_layers` counts a Functional model's from 1.
    """
    uses: dict[str, list[list[Any]]] = {}
    for reference in references + outputs:
        uses.setdefault(reference[0], []).append(reference)
    functional = set()
    for layer in layers:
        name, class_name = layer.get("name"), layer.get("class_name")
        if isinstance(name, str) and class_name in ("Sequential", "Functional", "Model"):
            own = uses.pop(name, [])
            first = min((reference[1] for reference in own), default=0)
            for reference in own:
                reference[1] -= min(first, 1)
            if class_name != "Sequential":
                functional.add(name)
    for reference in outputs:
        reference[1] += reference[0] in functional
