"""Writes an ONNX file that goes from a table's columns to the columns that predict writes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from madgpu.model.encoders import graph
from madgpu.model.encoders.file_inputs import NULL, ROWS
from madgpu.model.encoders.graph import Tensor
from madgpu.model.exchange import column_inputs
from madgpu.protocol import Header
from madgpu.worker.workloads.keras import onnx_runtime
from madgpu.worker.workloads.keras.data import answer_graph
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.data.batches import Batcher
from madgpu.worker.workloads.keras.data.input_graph import InputGraph
from madgpu.worker.workloads.keras.framework import onnx_graph
from madgpu.worker.workloads.keras.framework.network import Network

# This operator stands for one output of the network, until the network's own nodes replace it.
_NETWORK = "network"


def _predicted(
    answer: Answer, output: Tensor, is_answered: Tensor
) -> Iterator[tuple[str, Tensor, list[int]]]:
    """Yields each of predict's columns for the label, with the shape of one row's value."""
    numbers = answer_graph.numbers(answer, output)
    if not answer.label.has_classes:
        yield "prediction", numbers.where(is_answered, math.nan), answer.value_shape
        return
    classes = [NULL if each is None else each for each in answer.label.classes]
    best = numbers.apply("ArgMax", gives="int64", axis=1)
    yield "prediction", graph.constant(classes, "string").take(best, 0).where(is_answered, NULL), []
    probabilities = numbers.clip(0, 1).cast("float")
    yield "confidence", probabilities.reduce("ReduceMax").where(is_answered, math.nan), []
    yield "probabilities", probabilities.where(is_answered, math.nan), [len(classes)]


def _around_network(network: Network, batcher: Batcher, types: Mapping[str, Header]) -> Header:
    """Returns the fields of the file's graph, in which `_NETWORK` stands for the network."""
    columns, layout = column_inputs.inputs_for(batcher.encoding, types)
    written = InputGraph(batcher, network.input_shapes, network.ids, layout)
    inputs = written.inputs(graph.joined([columns[e.name].values for e in written.features]), {})
    answers = batcher.answers
    outputs = [Tensor("float", _NETWORK, inputs.tensors, {"n": n}) for n in range(len(answers))]
    checks = [each.is_readable.reshape(1) for each in columns.values() if each.is_readable]
    checks += [*inputs.complete, *inputs.valid_ids, *map(answer_graph.is_finite, answers, outputs)]
    is_answered = graph.joined(checks).all()
    taken = {each.input_name for each in batcher.encoding.features}
    results, declared = {}, []
    for answer, output in zip(answers, outputs):
        for name, tensor, shape in _predicted(answer, output, is_answered):
            name += f"_{answer.label.name}" if len(answers) > 1 else ""
            while name in taken or name in results:
                name += "_"
            results[name] = tensor.reshape(*shape)
            declared.append(graph.declaration(name, tensor.type, [ROWS, *shape]))
    described = graph.described([each.declared for each in columns.values()], results)
    return {**described, "output": declared}


def _as_a_part(converted: Any) -> Any:
    """Gives the network the file's versions, and names that no column's input has."""
    del converted.opset_import[:]
    converted.MergeFrom(onnx.ModelProto(**onnx_runtime.VERSIONS))
    return onnx.compose.add_prefix(converted, "madgpu/network/")


def write_file(
    network: Network, batcher: Batcher, types: Mapping[str, Header], notes: Header
) -> bytes:
    around = onnx.GraphProto(**_around_network(network, batcher, types))
    model = onnx_graph.for_a_file(network.model, network.input_shapes, network.ids, _as_a_part)
    whole, nodes = model.graph, []
    own_nodes = list(whole.node)
    for node in around.node:
        if node.op_type != _NETWORK:
            nodes.append(node)
            continue
        if own_nodes:
            nodes += [_copy(given, own.name) for given, own in zip(node.input, whole.input)]
            nodes, own_nodes = nodes + own_nodes, []
        nodes.append(_copy(whole.output[node.attribute[0].i].name, node.output[0]))
    initializers = [*around.initializer, *whole.initializer]
    whole.CopyFrom(
        onnx.helper.make_graph(nodes, "madgpu", around.input, around.output, initializers)
    )
    return onnx_graph.with_notes(model, notes)


def _copy(source: str, target: str) -> Any:
    return onnx.helper.make_node("Identity", [source], [target])
