"""How several workers train one model: by averaging their copies, or by passing it on."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.coordinator.jobs.worker_group import Payload, WorkerGroup
from madgpu.db.coordinator.training.merging import merge
from madgpu.db.coordinator.training.shards import Shards
from madgpu.model.description import Json
from madgpu.protocol import requests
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

# The buffer in which a model's state waits while its worker is changed.
_MOVING = "moving state"


class Strategy(abc.ABC):
    def __init__(self, group: WorkerGroup, rows: Mapping[int, int], state: Payload) -> None:
        self._group = group
        self._rows = {worker: count for worker, count in sorted(rows.items()) if count}
        # The model's newest state, if the workers have not yet received it.
        self._pending_weights = state
        # For each worker, the rows that it trained on in the last epoch and in the one before, and
        # its total time.
        self._trained: dict[int, int] = {}
        self._trained_before: dict[int, int] = {}
        self.seconds: dict[int, float] = defaultdict(float)
        # The last epoch's time spent waiting for workers to compute, and that epoch's tallies.
        self.epoch_work = 0.0
        self.tallies: list[Tally] = []

    @property
    def rows_in_an_epoch(self) -> dict[int, int]:
        """Each worker's rows in the last epoch, or in the one before if the last was cut short."""
        return max(self._trained, self._trained_before, key=lambda rows: sum(rows.values()))

    def _take_pending_weights(self) -> Payload:
        pending, self._pending_weights = self._pending_weights, None
        return pending

    async def train(self, request: Train) -> None:
        """Trains for one round, which is an epoch or a part of one."""
        if not request.part:
            self._trained_before = self._trained
            self._trained, self.epoch_work, self.tallies = defaultdict(int), 0.0, []
        finished = await self._round(request)
        self.epoch_work += self._waited([reply.seconds for _, reply in finished])
        for worker, reply in finished:
            self._trained[worker] += reply.rows
            self.tallies.append(self._tally_of(worker, reply))

    def progress(self) -> Json:
        return {
            "trained": list(self._trained.items()),
            "trained_before": list(self._trained_before.items()),
            "seconds": list(self.seconds.items()),
            "tallies": self.tallies,
        }

    async def resume(self, progress: Json, state: Payload, remembered: Payload) -> None:
        self._trained, self.tallies = defaultdict(int, progress["trained"]), progress["tallies"]
        self._trained_before = dict(progress["trained_before"])
        self.seconds.update(progress["seconds"])
        if remembered:
            self._pending_weights = remembered
            await self.remember()
        self._pending_weights = state

    async def evaluate(self, request: Evaluate) -> list[Tally]:
        replies = await self._group.ask(request, payload=self._take_pending_weights())
        return [self._tally_of(*each) for each in replies.items()]

    def _tally_of(self, worker: int, reply: PassResult) -> Tally:
        self.seconds[worker] += reply.seconds
        return reply.tally

    @abc.abstractmethod
    async def _round(self, request: Train) -> list[tuple[int, PassResult]]:
        """Returns the result of each pass over a shard, with the worker that made it."""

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

    With one worker the weights never move. Only one worker computes at a time, so the job shrinks
    to one GPU as soon as another job waits for any of them.
    """

    def __init__(
        self, group: WorkerGroup, rows: Mapping[int, int], state: Payload, shards: Shards
    ) -> None:
        super().__init__(group, rows, state)
        self._shards = shards
        self._send: Send = "nothing" if len(group.workers) == 1 else "all"
        self._last_shard = min(self._rows)
        # The worker that has the remembered state.
        self._keeper: int | None = None

    @property
    def _holder(self) -> int:
        """The worker that has the newest state."""
        return self._shards.holders[self._last_shard]

    async def _round(self, request: Train) -> list[tuple[int, PassResult]]:
        shards, replies = list(self._rows), []
        # Each round starts where the last one ended, so that no shard is always the last.
        start = shards.index(self._last_shard)
        for shard in shards[start:] + shards[:start]:
            self._last_shard = shard
            worker, dataset = self._holder, self._shards.dataset(shard, "train")
            visit = replace(request, shard=shard, dataset=dataset, send=self._send)
            reply = await self._group.ask_one(worker, visit, self._take_pending_weights())
            replies.append((worker, reply))
            if self._send == "all":
                self._pending_weights = State([worker])
            if awaited := self._shards.awaited_workers():
                await self._shrink(awaited)
        return replies

    async def _shrink(self, awaited: list[int]) -> None:
        group = self._group
        on_gpus = [worker for worker, each in group.workers.items() if each.gpu]
        staying, *leaving = sorted(on_gpus, key=lambda w: (w in awaited, w != self._holder))
        await group.ask_one(staying, requests.Keep(_MOVING), await self.present_state())
        if self._keeper in leaving:
            await group.ask_one(staying, Remember(), await self.final_state())
            self._keeper = staying
        self._pending_weights = State([staying], _MOVING)
        await group.ask_one(staying, Build(), self._pending_weights)
        await self._shards.hand_over(leaving, [staying])
        await group.release(leaving)

    async def evaluate(self, request: Evaluate) -> list[Tally]:
        own = await super().evaluate(request)
        for shard, holder in self._shards.holders.items():
            if holder != shard:
                moved = replace(request, dataset=self._shards.dataset(shard, request.dataset))
                own.append(self._tally_of(holder, await self._group.ask_one(holder, moved)))
        return own

    def _waited(self, seconds: list[float]) -> float:
        return sum(seconds)

    async def remember(self) -> None:
        self._keeper = self._holder
        stored = None if isinstance(self._pending_weights, State) else self._take_pending_weights()
        await self._group.ask_one(self._keeper, Remember(), stored)

    def progress(self) -> Json:
        return {**super().progress(), "last_shard": self._last_shard}

    async def resume(self, progress: Json, state: Payload, remembered: Payload) -> None:
        if progress.get("last_shard") in self._rows:
            self._last_shard = progress["last_shard"]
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

    async def _round(self, request: Train) -> list[tuple[int, PassResult]]:
        request = replace(request, send="weights")
        each = {worker: replace(request, shard=worker) for worker in self._rows}
        replies = await self._group.ask_each(each, self._take_pending_weights())
        await self._merge_weights({worker: reply.rows for worker, reply in replies.items()})
        return list(replies.items())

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


class MemberHopping(Averaging):
    """An ensemble's members are divided into groups, which hop among the shards side by side.

    Every member takes the same steps as on one worker. Only the layers that all members share are
    averaged. Averaging whole networks instead raised the error by a tenth on a large table.

    A round has one turn for each worker, in which every group visits another shard.
    """

    def __init__(
        self,
        group: WorkerGroup,
        rows: Mapping[int, int],
        state: Payload,
        built: Built,
        members: int,
    ) -> None:
        super().__init__(group, rows, state, built)
        count = len(self._rows)
        # A job that resumes on more workers than it has members leaves some groups empty.
        self._groups = [(members * n // count, members * (n + 1) // count) for n in range(count)]

    async def _round(self, request: Train) -> list[tuple[int, PassResult]]:
        groups, workers = self._groups, list(self._rows)
        busy = sum(first < end for first, end in groups)
        counted = []
        for turn in range(len(workers)):
            visits = {
                worker: replace(request, shard=worker, members=(first, end, busy))
                for worker, (first, end) in zip(workers[turn:] + workers[:turn], groups)
                if first < end
            }
            replies = await self._group.ask_each(visits, self._take_pending_weights())
            self._pending_weights = await self._merge(
                dict.fromkeys(visits, 1), self._built.state_bytes, self._group.workers
            )
            # Each row must count once, so the training figures are those of the last group.
            *others, last = visits
            counted.append((last, replies[last]))
            for worker in others:
                self.seconds[worker] += replies[worker].seconds
        return counted

    def _waited(self, seconds: list[float]) -> float:
        return sum(seconds)
