"""Which worker has which shard of the rows.

A shard is named after the worker that loaded it. A worker whose GPU another job waits for can hand
its shards to another worker, and end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from madgpu.db.coordinator.jobs import transfers
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.protocol import requests
from madgpu.worker.workloads.keras.messages.handover import PART, PackRows, TakeRows


class Shards:
    def __init__(self, group: WorkerGroup, validates: bool) -> None:
        self._group = group
        self._datasets = ["train", "validation"] if validates else ["train"]
        self.holders = {worker: worker for worker in sorted(group.workers)}

    def dataset(self, shard: int, name: str) -> str:
        """Returns the name under which the shard's holder knows one of its datasets."""
        return name if self.holders[shard] == shard else f"{name} of shard {shard}"

    def awaited_workers(self) -> list[int]:
        """Returns the workers whose GPUs other jobs are waiting for."""
        on_gpus = {w: each.gpu.uuid for w, each in self._group.workers.items() if each.gpu}
        if len(on_gpus) < 2:
            return []
        job = self._group.job
        awaited = job.queue().line.awaited_of(job.entry)
        return [worker for worker, uuid in on_gpus.items() if uuid in awaited]

    async def hand_over(self, leaving: Collection[int], staying: Sequence[int]) -> None:
        """Spreads the shards of the workers that leave over those that stay."""
        for shard, holder in self.holders.items():
            if holder in leaving:
                taker = min(staying, key=Counter(self.holders.values()).__getitem__)
                names = [self.dataset(shard, each) for each in self._datasets]
                self.holders[shard] = taker
                for name, each in zip(names, self._datasets):
                    await self._copy(holder, name, taker, self.dataset(shard, each))
        self._group.session.notice(
            f"another job waits for GPUs that this job cannot keep busy, so {len(leaving)} of its "
            "workers hand their rows to the others, and end"
        )

    async def _copy(self, giver: int, name: str, taker: int, new_name: str) -> None:
        start: int | None = 0
        while start is not None:
            part = await self._group.ask_one(giver, PackRows(name, start))
            start = part.next_start
            await copy_buffer(self._group, transfers.State([giver], PART), taker)
            await self._group.ask_one(taker, TakeRows(new_name, part.layout, start is None))


async def copy_buffer(group: WorkerGroup, state: transfers.State, to: int) -> None:
    """Gives another worker the buffer, under the same name.

    The worker may be busy with a step, so the buffer must not arrive as a request's payload.
    """
    (loan,) = (await transfers.bring(group.cluster, state, [to]))[to]
    check = requests.Get(0, state.buffer, piece=0)
    await group.cluster.call({to: check}, {to: [loan._replace(into=state.buffer)]})
