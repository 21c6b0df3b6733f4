"""How several workers train one model: by averaging their copies, or by passing it on."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from madgpu.db.coordinator import transfers
from madgpu.db.coordinator.transfers import State
from madgpu.db.coordinator.worker_group import Payload, WorkerGroup
from madgpu.model.description import Json
from madgpu.protocol import requests
from madgpu.protocol.replies import Built, Passed, Tally


class Strategy(abc.ABC):
    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Payload) -> None:
        self._group = group
        self._rows = {worker: count for worker, count in sorted(rows.items()) if count}
        # The newest state, as far as it has not yet reached the workers.
        self._pending_weights = state
        # By worker: the rows of its last epoch, and its time in all.
        self.trained: dict[int, int] = {}
        self.seconds: dict[int, float] = defaultdict(float)
        # Of the last epoch: the time spent waiting for workers to compute, and its tallies.
        self.epoch_work = 0.0
        self.tallies: list[Tally] = []

    def _take_pending_weights(self) -> Payload:
        pending, self._pending_weights = self._pending_weights, None
        return pending

    async def train(self, request: requests.Train) -> None:
        """One round."""
        if not request.part:
            self.trained, self.epoch_work, self.tallies = defaultdict(int), 0.0, []
        finished = await self._round(request)
        self.epoch_work += self._waited([reply.seconds for reply in finished.values()])
        for worker, reply in finished.items():
            self.trained[worker] += reply.rows
            self.seconds[worker] += reply.seconds
            self.tallies.append(reply.tally)

    def progress(self) -> Json:
        by_worker = {"trained": list(self.trained.items()), "seconds": list(self.seconds.items())}
        return {**by_worker, "tallies": self.tallies}

    async def resume(self, progress: Json, state: Payload, remembered: Payload) -> None:
        self.trained, self.tallies = defaultdict(int, progress["trained"]), progress["tallies"]
        self.seconds.update(progress["seconds"])
        if remembered:
            self._pending_weights = remembered
            await self.remember()
        self._pending_weights = state

    async def evaluate(self, request: requests.Evaluate) -> list[Tally]:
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
    async def final_state(self) -> State: ...

    @abc.abstractmethod
    async def present_state(self) -> State:
        """Training can go on after this, or after `final_state` and then this."""


class Hopping(Strategy):
    """The model and its optimizer's state visit each shard in turn.

    With one worker the weights never move.
    """

    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Payload) -> None:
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
            replies[worker] = await self._group.ask_one(worker, visit, self._take_pending_weights())
            self._holder = worker
            if self._send == "all":
                self._pending_weights = State([worker])
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return sum(seconds)

    async def remember(self) -> None:
        self._keeper = self._holder
        stored = None if isinstance(self._pending_weights, State) else self._take_pending_weights()
        await self._group.ask_one(self._keeper, requests.Remember(), stored)

    def progress(self) -> Json:
        return {**super().progress(), "holder": self._holder}

    async def resume(self, progress: Json, state: Payload, remembered: Payload) -> None:
        if progress.get("holder") in self._rows:
            self._holder = progress["holder"]
        await super().resume(progress, state, remembered)

    async def present_state(self) -> State:
        await self._group.ask_one(self._holder, requests.Build(send="all"))
        return State([self._holder])

    async def final_state(self) -> State:
        worker = self._holder if self._keeper is None else self._keeper
        await self._group.ask_one(worker, requests.Recall())
        return State([worker])


class Averaging(Strategy):
    """All train at once, and the weights are merged. Each keeps its own optimizer's state."""

    def __init__(
        self, group: WorkerGroup, rows: Mapping[int, int], state: Payload, built: Built
    ) -> None:
        super().__init__(group, rows, state)
        self._built = built

    async def agree_on_weights(self) -> None:
        """One seed need not give the same start on a GPU and on a CPU."""
        first = min(self._rows)
        await self._group.ask_one(first, requests.Build(send="weights"))
        await self._merge_weights({first: 1})

    async def _round(self, request: requests.Train) -> dict[int, Passed]:
        request = replace(request, send="weights")
        each = {worker: replace(request, shard=worker) for worker in self._rows}
        replies = await self._group.ask_each(each, self._take_pending_weights())
        await self._merge_weights({worker: reply.rows for worker, reply in replies.items()})
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return max(seconds)

    async def _merge(self, rows: Mapping[int, int], size: int, to: Collection[int]) -> State:
        return await transfers.merge(self._group.cluster, rows, size, self._built.layout, to)

    async def _merge_weights(self, rows: Mapping[int, int]) -> None:
        if any(rows.values()) and (size := self._built.weights_bytes):
            self._pending_weights = await self._merge(rows, size, self._group.workers)

    async def remember(self) -> None:
        await self._group.ask(requests.Remember(), self._rows, self._take_pending_weights())

    async def final_state(self) -> State:
        await self._group.ask(requests.Recall(), payload=self._take_pending_weights())
        return await self._merge(self._rows, self._built.state_bytes, [min(self._rows)])

    async def present_state(self) -> State:
        await self._group.ask(requests.Build(send="all"), payload=self._take_pending_weights())
        return await self._merge(self._rows, self._built.state_bytes, [min(self._rows)])
