"""A scorer is a process that holds one model, and scores rows for database processes.

The scoring service hands it their connections.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import mmap
import select
import socket
import struct
import time

import numpy as np

from madgpu import protocol
from madgpu.model.description import Model
from madgpu.model.exchange.imported_sequences import take_sequences
from madgpu.model.row_layout import RowLayout
from madgpu.protocol import Message
from madgpu.protocol.typed import parse
from madgpu.scorer import networks, row_format
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.row_format import Status
from madgpu.scorer.row_graphs import RowGraphs
from madgpu.worker import failures
from madgpu.worker.workloads.keras.data.answers import answers_for
from madgpu.worker.workloads.keras.data.batches import Batcher
from madgpu.worker.workloads.keras.data.input_graph import InputGraph

# A database process that stops in the middle of a row must not hold up the others for long.
_PATIENCE = struct.pack("ll", 2, 0)
_MOST_LAYOUTS = 8
# Without a limit, each wait would allocate room for a thousand events.
_MOST_EVENTS = 32
# These save time in each row.
_BYTES, _ANSWERED = [bytes([n]) for n in range(256)], int(Status.ANSWERED)


def _fill(connection: socket.socket, buffer: memoryview) -> None:
    if buffer and connection.recv_into(buffer, 0, socket.MSG_WAITALL) < len(buffer):
        raise ConnectionResetError("the database process has gone")


def _field(connection: socket.socket) -> bytes:
    _fill(connection, length := memoryview(bytearray(row_format.LENGTH.size)))
    _fill(connection, field := memoryview(bytearray(*row_format.LENGTH.unpack(length))))
    return bytes(field)


class Activity:
    """A scorer's activity, kept in memory that the scorer shares with the scoring service."""

    def __init__(self) -> None:
        self._values = memoryview(mmap.mmap(-1, 16)).cast("d")

    @property
    def last_used(self) -> float:
        """When the scorer was last busy, by the monotonic clock. It is infinite during a row."""
        return self._values[0]

    @last_used.setter
    def last_used(self, when: float) -> None:
        self._values[0] = when

    @property
    def closed(self) -> float:
        """How many of the scorer's connections have ended."""
        return self._values[1]

    @closed.setter
    def closed(self, count: float) -> None:
        self._values[1] = count


class Scorer:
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
        self.greeting = ScorerOpened(answer_shapes, network.runtime, network.refusal).to_message()
        self._no_numbers = bytes(8 * sum(map(math.prod, answer_shapes)))

    def _graphs_for(self, request: OpenScorer) -> RowGraphs:
        """Connections with the same layout share their graphs, since rows are scored one by one."""
        layout = RowLayout(request.layout)
        if (key := repr(layout.columns)) not in self._graphs:
            if len(self._graphs) == _MOST_LAYOUTS:
                del self._graphs[next(iter(self._graphs))]
            written = self._written(layout)
            self._graphs[key] = RowGraphs(layout, written, self._network, self._answers)
        return self._graphs[key]

    def _answer(self, connection: socket.socket, graphs: RowGraphs) -> None:
        _fill(connection, graphs.received)
        fields = [_field(connection) for _ in range(graphs.fields)] if graphs.fields else ()
        try:
            flags = graphs.decode(fields) if fields else 0
            if (fault := graphs.score()) is None:
                reply = _BYTES[_ANSWERED | flags] + graphs.numbers
            else:
                reply = _BYTES[fault | flags] + self._no_numbers
        except Exception as error:
            message = protocol.encode(Message.of_error(failures.explain(error)))
            reply = _BYTES[Status.FAILED] + self._no_numbers + message
        connection.sendall(reply)

    def serve(self, service: socket.socket, activity: Activity) -> None:
        """Answers rows until the scoring service has gone, and then raises OSError."""
        clients: dict[int, tuple[socket.socket, RowGraphs]] = {}
        poller = select.epoll()
        poller.register(service, select.EPOLLIN)
        while True:
            activity.last_used = time.monotonic()
            ready = poller.poll(-1, _MOST_EVENTS)
            activity.last_used = math.inf
            for descriptor, _ in ready:
                if descriptor not in clients:
                    message = protocol.receive(service)
                    connection = socket.socket(fileno=message.descriptors[0])
                    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                        connection.setsockopt(socket.SOL_SOCKET, option, _PATIENCE)
                    graphs = self._graphs_for(parse(message, OpenScorer))
                    clients[connection.fileno()] = connection, graphs
                    poller.register(connection, select.EPOLLIN)
                    with contextlib.suppress(OSError):
                        protocol.send(connection, self.greeting)
                    continue
                try:
                    self._answer(*clients[descriptor])
                except OSError:
                    poller.unregister(descriptor)
                    clients.pop(descriptor)[0].close()
                    activity.closed += 1
