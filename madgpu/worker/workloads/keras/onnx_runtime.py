"""Runs an ONNX graph that madgpu has made. It never runs a graph that a user supplied."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.predictor import Forward

# This turns off ONNX Runtime's telemetry. It is read on import, so it must be set first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_ONLY_FATAL = 4
_shared = onnxruntime.OrtValue.ortvalue_from_numpy


def weight_name(index: int) -> str:
    return f"madgpu_weight_{index}"


def forward_of(graph: bytes, weights: Sequence[NDArray[Any]] = (), fed: bool = False) -> Forward:
    """Returns a function that runs the graph.

    Its inputs must always have the same shapes, and each call overwrites the last call's outputs.
    The graph takes the weights as external initializers or, if `fed` is true, as its last inputs.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _ONLY_FATAL
    named = {weight_name(index): _shared(weight) for index, weight in enumerate(weights)}
    if named and not fed:
        options.add_external_initializers(list(named), list(named.values()))
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    results, more = [each.name for each in session.get_outputs()], list(weights) * fed
    # Converting the arrays at each call would take longer than a small network does.
    binding = session.io_binding()
    bound: list[Rows] = []
    outputs: list[Rows] = []

    def forward(inputs: list[Rows]) -> list[Rows]:
        if not bound:
            outputs.extend(session.run(results, dict(zip(names, inputs + more))))
            bound.extend(each.copy() for each in inputs)
            for name, array in zip(names, bound + more):
                binding.bind_ortvalue_input(name, _shared(array))
            for name, array in zip(results, outputs):
                binding.bind_ortvalue_output(name, _shared(array))
        for array, values in zip(bound, inputs):
            array[:] = values
        session.run_with_iobinding(binding)
        return list(outputs)

    return forward
