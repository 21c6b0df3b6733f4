"""Runs an ONNX graph that madgpu has made. No graph of a user's ever gets here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from madgpu.worker.data.shard import Rows
from madgpu.worker.predictor import Forward

# Read at the import. It would otherwise report to its makers over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_ONLY_FATAL = 4
_shared = onnxruntime.OrtValue.ortvalue_from_numpy


def weight_name(index: int) -> str:
    return f"madgpu_weight_{index}"


def forward_of(graph: bytes, weights: Sequence[NDArray[Any]] = (), fed: bool = False) -> Forward:
    """For inputs that always have the same shapes. Each call writes over the last one's outputs.

    The graph has the weights as external initializers or, if they are `fed`, as last inputs.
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
