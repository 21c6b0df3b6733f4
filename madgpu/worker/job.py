"""What a worker holds for the length of one job, and the buffers that large values cross in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from madgpu.protocol import PIECE_BYTES, Header, Launch, Message
from madgpu.worker.data.spill_file import Cache

if TYPE_CHECKING:
    from madgpu.worker.data.loading import Intake
    from madgpu.worker.data.shard import Shard
    from madgpu.worker.keras.learner import Learner
    from madgpu.worker.merging import Merge
    from madgpu.worker.sampling import Study


class Job:
    intake: Intake
    learner: Learner
    study: Study
    merge: Merge

    def __init__(self, launch: Launch) -> None:
        self.cache = Cache(launch.cache_dir, launch.cache_mb * 2**20)
        self.shards: dict[str, Shard] = {}
        self.buffers: dict[str, bytearray] = {}
        self.remembered = bytearray()
        self.predictions: Iterator[bytes] | None = None

    def incoming(self, request: Message) -> bytearray:
        """A request's whole payload: the pieces put ahead of it, and its own."""
        data = self.buffers.pop("in", bytearray())
        data += request.payload
        return data

    def outgoing(self, request: Message, header: Header, data: bytearray) -> Message:
        """A reply with the first piece of `data`; `get` fetches the others."""
        self.buffers["out"] = data
        first = bytes(memoryview(data)[: request.header.get("piece", PIECE_BYTES)])
        return Message({**header, "size": len(data)}, first)

    def close(self) -> None:
        self.cache.close()


def put(job: Job, request: Message) -> Message:
    job.buffers.setdefault(request.header["buffer"], bytearray()).extend(request.payload)
    return Message({})


def get(job: Job, request: Message) -> Message:
    data = memoryview(job.buffers[request.header["buffer"]])
    start = request.header["offset"]
    return Message({"size": len(data)}, bytes(data[start : start + request.header["piece"]]))


def forget(job: Job, request: Message) -> Message:
    job.buffers.pop(request.header["buffer"], None)
    return Message({})
