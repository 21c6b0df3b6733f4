"""Values too large for one message, which cross in pieces."""

from __future__ import annotations

from madgpu.protocol import PIECE_BYTES, requests
from madgpu.protocol.replies import Done, Piece


class Buffers:
    def __init__(self) -> None:
        self._named: dict[str, bytearray] = {}

    def incoming(self, last_piece: bytes) -> bytearray:
        """A request's whole payload: the pieces put ahead of it, and its own."""
        data = self._named.pop("in", bytearray())
        data += last_piece
        return data

    def outgoing(self, data: bytearray, piece: int = PIECE_BYTES) -> Piece:
        """The first piece of `data`. `get` fetches the others."""
        self._named["out"] = data
        return self.get(requests.Get(0, "out", piece))

    def put(self, request: requests.Put) -> Done:
        self._named.setdefault(request.buffer, bytearray()).extend(request.payload)
        return Done()

    def get(self, request: requests.Get) -> Piece:
        data = memoryview(self._named[request.buffer])
        return Piece(len(data), bytes(data[request.offset : request.offset + request.piece]))

    def forget(self, request: requests.Forget) -> Done:
        self._named.pop(request.buffer, None)
        return Done()
