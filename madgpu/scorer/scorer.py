"""The scorer of a Keras model."""

from __future__ import annotations

import functools
import json
import math
import socket
from collections.abc import Callable

import numpy as np

from madgpu.model.description import Model
from madgpu.model.exchange.imported_sequences import take_sequences
from madgpu.model.row_layout import RowLayout
from madgpu.scorer import networks
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.row_format import Status
from madgpu.scorer.row_graphs import RowGraphs
from madgpu.scorer.serving import Serving, fill, next_field
from madgpu.worker.workloads.keras.data.answers import answers_for
from madgpu.worker.workloads.keras.data.batches import Batcher
from madgpu.worker.workloads.keras.data.input_graph import InputGraph

_MOST_LAYOUTS = 8
# These save time in each row.
_BYTES, _ANSWERED = [bytes([n]) for n in range(256)], int(Status.ANSWERED)


class Scorer(Serving):
    def __init__(self, cache: ModelCache, request: OpenScorer) -> None:
        with cache.open_model(request.digest) as file:
            model = Model.from_json(json.loads(file.readline()))
            encoding, architecture = model.encoding, model.architecture
            encoding.take_pictures(request.pictures, architecture)
            take_sequences(encoding, architecture, request.sequences)
            for feature, shape in zip(encoding.features, request.shapes):
                feature.shape = shape
            shapes = encoding.shapes_for(architecture)
            network = networks.load(cache, architecture, shapes, file)
        # A first run on a dummy row gives the outputs' shapes. It also allocates the memory that a
        # row needs, before the service measures this process.
        zeros = [np.zeros([1, math.prod(shape)], np.float32) for shape in shapes]
        for values, ids in zip(zeros, network.ids):
            values[0, ids.positions] = np.clip(0, ids.low, ids.high)
        outputs = network.forward([x.reshape(1, *shape) for x, shape in zip(zeros, shapes)])
        output_shapes = [list(each.shape[1:]) for each in outputs]
        answers = answers_for(encoding, architecture, model.compile, output_shapes)
        batcher = Batcher(encoding, architecture, network.ids, answers)
        self._written = functools.partial(InputGraph, batcher, shapes, network.ids)
        self._network, self._answers = network, answers
        self._graphs: dict[str, RowGraphs] = {}
        self._graphs_for(request)
        answer_shapes = [
            [len(each.label.classes)] if each.label.has_classes else each.value_shape
            for each in answers
        ]
        super().__init__(ScorerOpened(answer_shapes, network.runtime, network.refusal))

    def _graphs_for(self, request: OpenScorer) -> RowGraphs:
        """Connections with the same layout share their graphs, since rows are scored one by one."""
        layout = RowLayout(request.layout)
        if (key := repr(layout.columns)) not in self._graphs:
            if len(self._graphs) == _MOST_LAYOUTS:
                del self._graphs[next(iter(self._graphs))]
            written = self._written(layout)
            self._graphs[key] = RowGraphs(layout, written, self._network, self._answers)
        return self._graphs[key]

    def _answerer(self, connection: socket.socket, request: OpenScorer) -> Callable[[], None]:
        return functools.partial(self._answer, connection, self._graphs_for(request))

    def _answer(self, connection: socket.socket, graphs: RowGraphs) -> None:
        fill(connection, graphs.received)
        fields = [next_field(connection) for _ in range(graphs.fields)] if graphs.fields else ()
        try:
            flags = graphs.decode(fields) if fields else 0
            if (fault := graphs.score()) is None:
                reply = _BYTES[_ANSWERED | flags] + graphs.numbers
            else:
                reply = _BYTES[fault | flags] + self._no_numbers
        except Exception as error:
            reply = self._failure(error)
        connection.sendall(reply)
