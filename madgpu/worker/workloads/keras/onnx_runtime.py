"""Runs an ONNX graph that madgpu has made. It never runs a graph that a user supplied."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import runpy
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.predictor import Forward

# This turns off ONNX Runtime's telemetry. It is read on import, so it must be set first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

# Every supported release of ONNX Runtime takes these versions.
OPSET, _IR_VERSION = 18, 8
_ONLY_FATAL = 4
_shared = onnxruntime.OrtValue.ortvalue_from_numpy


def weight_name(index: int) -> str:
    return f"madgpu_weight_{index}"


@functools.cache
def _onnx_messages() -> dict[str, Any]:
    """The protobuf classes of ONNX's format. Importing the whole package takes most of a second."""
    package = importlib.metadata.distribution("onnx")
    return runpy.run_path(str(package.locate_file("onnx/onnx_ml_pb2.py")))


def file_of(graph: Header) -> bytes:
    """Takes the fields of a GraphProto."""
    model = _onnx_messages()["ModelProto"](
        graph=graph, opset_import=[{"version": OPSET}], ir_version=_IR_VERSION
    )
    return bytes(model.SerializeToString())


def session_of(graph: bytes, weights: Sequence[NDArray[Any]] = ()) -> Any:
    """The graph takes the weights as external initializers."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _ONLY_FATAL
    if named := {weight_name(index): _shared(weight) for index, weight in enumerate(weights)}:
        options.add_external_initializers(list(named), list(named.values()))
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class BoundGraph:
    """A graph that reads the same arrays, and overwrites the same `outputs`, at each `run`.

    Converting the arrays at each call would take longer than a small network does.
    """

    def __init__(self, session: Any, inputs: Sequence[NDArray[Any]]) -> None:
        self.inputs = inputs
        named = {declared.name: array for declared, array in zip(session.get_inputs(), inputs)}
        self.outputs: list[NDArray[Any]] = session.run(None, named)
        binding = session.io_binding()
        for name, array in named.items():
            binding.bind_ortvalue_input(name, _shared(array))
        for declared, array in zip(session.get_outputs(), self.outputs):
            binding.bind_ortvalue_output(declared.name, _shared(array))
        self.run = functools.partial(session.run_with_iobinding, binding)


def forward_of(graph: bytes, weights: Sequence[NDArray[Any]] = (), fed: bool = False) -> Forward:
    """Returns a function that runs the graph.

    Its inputs must always have the same shapes, and each call overwrites the last call's outputs.
    The graph takes the weights as external initializers or, if `fed` is true, as its last inputs.
    """
    session, more = session_of(graph, () if fed else weights), list(weights) * fed
    bound: BoundGraph | None = None

    def forward(inputs: list[Rows]) -> list[Rows]:
        nonlocal bound
        bound = bound or BoundGraph(session, [each.copy() for each in inputs] + more)
        for values, array in zip(inputs, bound.inputs):
            array[...] = values
        bound.run()
        return bound.outputs

    return forward
