"""Has tf2onnx convert what Keras traces on TensorFlow, and checks the result against Keras."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.protocol import Header
from madgpu.worker.workloads.keras import onnx_runtime
from madgpu.worker.workloads.keras.data.batches import Ids
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.framework import building, onnx_operations  # noqa: F401
from madgpu.worker.workloads.keras.framework.errors import explained
from madgpu.worker.workloads.keras.framework.steps import flatten, unwrap
from madgpu.worker.workloads.keras.predictor import Forward

_OPSET = 18
_TOLERANCE = 1e-5
_REFUSAL = "ONNX cannot express this network"


def _outputs(model: keras.Model, inputs: Sequence[Any]) -> list[Any]:
    return [tf.cast(each, tf.float32) for each in flatten(model(unwrap(inputs), training=False))]


def _inputs(shapes: Sequence[Sequence[int]], rows: int | None) -> list[tf.TensorSpec]:
    return [tf.TensorSpec([rows, *shape], name=f"input_{n}") for n, shape in enumerate(shapes, 1)]


def keras_forward(model: keras.Model, shapes: list[list[int]]) -> Forward:
    """Returns a function that predicts one row, with the weights that the model has now."""
    traced = tf.function(lambda *inputs: _outputs(model, inputs))
    concrete = traced.get_concrete_function(*_inputs(shapes, 1))
    return lambda inputs: [each.numpy() for each in concrete(*map(tf.constant, inputs))]


def _converted(function: Callable[..., Any], inputs: list[tf.TensorSpec]) -> Any:
    @tf.function  # type: ignore[untyped-decorator]
    def inlined(*tensors: Any) -> Any:
        # Keras puts a grouped convolution in a function of its own, which tf2onnx cannot enter.
        tf.config.run_functions_eagerly(True)
        try:
            return function(*tensors)
        finally:
            tf.config.run_functions_eagerly(False)

    with explained(_REFUSAL):
        converted = tf2onnx.convert.from_function(inlined, inputs, opset=_OPSET)[0]
        captures = inlined.get_concrete_function(*inputs).graph.captures
    graph = converted.graph
    if lacking := {node.op_type for node in graph.node if not onnx.defs.has(node.op_type)}:
        raise MadgpuError(f"{_REFUSAL}: it lacks TensorFlow's {' and '.join(sorted(lacking))}")
    # tf2onnx turns a layer's constants, such as a Normalization layer's mean, into extra inputs.
    constants = {inner.name: value for value, inner in captures}
    for declared in graph.input[len(inputs) :]:
        value = constants[declared.name].numpy()
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), declared.name))
    del graph.input[len(inputs) :]
    return converted


def _probes(shapes: list[list[int]], ids: list[Ids]) -> Iterator[list[Rows]]:
    """Yields single test rows. Some begin or end in zeros, which a network may mask."""
    generator = np.random.default_rng(0)
    for start, end in ((0, 0), (0, 0), (0.5, 1), (0, 0.5), (0, 1)):
        inputs = []
        for shape, own in zip(shapes, ids):
            values = generator.normal(size=math.prod(shape))
            low, high = np.nan_to_num(own.low, neginf=0), np.nan_to_num(own.high, posinf=9)
            values[own.positions] = np.rint(generator.uniform(low, high))
            values.reshape(shape)[int(start * shape[0]) : int(end * shape[0])] = 0
            values[own.positions] = values[own.positions].clip(own.low, own.high)
            inputs.append(values.astype(np.float32).reshape(1, *shape))
        yield inputs


def _require_equal(
    model: keras.Model, graph: bytes, weights: list[Any], batches: Iterator[list[Rows]]
) -> None:
    with explained(_REFUSAL):
        forward = onnx_runtime.forward_of(graph, weights)
        for inputs in batches:
            expected = _outputs(model, list(map(tf.constant, inputs)))
            for given, wanted in zip(forward(inputs), map(np.asarray, expected)):
                # An average over the steps of a fully masked row is NaN in both Keras and ONNX.
                tolerance = _TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                if given.shape != wanted.shape or not np.allclose(
                    given, wanted, rtol=0, atol=tolerance, equal_nan=True
                ):
                    raise MadgpuError(f"{_REFUSAL}: its answers would differ from Keras's")


def with_weights_as_inputs(model: keras.Model, shapes: list[list[int]]) -> Any:
    """Converts the model to a graph for one row, which takes the weights as its last inputs."""

    def call(*tensors: Any) -> list[Any]:
        with keras.StatelessScope(list(zip(model.weights, tensors[len(shapes) :]))):
            building.refresh_normalization(model)
            return _outputs(model, tensors[: len(shapes)])

    weights = [
        tf.TensorSpec(each.shape, each.dtype, onnx_runtime.weight_name(index))
        for index, each in enumerate(model.weights)
    ]
    try:
        return _converted(call, _inputs(shapes, 1) + weights)
    finally:
        building.refresh_normalization(model)


def without_weights(model: keras.Model, shapes: list[list[int]], ids: list[Ids]) -> bytes:
    """Returns a graph for one row, which serves any model of this architecture.

    It changes this model's weights.
    """
    # Add noise to the weights, or the check below would miss a dropped bias that starts at 0.
    generator = np.random.default_rng(0)
    for each in model.weights:
        if "float" in each.dtype:
            start = each.numpy()
            spread = 0.1 * (float(start.std()) or 1)
            each.assign(start + spread * generator.standard_normal(start.shape, np.float32))
    converted = with_weights_as_inputs(model, shapes)
    graph = converted.graph
    for each, declared in zip(model.weights, graph.input[len(shapes) :]):
        tensor = graph.initializer.add(
            name=declared.name,
            dims=tuple(each.shape),
            data_type=declared.type.tensor_type.elem_type,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value="given")
    del graph.input[len(shapes) :]
    # ONNX Runtime drops a weight that nothing reads, such as a Normalization layer's count, and
    # then refuses a value for it. So an Identity node reads each such weight. ONNX Runtime drops
    # that node only after it has been given the weights.
    read = {name for node in graph.node for name in node.input}
    for name in (each.name for each in graph.initializer if each.name not in read):
        graph.node.append(onnx.helper.make_node("Identity", [name], [f"{name}_unused"]))
    data: bytes = converted.SerializeToString()
    _require_equal(
        model, data, [np.asarray(w.numpy()) for w in model.weights], _probes(shapes, ids)
    )
    return data


def for_a_file(
    model: keras.Model,
    shapes: list[list[int]],
    ids: list[Ids],
    adapt: Callable[[Any], Any] = lambda converted: converted,
) -> Any:
    """Returns a ModelProto that includes the weights, and takes any number of rows.

    `adapt` may change it before its answers are checked.
    """
    rows = [list(map(np.concatenate, zip(*_probes(shapes, ids))))]
    declared = _inputs([each.shape[1:] for each in model.inputs], None)
    try:
        converted = adapt(_converted(lambda *inputs: _outputs(model, inputs), declared))
        _require_equal(model, converted.SerializeToString(), [], iter(rows))
    except MadgpuError as error:
        raise MadgpuError(f"{error}; export_model writes a Keras file", NOT_SUPPORTED) from None
    return converted


def with_notes(converted: Any, notes: Header) -> bytes:
    converted.metadata_props.add(key="madgpu.json", value=json.dumps(notes))
    return bytes(converted.SerializeToString())


def write_onnx_file(
    model: keras.Model, shapes: list[list[int]], ids: list[Ids], notes: Header
) -> bytes:
    return with_notes(for_a_file(model, shapes, ids), notes)
