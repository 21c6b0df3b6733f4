"""How several workers train one model: by averaging their copies, or by passing it on."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.coordinator.jobs.worker_group import Payload, WorkerGroup
from madgpu.db.coordinator.training.merging import merge
from madgpu.model.description import Json
from madgpu.worker.workloads.keras.messages.training import (
    Build,
    Built,
    Evaluate,
    PassResult,
    Recall,
    Remember,
    Send,
    Tally,
    Train,
)


class Strategy(abc.ABC):
    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Payload) -> None:
        self._group = group
        self._rows = {worker: count for worker, count in sorted(rows.items()) if count}
        # The model's newest state, if the workers have not yet received it.
        self._pending_weights = state
        # For each worker, the rows that it trained on in the last epoch, and its total time.
        self.trained: dict[int, int] = {}
        self.seconds: dict[int, float] = defaultdict(float)
        # The last epoch's time spent waiting for workers to compute, and that epoch's tallies.
        self.epoch_work = 0.0
        self.tallies: list[Tally] = []

    def _take_pending_weights(self) -> Payload:
        pending, self._pending_weights = self._pending_weights, None
        return pending

    async def train(self, request: Train) -> None:
        """Trains for one round, which is an epoch or a part of one."""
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

    async def evaluate(self, request: Evaluate) -> list[Tally]:
        replies = await self._group.ask(request, payload=self._take_pending_weights())
        return [reply.tally for reply in replies.values()]

    @abc.abstractmethod
    async def _round(self, request: Train) -> dict[int, PassResult]: ...

    @abc.abstractmethod
    def _waited(self, seconds: list[float]) -> float: ...

    @abc.abstractmethod
    async def remember(self) -> None:
        """Makes the present state the final one, unless a later one is remembered."""

    @abc.abstractmethod
    async def final_state(self) -> State: ...

    @abc.abstractmethod
    async def present_state(self) -> State:
        """Returns the current state, for a checkpoint.

        Training can go on afterwards, even if `final_state` was called just before this.
        """


class Hopping(Strategy):
    """The model and its optimizer's state visit each shard in turn.

    With one worker the weights never move.
    """

    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Payload) -> None:
        super().__init__(group, rows, state)
        self._send: Send = "nothing" if len(group.workers) == 1 else "all"
        self._holder = min(self._rows)
        self._keeper: int | None = None

    async def _round(self, request: Train) -> dict[int, PassResult]:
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
        await self._group.ask_one(self._keeper, Remember(), stored)

    def progress(self) -> Json:
        return {**super().progress(), "holder": self._holder}

    async def resume(self, progress: Json, state: Payload, remembered: Payload) -> None:
        if progress.get("holder") in self._rows:
            self._holder = progress["holder"]
        await super().resume(progress, state, remembered)

    async def present_state(self) -> State:
        await self._group.ask_one(self._holder, Build(send="all"))
        return State([self._holder])

    async def final_state(self) -> State:
        worker = self._holder if self._keeper is None else self._keeper
        await self._group.ask_one(worker, Recall())
        return State([worker])


class Averaging(Strategy):
    """All workers train at once, and their weights are averaged after each round.

    Each worker keeps its own optimizer state.
    """

    def __init__(
        self, group: WorkerGroup, rows: Mapping[int, int], state: Payload, built: Built
    ) -> None:
        super().__init__(group, rows, state)
        self._built = built

    async def agree_on_weights(self) -> None:
        """Gives all workers the first worker's weights.

        The same seed may give different initial weights on a GPU and on a CPU.
        """
        first = min(self._rows)
        await self._group.ask_one(first, Build(send="weights"))
        await self._merge_weights({first: 1})

    async def _round(self, request: Train) -> dict[int, PassResult]:
        request = replace(request, send="weights")
        each = {worker: replace(request, shard=worker) for worker in self._rows}
        replies = await self._group.ask_each(each, self._take_pending_weights())
        await self._merge_weights({worker: reply.rows for worker, reply in replies.items()})
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return max(seconds)

    async def _merge(self, rows: Mapping[int, int], size: int, to: Collection[int]) -> State:
        return await merge(self._group.cluster, rows, size, self._built.layout, to)

    async def _merge_weights(self, rows: Mapping[int, int]) -> None:
        if any(rows.values()) and (size := self._built.weights_bytes):
            self._pending_weights = await self._merge(rows, size, self._group.workers)

    async def remember(self) -> None:
        await self._group.ask(Remember(), self._rows, self._take_pending_weights())

    async def final_state(self) -> State:
        await self._group.ask(Recall(), payload=self._take_pending_weights())
        return await self._merge(self._rows, self._built.state_bytes, [min(self._rows)])

    async def present_state(self) -> State:
        await self._group.ask(Build(send="all"), payload=self._take_pending_weights())
        return await self._merge(self._rows, self._built.state_bytes, [min(self._rows)])
