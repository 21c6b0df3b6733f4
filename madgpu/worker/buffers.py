"""Values too large for one message. Each is a file in memory, which a host's workers can share."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections.abc import Iterator

from madgpu.common import memory_file
from madgpu.common.errors import WORKER_FAILED, MadgpuError
from madgpu.protocol import PIECE_BYTES, replies, requests
from madgpu.protocol.replies import Done, Packet, Piece

# Greenplum's motions are as fast with packets of this size as with larger ones, and need less
# memory.
_PACKET_BYTES = 2**20


class _File:
    def __init__(self, descriptor: int | None = None, missing: int = 0) -> None:
        self.descriptor = memory_file.create("madgpu-weights") if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        # The bytes that have yet to be delivered.
        self.missing = missing

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[written:], offset + written

    def view(self, access: int = mmap.PROT_READ) -> memoryview:
        if not self.size:
            return memoryview(bytearray())
        return memoryview(
            mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, access)
        )


class Buffers:
    """A worker's buffers. A complete one is never changed, as another worker may be reading it."""

    def __init__(self) -> None:
        self._named: dict[str, _File] = {}
        self._delivering = threading.Lock()

    def _complete(self, name: str) -> _File:
        file = self._named.get(name)
        if file is None or file.missing:
            raise MadgpuError(
                f"the weights did not all reach the worker ({name}); run the statement again",
                WORKER_FAILED,
            )
        return file

    def create(self, name: str, size: int) -> memoryview:
        """Makes a buffer for the caller to fill."""
        file = self._named[name] = _File()
        os.ftruncate(file.descriptor, size)
        return file.view(mmap.PROT_READ | mmap.PROT_WRITE)

    def view(self, name: str) -> memoryview:
        return self._complete(name).view()

    def take(self, name: str) -> memoryview:
        view = self.view(name)
        del self._named[name]
        return view

    def rename(self, name: str, new_name: str) -> None:
        self._named[new_name] = self._named.pop(name)

    def drop(self, name: str) -> None:
        self._named.pop(name, None)

    def incoming(self, last_piece: bytes) -> memoryview:
        """A request's whole payload: what was put or lent ahead of it, and its own."""
        if requests.INCOMING not in self._named:
            return memoryview(last_piece)
        self.put(requests.Put(last_piece))
        return self.take(requests.INCOMING)

    def outgoing(self, data: bytes | bytearray) -> Piece:
        """The first piece of `data`. `get` fetches the others."""
        self._named[requests.OUTGOING] = file = _File()
        file.write(data, 0)
        return self.get(requests.Get(0))

    def put(self, request: requests.Put) -> Done:
        if requests.INCOMING not in self._named:
            self._named[requests.INCOMING] = _File()
        file = self._named[requests.INCOMING]
        file.write(request.payload, file.size)
        return Done()

    def get(self, request: requests.Get) -> Piece:
        file, length = self._complete(request.buffer), min(request.piece, PIECE_BYTES)
        return Piece(file.size, os.pread(file.descriptor, length, request.offset))

    def keep(self, request: requests.Keep) -> Done:
        self.put(requests.Put(request.payload))
        self.rename(requests.INCOMING, request.buffer)
        return Done()

    def forget(self, request: requests.Forget) -> Done:
        self.drop(request.buffer)
        return Done()

    def lend(self, request: requests.LendBuffer) -> replies.LentBuffer:
        return replies.LentBuffer([self._complete(request.buffer).descriptor])

    def adopt(self, request: requests.AdoptBuffer) -> Done:
        self._named[request.buffer] = _File(*request.descriptors)
        return Done()

    def send(self, request: requests.SendBuffer) -> replies.Outbox:
        size = self._complete(request.buffer).size
        whole = (Packet(to, request.buffer, 0, size, request.into, 0, size) for to in request.to)
        return outbox(list(whole))

    def deliver(self, request: requests.Deliver) -> Done:
        self.fill(request.buffer, request.size, request.offset, request.payload)
        return Done()

    def fill(self, name: str, size: int, offset: int, part: bytes | memoryview) -> None:
        """Writes a part of a buffer. Parts come in any order, and a complete buffer is replaced."""
        with self._delivering:
            if name not in self._named or not self._named[name].missing:
                self._named[name] = _File(missing=size)
            self._named[name].write(part, offset)
            self._named[name].missing -= len(part)


def outbox(ranges: list[Packet]) -> replies.Outbox:
    """Cuts the ranges into packets, and interleaves them so that all receivers are kept busy."""

    def packets() -> Iterator[Packet]:
        for skip in range(0, max((each.length for each in ranges), default=0), _PACKET_BYTES):
            for each in ranges:
                if skip < each.length:
                    length = min(_PACKET_BYTES, each.length - skip)
                    yield each._replace(start=each.start + skip, length=length, at=each.at + skip)

    return replies.Outbox(list(packets()))
