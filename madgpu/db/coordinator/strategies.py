"""How several workers train one model: by averaging their copies, or by passing it on."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from madgpu.db.coordinator.worker_group import Pieces, WorkerGroup
from madgpu.db.segment.addresses import HELPER
from madgpu.protocol import PIECE_BYTES, Header, requests
from madgpu.protocol.replies import Passed, Piece, Tally

# The most that one gather brings to the coordinator.
_GATHER_BYTES = 16 * 2**20
_SMALLEST_PIECE = 2**16


class Strategy(abc.ABC):
    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Pieces) -> None:
        self._group = group
        self._rows = {worker: count for worker, count in sorted(rows.items()) if count}
        # The newest state, as far as it has not yet reached the workers.
        self._pending_weights = state
        # By worker: the rows of its last epoch, and its time in all.
        self.trained: dict[int, int] = {}
        self.seconds: dict[int, float] = defaultdict(float)
        # How much of the last epoch was spent waiting for workers to compute.
        self.epoch_work = 0.0

    def _take_pending_weights(self) -> Pieces:
        pending, self._pending_weights = self._pending_weights, None
        return pending

    async def train_epoch(self, request: requests.Train) -> list[Tally]:
        self.trained, self.epoch_work = defaultdict(int), 0.0
        tallies = []
        for part in range(request.parts):
            finished = await self._round(replace(request, part=part))
            self.epoch_work += self._waited([reply.seconds for reply in finished.values()])
            for worker, reply in finished.items():
                self.trained[worker] += reply.rows
                self.seconds[worker] += reply.seconds
                tallies.append(reply.tally)
        return tallies

    async def evaluate(self) -> list[Tally]:
        request = requests.Evaluate("validation")
        replies = await self._group.ask(request, payload=self._take_pending_weights())
        return [reply.tally for reply in replies.values()]

    @abc.abstractmethod
    async def _round(self, request: requests.Train) -> dict[int, Passed]: ...

    @abc.abstractmethod
    def _waited(self, seconds: list[float]) -> float: ...

    @abc.abstractmethod
    async def remember(self) -> None:
        """Makes the present state the final one, unless a later one is remembered."""

    @abc.abstractmethod
    async def final_state(self) -> AsyncIterator[bytes]: ...


class Hopping(Strategy):
    """The model and its optimizer's state visit each shard in turn.

    With one worker the weights never move.
    """

    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Pieces) -> None:
        super().__init__(group, rows, state)
        self._send: requests.Send = "nothing" if len(group.workers) == 1 else "all"
        self._holder = min(self._rows)
        self._keeper: int | None = None

    async def _round(self, request: requests.Train) -> dict[int, Passed]:
        workers, replies = list(self._rows), {}
        # Each round starts where the last one ended, so that no shard is always the last.
        start = workers.index(self._holder)
        for worker in workers[start:] + workers[:start]:
            visit = replace(request, shard=worker, send=self._send)
            reply = await self._group.ask_one(worker, visit, self._take_pending_weights())
            self._pending_weights, self._holder = self._group.download(worker, reply), worker
            replies[worker] = replace(reply, payload=b"")
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return sum(seconds)

    async def remember(self) -> None:
        self._keeper = self._holder
        await self._group.ask_one(self._keeper, requests.Remember())

    async def final_state(self) -> AsyncIterator[bytes]:
        worker = self._holder if self._keeper is None else self._keeper
        return self._group.download(worker, await self._group.ask_one(worker, requests.Recall()))


class Averaging(Strategy):
    """All train at once, and the weights are merged. Each keeps its own optimizer's state."""

    def __init__(
        self, group: WorkerGroup, rows: Mapping[int, int], state: Pieces, layout: Header
    ) -> None:
        super().__init__(group, rows, state)
        self._layout = layout
        share = min(PIECE_BYTES, _GATHER_BYTES // len(self._rows))
        self._piece = max(_SMALLEST_PIECE, share - share % 8)

    async def _round(self, request: requests.Train) -> dict[int, Passed]:
        request = replace(request, send="weights", piece=self._piece)
        each = {worker: replace(request, shard=worker) for worker in self._rows}
        replies = await self._group.ask_each(each, self._take_pending_weights())
        rows = {worker: reply.rows for worker, reply in replies.items()}
        if any(rows.values()):
            self._pending_weights = await self._merge(replies, rows)
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return max(seconds)

    async def _merge(
        self, replies: Mapping[int, Piece], rows: Mapping[int, float]
    ) -> AsyncIterator[bytes]:
        group, workers = self._group, list(self._rows)
        size, weights = replies[workers[0]].size, [rows[worker] for worker in workers]
        for offset in range(0, size, self._piece):
            if offset:
                replies = await group.ask(requests.Get(offset, piece=self._piece), workers)
            pieces = b"".join(replies[worker].payload for worker in workers)
            merge = requests.Merge(offset, size, weights, self._layout, pieces)
            merged = await group.ask_helper(merge)
        return group.download(HELPER, merged)

    async def remember(self) -> None:
        await self._group.ask(requests.Remember(), self._rows, self._take_pending_weights())

    async def final_state(self) -> AsyncIterator[bytes]:
        recall = requests.Recall(self._piece)
        replies = await self._group.ask(recall, self._rows, self._take_pending_weights())
        return await self._merge(replies, self._rows)
