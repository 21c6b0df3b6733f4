"""A scorer is a process that holds one model, and scores rows for database processes.

The scoring service hands it their connections.
"""

from __future__ import annotations

import contextlib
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
from madgpu.model.encoders import raw
from madgpu.model.exchange.imported_sequences import take_sequences
from madgpu.model.row_layout import RowLayout
from madgpu.protocol import Message
from madgpu.protocol.typed import parse
from madgpu.scorer import networks, row_format
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.row_format import Status
from madgpu.worker import failures
from madgpu.worker.workloads.keras.data.answers import answers_for
from madgpu.worker.workloads.keras.data.batches import Batcher
from madgpu.worker.workloads.keras.data.decoders import decoder_class
from madgpu.worker.workloads.keras.predictor import Predictor

# A database process that stops in the middle of a row must not hold up the others for long.
_PATIENCE = struct.pack("ll", 2, 0)


def _received(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    if size and connection.recv_into(data, 0, socket.MSG_WAITALL) < size:
        raise ConnectionResetError("the database process has gone")
    return data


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
        self._answers = answers_for(encoding, architecture, model.compile, output_shapes)
        batcher = Batcher(encoding, architecture, network.ids, self._answers)
        self._decoders = {e.name: decoder_class(e)(e) for e in raw.decoded_among(encoding.features)}
        self._predictor = Predictor(network.forward, batcher)
        answer_shapes = [
            [len(each.label.classes)] if each.label.has_classes else each.value_shape
            for each in self._answers
        ]
        self.greeting = ScorerOpened(answer_shapes, network.runtime, network.refusal).to_message()
        self._are_classes = [each.label.has_classes for each in self._answers]
        self._no_numbers = bytes(8 * sum(map(math.prod, answer_shapes)))

    def _decoded(self, row: bytearray, layout: RowLayout, fields: list[bytes]) -> int:
        """Decodes the raw fields into their places in the row, and returns flags for its status."""
        slots, flags = np.frombuffer(row, np.float32), 0
        for name, field in zip(layout.names("raw"), fields):
            own = slots[layout.slices[name]]
            flags |= row_format.UNREADABLE if self._decoders[name].decode(field, own) else 0
            flags |= row_format.CUT if own[0] == raw.CUT else 0
        return flags

    def _reply(self, row: bytearray, layout: RowLayout, fields: list[bytes]) -> bytes:
        predictor, flags = self._predictor, self._decoded(row, layout, fields) if fields else 0
        outputs, answered = predictor.outputs(np.frombuffer(row, np.float32)[None], layout)
        if not answered[0]:
            status = Status.NOT_FINITE if predictor.not_finite else Status.INCOMPLETE
            status = Status.BAD_ID if predictor.bad_ids else status
            predictor.bad_ids, predictor.not_finite = {}, 0
            return bytes([status | flags]) + self._no_numbers
        reply = bytes([Status.ANSWERED | flags])
        for answer, is_class, output in zip(self._answers, self._are_classes, outputs):
            numbers = answer.by_class(output) if is_class else answer.values(output)
            reply += numbers.astype(np.float64).tobytes()
        return reply

    def _answer(self, connection: socket.socket, layout: RowLayout) -> None:
        row = _received(connection, 4 * layout.sections["raw"].start).ljust(4 * layout.width, b"\0")
        fields = [
            bytes(
                _received(
                    connection,
                    *row_format.LENGTH.unpack(_received(connection, row_format.LENGTH.size)),
                )
            )
            for _ in self._decoders
        ]
        try:
            reply = self._reply(row, layout, fields)
        except Exception as error:
            message = protocol.encode(Message.of_error(failures.explain(error)))
            reply = bytes([Status.FAILED]) + self._no_numbers + message
        connection.sendall(reply)

    def serve(self, service: socket.socket, activity: Activity) -> None:
        """Answers rows until the scoring service has gone, and then raises OSError."""
        clients: dict[int, tuple[socket.socket, RowLayout]] = {}
        poller = select.epoll()
        poller.register(service, select.EPOLLIN)
        while True:
            activity.last_used = time.monotonic()
            ready = poller.poll()
            activity.last_used = math.inf
            for descriptor, _ in ready:
                if descriptor not in clients:
                    message = protocol.receive(service)
                    connection = socket.socket(fileno=message.descriptors[0])
                    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                        connection.setsockopt(socket.SOL_SOCKET, option, _PATIENCE)
                    layout = RowLayout(parse(message, OpenScorer).layout)
                    clients[connection.fileno()] = connection, layout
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
