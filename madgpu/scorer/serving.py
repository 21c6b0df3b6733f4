"""A scorer is a process that holds one model, and scores rows for database processes.

The scoring service hands it their connections. This is the part that all kinds of model share.
"""

from __future__ import annotations

import abc
import contextlib
import math
import mmap
import select
import socket
import struct
import time
from collections.abc import Callable

from madgpu import protocol
from madgpu.protocol import Message
from madgpu.protocol.typed import parse
from madgpu.scorer import row_format
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.row_format import Status
from madgpu.worker import failures

# A database process that stops in the middle of a row must not hold up the others for long.
_PATIENCE = struct.pack("ll", 2, 0)
# Without a limit, each wait would allocate room for a thousand events.
_MOST_EVENTS = 32


def fill(connection: socket.socket, buffer: memoryview) -> None:
    if buffer and connection.recv_into(buffer, 0, socket.MSG_WAITALL) < len(buffer):
        raise ConnectionResetError("the database process has gone")


def next_field(connection: socket.socket) -> bytes:
    fill(connection, length := memoryview(bytearray(row_format.LENGTH.size)))
    fill(connection, field := memoryview(bytearray(*row_format.LENGTH.unpack(length))))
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


class Serving(abc.ABC):
    def __init__(self, opened: ScorerOpened) -> None:
        self.greeting = opened.to_message()
        self._no_numbers = bytes(8 * sum(map(math.prod, opened.shapes)))

    @abc.abstractmethod
    def _answerer(self, connection: socket.socket, request: OpenScorer) -> Callable[[], None]:
        """Returns the function that reads one row from a new connection, and replies to it."""

    def _failure(self, error: Exception) -> bytes:
        message = protocol.encode(Message.of_error(failures.explain(error)))
        return bytes([Status.FAILED]) + self._no_numbers + message

    def serve(self, service: socket.socket, activity: Activity) -> None:
        """Answers rows until the scoring service has gone, and then raises OSError."""
        clients: dict[int, tuple[socket.socket, Callable[[], None]]] = {}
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
                    answer = self._answerer(connection, parse(message, OpenScorer))
                    clients[connection.fileno()] = connection, answer
                    poller.register(connection, select.EPOLLIN)
                    with contextlib.suppress(OSError):
                        protocol.send(connection, self.greeting)
                    continue
                try:
                    clients[descriptor][1]()
                except OSError:
                    poller.unregister(descriptor)
                    clients.pop(descriptor)[0].close()
                    activity.closed += 1
