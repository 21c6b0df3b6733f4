"""A database process's connection to the scorer of one model: see `scorer/service.py`."""

from __future__ import annotations

import array
import math
import select
import socket
from collections.abc import Callable

import madgpu
from madgpu import protocol
from madgpu.errors import WORKER_FAILED, MadgpuError
from madgpu.host.fork_servers import POLL_MS, ForkServer, Pause
from madgpu.host.installation import Installation
from madgpu.protocol import replies, requests
from madgpu.protocol.scoring import Status
from madgpu.protocol.typed import parse

# A scorer may have been dropped as idle or to make room, or have died. Scoring has no effects, so
# the row is sent to a new one.
_ATTEMPTS = 3


class ScoringService(ForkServer):
    _MODULE = "madgpu.scorer.service"
    _DESCRIBED = "the scoring service"

    def __init__(self, installation: Installation) -> None:
        super().__init__(installation, madgpu.__version__, "tensorflow", real_gpu=False)


class _Channel:
    """No wait blocks for long, so that a cancel gets in."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    async def readable(self, pause: Pause) -> None:
        while not self._poller.poll(POLL_MS):
            await pause()

    async def exchange(self, row: bytes, size: int, pause: Pause) -> bytes:
        rest = memoryview(row)
        while rest:
            try:
                rest = rest[self.socket.send(rest, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(self.socket, select.POLLOUT)
                if not writable.poll(POLL_MS):
                    await pause()
        reply = b""
        while len(reply) < size:
            if not self._poller.poll(POLL_MS):
                await pause()
                continue
            if not (part := self.socket.recv(size - len(reply))):
                raise ConnectionResetError("the scorer closed the connection")
            reply += part
        return reply


class Scorer:
    def __init__(
        self, installation: Installation, opening: Callable[[], requests.OpenScorer]
    ) -> None:
        self._installation, self._opening = installation, opening
        self._channel: _Channel | None = None
        self._reply_bytes = 0
        # See `replies.Scorer`. They are known once a row has been scored.
        self.shapes: list[list[int]] = []
        self.refusal: str | None = None

    async def _open(self, pause: Pause) -> _Channel:
        request = self._opening()
        channel = _Channel(await ScoringService(self._installation).reach(pause))
        try:
            protocol.send(channel.socket, request.to_message())
            await channel.readable(pause)
            greeting = parse(protocol.receive(channel.socket), replies.Scorer)
            self.shapes, self.refusal = greeting.shapes, greeting.refusal
        except BaseException:
            channel.socket.close()
            raise
        self._reply_bytes = 1 + 8 * sum(map(math.prod, self.shapes))
        return channel

    async def score(self, row: bytes, pause: Pause) -> tuple[int, list[float]]:
        """A `Status`, and the numbers."""
        for _ in range(_ATTEMPTS):
            # It is put back only after a whole reply, so a cancelled row's never answers the next.
            channel, self._channel = self._channel, None
            try:
                channel = channel or await self._open(pause)
                reply = await channel.exchange(row, self._reply_bytes, pause)
                if reply[0] == Status.FAILED:
                    protocol.receive(channel.socket).raise_if_error()
                self._channel, channel = channel, None
                return reply[0], array.array("d", reply[1:]).tolist()
            except OSError:
                continue
            finally:
                if channel:
                    channel.socket.close()
        raise MadgpuError(
            f"the model's scoring process ended {_ATTEMPTS} times over one row; check the host's "
            "free memory and its setting scoring_mb, or use madgpu.predict",
            WORKER_FAILED,
        )

    def close(self) -> None:
        if self._channel:
            self._channel.socket.close()
        self._channel = None
