"""A database process's connection to the scorer of one model: see `scorer/service.py`."""

from __future__ import annotations

import array
import math
import select
import socket
from collections.abc import Callable

from madgpu import protocol
from madgpu.common.errors import WORKER_FAILED, MadgpuError
from madgpu.common.version import VERSION
from madgpu.devices.host.fork_servers import POLL_MS, ForkServer, Pause
from madgpu.devices.host.installation import Installation
from madgpu.protocol import Program
from madgpu.protocol.typed import parse
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.row_format import Status

# A scorer may have died, or been stopped because it was idle or its memory was needed. Scoring has
# no side effects, so the row is then sent to a new scorer.
_ATTEMPTS = 3
# These are plain integers, because working with an enum takes about as long as sending a row.
_FAILED = int(Status.FAILED)
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class ScoringService(ForkServer):
    _MODULE = "madgpu.scorer.service"
    _DESCRIBED = "the scoring service"

    def __init__(self, installation: Installation) -> None:
        super().__init__(installation, VERSION, Program("keras", "tensorflow"), real_gpu=False)


class _Channel:
    """A socket whose waits are all short, so that a cancel is noticed soon."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        self._poll = poller.poll

    async def readable(self, pause: Pause) -> None:
        await self._ready(select.POLLIN, pause)

    async def _ready(self, event: int, pause: Pause) -> None:
        poller = select.poll()
        poller.register(self.socket, event)
        while not poller.poll(POLL_MS):
            await pause()

    async def exchange(self, row: bytes, size: int, pause: Pause) -> bytes:
        rest: bytes | memoryview = row
        while True:
            try:
                if (sent := self.socket.send(rest, _AT_ONCE)) == len(rest):
                    break
                rest = memoryview(rest)[sent:]
            except BlockingIOError:
                await self._ready(select.POLLOUT, pause)
        reply = b""
        while len(reply) < size:
            if not self._poll(POLL_MS):
                await pause()
                continue
            if not (part := self.socket.recv(size - len(reply))):
                raise ConnectionResetError("the scorer closed the connection")
            reply += part
        return reply


class Scorer:
    def __init__(self, installation: Installation, opening: Callable[[], OpenScorer]) -> None:
        self._installation, self._opening = installation, opening
        self._channel: _Channel | None = None
        self._reply_bytes = 0
        # These two come from `ScorerOpened`, and are known once a row has been scored.
        self.shapes: list[list[int]] = []
        self.refusal: str | None = None

    async def _open(self, pause: Pause) -> _Channel:
        request = self._opening()
        channel = _Channel(await ScoringService(self._installation).reach(pause))
        try:
            protocol.send(channel.socket, request.to_message())
            await channel.readable(pause)
            greeting = parse(protocol.receive(channel.socket), ScorerOpened)
            self.shapes, self.refusal = greeting.shapes, greeting.refusal
        except BaseException:
            channel.socket.close()
            raise
        self._reply_bytes = 1 + 8 * sum(map(math.prod, self.shapes))
        return channel

    async def score(self, row: bytes, pause: Pause) -> tuple[int, list[float]]:
        """Returns a `Status`, and the numbers of the prediction."""
        for _ in range(_ATTEMPTS):
            # The channel is kept only after a whole reply has been read. Otherwise the reply to a
            # cancelled row could be taken for the next row's.
            channel, self._channel = self._channel, None
            try:
                channel = channel or await self._open(pause)
                reply = await channel.exchange(row, self._reply_bytes, pause)
                if reply[0] == _FAILED:
                    protocol.receive(channel.socket).raise_if_error()
                self._channel, channel = channel, None
                return reply[0], array.array("d", reply[1:]).tolist()
            except OSError:
                continue
            finally:
                if channel:
                    channel.socket.close()
        raise MadgpuError(
            f"the model's scoring process ended {_ATTEMPTS} times on the same row; check the "
            "host's free memory and its setting scoring_mb, or use madgpu.predict",
            WORKER_FAILED,
        )

    def close(self) -> None:
        if self._channel:
            self._channel.socket.close()
        self._channel = None
