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


def weight_name(index: int) -> str:
    return f"madgpu_weight_{index}"


def forward_of(graph: bytes, weights: Sequence[NDArray[Any]] = (), fed: bool = False) -> Forward:
    """The graph has the weights as external initializers or, if they are `fed`, as last inputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _ONLY_FATAL
    named = {
        weight_name(index): onnxruntime.OrtValue.ortvalue_from_numpy(weight)
        for index, weight in enumerate(weights)
    }
    if named and not fed:
        options.add_external_initializers(list(named), list(named.values()))
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    outputs, more = [each.name for each in session.get_outputs()], list(weights) * fed

    def forward(inputs: list[Rows]) -> list[Rows]:
        answers: list[Rows] = session.run(outputs, dict(zip(names, inputs + more)))
        return answers

    return forward
