"""A worker's part in handing its rows to another, so that it can give up its GPU."""

from __future__ import annotations

from madgpu.model.row_layout import RowLayout
from madgpu.protocol.replies import Done
from madgpu.worker.job import Job
from madgpu.worker.spill_file import SpillFile
from madgpu.worker.workloads.keras.data.shard import Shard
from madgpu.worker.workloads.keras.messages.handover import PART, PackedRows, PackRows, TakeRows

_PART_BYTES = 16 * 2**20


class Handover:
    """The rows keep their order, so a seed shuffles them alike on whichever worker has them."""

    def __init__(self, job: Job, shards: dict[str, Shard]) -> None:
        self._job, self._shards = job, shards
        self._arriving: dict[str, SpillFile] = {}

    def pack(self, request: PackRows) -> PackedRows:
        shard = self._shards[request.dataset]
        end = request.start + max(1, _PART_BYTES // (4 * shard.layout.width))
        rows = shard.take(shard.positions[request.start : end])
        self._job.buffers.create(PART, rows.nbytes)[:] = rows.tobytes()
        return PackedRows(shard.layout.columns, end if end < len(shard.positions) else None)

    def take(self, request: TakeRows) -> Done:
        name = request.dataset
        if name not in self._arriving:
            self._arriving[name] = SpillFile(self._job.cache)
        self._arriving[name].append(self._job.buffers.take(PART))
        if request.is_last:
            self._shards[name] = Shard.over(self._arriving.pop(name), RowLayout(request.layout))
        return Done()
