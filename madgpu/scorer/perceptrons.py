"""Graphs of the default network that come with the package, so that it never waits for Keras.

`make graphs` has Keras trace them. They take their weights as inputs, and so fit any widths.
"""

from __future__ import annotations

from pathlib import Path

from madgpu.model.architecture.perceptron import HIDDEN_UNITS, default_architecture
from madgpu.model.architecture.wiring import Head
from madgpu.protocol import Header

DIRECTORY = Path(__file__).with_name("graphs")
ACTIVATIONS = ("linear", "sigmoid", "softmax", "softplus")
# These do not change what a trained layer computes.
_IGNORED = ("name", "units", "shape", "batch_shape", "kernel_initializer", "bias_initializer")


def architecture_for(activation: str) -> Header:
    return default_architecture(5, HIDDEN_UNITS, [Head(3, activation)])


def _outline(architecture: Header) -> object:
    def outline(layer: Header) -> object:
        config = {k: v for k, v in layer["config"].items() if k not in _IGNORED}
        return layer["class_name"], {**config, "activation": config.get("activation") or "linear"}

    return architecture["class_name"], list(map(outline, architecture["config"]["layers"]))


def find(architecture: Header, shapes: list[list[int]]) -> tuple[bytes, list[list[int]]] | None:
    """Its graph, and the shapes of its weights."""
    for activation in ACTIVATIONS if len(shapes[0]) == 1 else ():
        if _outline(architecture) == _outline(architecture_for(activation)):
            units = [each["config"]["units"] for each in architecture["config"]["layers"][1:]]
            pairs = zip([*shapes[0], *units], units)
            weights = [shape for inputs, own in pairs for shape in ([inputs, own], [own])]
            return (DIRECTORY / f"{activation}.onnx").read_bytes(), weights
    return None
