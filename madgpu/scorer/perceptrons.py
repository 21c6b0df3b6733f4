"""Builds the default network's ONNX graph directly, so that scoring it never waits for Keras.

The graph takes its weights as inputs, so one graph for each last activation fits layers of any
width.
"""

from __future__ import annotations

from typing import NamedTuple

from madgpu.model.architecture.perceptron import HIDDEN_UNITS, default_architecture
from madgpu.model.architecture.wiring import Head
from madgpu.model.encoders import graph
from madgpu.model.encoders.graph import Tensor
from madgpu.protocol import Header
from madgpu.worker.workloads.keras import onnx_runtime

# The ONNX operator of each last activation.
_OPERATORS = {
    "linear": "Identity",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "softplus": "Softplus",
}
ACTIVATIONS = tuple(_OPERATORS)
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


def write(last_activation: str, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Returns the network's output, and the inputs for each layer's kernel and bias."""
    values, weights = rows, []
    for n, operator in enumerate(["Relu" for _ in HIDDEN_UNITS] + [_OPERATORS[last_activation]]):
        kernel = graph.input_of(f"kernel_{n}", "float", [f"inputs_{n}", f"units_{n}"])
        bias = graph.input_of(f"bias_{n}", "float", [f"units_{n}"])
        weights += [kernel, bias]
        values = values.apply("Gemm", kernel, bias).apply(operator)
    return values, weights


def build_graph(last_activation: str) -> bytes:
    """The graph's inputs are the rows, and then the weights."""
    rows = graph.input_of("rows", "float", ["rows", "features"])
    output, weights = write(last_activation, rows)
    return onnx_runtime.file_of(graph.described([rows, *weights], {"output": output}))
