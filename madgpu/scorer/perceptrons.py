"""Builds the default network's ONNX graph directly, so that scoring it never waits for Keras.

The graph takes its weights as inputs, so one graph for each last activation fits layers of any
width.
"""

from __future__ import annotations

import importlib.metadata
import runpy
from typing import Any, NamedTuple

from madgpu.model.architecture.perceptron import HIDDEN_UNITS, default_architecture
from madgpu.model.architecture.wiring import Head
from madgpu.protocol import Header

# The ONNX operator of each last activation.
_OPERATORS = {
    "linear": "Identity",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "softplus": "Softplus",
}
ACTIVATIONS = tuple(_OPERATORS)
# Every supported release of ONNX Runtime takes these versions.
_OPSET, _IR_VERSION = 18, 8
# These settings do not change what a trained layer computes.
_IGNORED = ("name", "units", "shape", "batch_shape", "kernel_initializer", "bias_initializer")


class Perceptron(NamedTuple):
    last_activation: str
    weight_shapes: list[list[int]]


def _outline(architecture: Header) -> object:
    """The architecture without the widths and names of its layers."""

    def outline(layer: Header) -> object:
        config = {k: v for k, v in layer["config"].items() if k not in _IGNORED}
        return layer["class_name"], {**config, "activation": config.get("activation") or "linear"}

    return architecture["class_name"], list(map(outline, architecture["config"]["layers"]))


def recognize(architecture: Header, shapes: list[list[int]]) -> Perceptron | None:
    """Returns None unless this is the default network, perhaps with layers of other widths."""
    if len(shapes[0]) != 1:
        return None
    for activation in ACTIVATIONS:
        default = default_architecture(1, HIDDEN_UNITS, [Head(1, activation)])
        if _outline(architecture) == _outline(default):
            units = [each["config"]["units"] for each in architecture["config"]["layers"][1:]]
            pairs = zip([*shapes[0], *units], units)
            weights = [shape for inputs, own in pairs for shape in ([inputs, own], [own])]
            return Perceptron(activation, weights)
    return None


def _onnx_messages() -> dict[str, Any]:
    """The protobuf classes of ONNX's format. Importing the whole package takes most of a second."""
    package = importlib.metadata.distribution("onnx")
    return runpy.run_path(str(package.locate_file("onnx/onnx_ml_pb2.py")))


def build_graph(last_activation: str) -> bytes:
    """The graph's inputs are the rows, and then each layer's kernel and bias."""
    messages = _onnx_messages()

    def declared(name: str, axes: int) -> Header:
        tensor = {"elem_type": messages["TensorProto"].FLOAT, "shape": {"dim": [{}] * axes}}
        return {"name": name, "type": {"tensor_type": tensor}}

    values = "rows"
    inputs, nodes = [declared(values, 2)], []
    operators = ["Relu" for _ in HIDDEN_UNITS] + [_OPERATORS[last_activation]]
    for layer, operator in enumerate(operators):
        kernel, bias, sums = f"kernel_{layer}", f"bias_{layer}", f"sums_{layer}"
        inputs += [declared(kernel, 2), declared(bias, 1)]
        nodes.append({"op_type": "Gemm", "input": [values, kernel, bias], "output": [sums]})
        values = f"outputs_{layer}"
        nodes.append({"op_type": operator, "input": [sums], "output": [values]})
    graph = {"name": "perceptron", "node": nodes, "input": inputs, "output": [declared(values, 2)]}
    model = messages["ModelProto"](
        graph=graph, opset_import=[{"version": _OPSET}], ir_version=_IR_VERSION
    )
    return bytes(model.SerializeToString())
