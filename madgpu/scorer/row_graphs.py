"""Takes one row from a database process's bytes to the numbers of the reply.

The default network is one ONNX graph together with its encoders and its answers. Any other network
runs between a graph of each. Rows of different types need different encoders, and this way they
share one copy of its weights. It also lets Keras take the network's place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders import graph, raw
from madgpu.model.row_layout import RowLayout
from madgpu.scorer import perceptrons, row_format
from madgpu.scorer.networks import Network
from madgpu.scorer.row_format import Status
from madgpu.worker.workloads.keras import onnx_runtime
from madgpu.worker.workloads.keras.data import answer_graph
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.data.decoders import decoder_class
from madgpu.worker.workloads.keras.data.input_graph import InputGraph, Inputs
from madgpu.worker.workloads.keras.data.shard import Rows, complete_rows, values_of

# An input of a graph, with the array that it is read from.
Fed = tuple[graph.Tensor, Rows]


def _fed(name: str, array: Rows) -> Fed:
    return graph.input_of(name, "double" if array.itemsize == 8 else "float", array.shape), array


def _bound(inputs: Sequence[Fed], outputs: Sequence[graph.Tensor]) -> onnx_runtime.BoundGraph:
    named = {f"output_{n}": each for n, each in enumerate(outputs)}
    file = onnx_runtime.file_of(graph.described([tensor for tensor, _ in inputs], named))
    return onnx_runtime.BoundGraph(onnx_runtime.session_of(file), [array for _, array in inputs])


def _answers_to(answers: Sequence[Answer], outputs: Sequence[graph.Tensor]) -> list[graph.Tensor]:
    """Returns whether each output is finite, and then the numbers of the reply."""
    functions = answer_graph.is_finite, answer_graph.numbers
    return [graph.joined(list(map(each, answers, outputs))) for each in functions]


def _values_of(written: InputGraph, numbers: Sequence[Fed], layout: RowLayout) -> graph.Tensor:
    """Returns the values of the features that the graph encodes."""
    values = graph.joined([each.cast("double") for each, _ in numbers])
    own, sizes = {e.name for e in written.features}, {name: n for name, _, n in layout.columns}
    sent = (name for name in layout.slices if layout.wires[name] != "raw")
    is_own = [name in own for name in sent for _ in range(sizes[name])]
    return values if all(is_own) else values.take(np.flatnonzero(is_own).tolist())


class RowGraphs:
    """Scores rows of one layout. The graphs read and write the same arrays for every row."""

    def __init__(
        self, layout: RowLayout, written: InputGraph, network: Network, answers: Sequence[Answer]
    ) -> None:
        self._layout, self._rows = layout, np.zeros([1, layout.width], np.float32)
        split, end = layout.sections["doubles"].stop, layout.sections["raw"].start
        # The caller writes each row's values here, apart from those that have to be decoded.
        self.received = self._rows[0, :end].view(np.uint8).data
        self._decoders = {e.name: decoder_class(e)(e) for e in raw.decoded_among(written.others)}
        self.fields = len(self._decoders)
        # The features that have no formulas, each with the array that the graph reads it from.
        self._others = [(e, np.zeros([1, e.encoded_size], np.float32)) for e in written.others]
        self._unchecked = layout.wires.keys() - {e.name for e in written.others if not e.imputes}

        arrays: list[NDArray[Any]] = [self._rows[:, :split].view("f8"), self._rows[:, split:end]]
        numbers = [_fed(f"numbers_{n}", each) for n, each in enumerate(arrays) if each.size]
        others = {e.name: _fed(f"other_{n}", own) for n, (e, own) in enumerate(self._others)}
        values = _values_of(written, numbers, layout) if written.features else None
        inputs = written.inputs(values, {name: tensor for name, (tensor, _) in others.items()})
        connect = self._as_one_graph if network.perceptron else self._in_three_steps
        self._run, results = connect([*numbers, *others.values()], inputs, network, answers)
        faults = [Status.INCOMPLETE] * len(inputs.complete) + [Status.BAD_ID] * len(
            inputs.valid_ids
        )
        self._checks = list(zip([*faults, Status.NOT_FINITE], results))
        self.numbers = results[-1].data

    @staticmethod
    def _as_one_graph(
        fed: list[Fed], inputs: Inputs, network: Network, answers: Sequence[Answer]
    ) -> tuple[Callable[[], None], list[Rows]]:
        """Returns a function that scores the row, and the arrays of its checks and its numbers."""
        assert network.perceptron
        perceptron, arrays = network.perceptron
        output, weights = perceptrons.write(perceptron.last_activation, *inputs.tensors)
        results = [*inputs.complete, *inputs.valid_ids, *_answers_to(answers, [output])]
        whole = _bound([*fed, *zip(weights, arrays)], results)
        return whole.run, whole.outputs

    @staticmethod
    def _in_three_steps(
        fed: list[Fed], inputs: Inputs, network: Network, answers: Sequence[Answer]
    ) -> tuple[Callable[[], None], list[Rows]]:
        """Returns the same as `_as_one_graph`."""
        before = _bound(fed, [*inputs.tensors, *inputs.complete, *inputs.valid_ids])
        encoded, checks = (
            before.outputs[: len(inputs.tensors)],
            before.outputs[len(inputs.tensors) :],
        )
        zeros = (np.zeros([1, *each.shape], np.float32) for each in answers)
        outputs = [_fed(f"label_{n}", each) for n, each in enumerate(zeros)]
        after = _bound(outputs, _answers_to(answers, [tensor for tensor, _ in outputs]))

        def run() -> None:
            before.run()
            for array, output in zip(after.inputs, network.forward(encoded)):
                array[...] = output
            after.run()

        return run, [*checks, *after.outputs]

    def decode(self, fields: Sequence[bytes]) -> int:
        """Decodes the raw fields into their places in the row, and returns flags for its status."""
        flags = 0
        for (name, decoder), field in zip(self._decoders.items(), fields):
            own = self._rows[0, self._layout.slices[name]]
            flags |= row_format.UNREADABLE if decoder.decode(field, own) else 0
            flags |= row_format.CUT if own[0] == raw.CUT else 0
        return flags

    def score(self) -> Status | None:
        """Fills `numbers`, or returns the reason why the row gets no prediction."""
        if self._others:
            if not complete_rows(self._rows, self._layout, self._unchecked)[0]:
                return Status.INCOMPLETE
            for feature, encoded in self._others:
                encoded[:] = feature.encode(values_of(self._rows, self._layout, feature.name))
        self._run()
        for fault, passed in self._checks:
            if 0 in passed.tobytes():
                return fault
        return None
