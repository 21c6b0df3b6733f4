"""How several workers train one model: by averaging their copies, or by passing it on."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from madgpu.db.coordinator.cluster import HELPER
from madgpu.db.coordinator.worker_group import Crew
from madgpu.db.segment.service import Replies
from madgpu.protocol import PIECE_BYTES, Header, Message

Tally = list[float]

# The most that one gather brings to the coordinator.
_GATHER_BYTES = 16 * 2**20
_SMALLEST_PIECE = 2**16


def add_up(replies: Iterable[Message]) -> Tally:
    return [sum(values) for values in zip(*(reply.header["tally"] for reply in replies))]


class Strategy(abc.ABC):
    def __init__(self, crew: Crew, rows: Mapping[int, int], state: Iterable[bytes]) -> None:
        self._crew = crew
        self._rows = {worker: count for worker, count in sorted(rows.items()) if count}
        # The newest state, as far as it has not yet reached the workers.
        self._news = state
        # By worker: the rows of its last epoch, and its time in all.
        self.trained: dict[int, int] = {}
        self.seconds: dict[int, float] = defaultdict(float)
        # How much of the last epoch was spent waiting for workers to compute.
        self.epoch_work = 0.0

    def _take_news(self) -> Iterable[bytes]:
        news, self._news = self._news, ()
        return news

    def train_epoch(self, parts: int, arguments: Header) -> Tally:
        self.trained, self.epoch_work = defaultdict(int), 0.0
        replies = []
        # A last batch of a few rows is a full step in a poor direction, and each shard has one.
        arguments = {**arguments, "even_batches": len(self._rows) > 1}
        for part in range(parts):
            finished = self._round({**arguments, "part": part, "parts": parts})
            self.epoch_work += self._waited([r.header["seconds"] for r in finished.values()])
            for worker, reply in finished.items():
                self.trained[worker] += round(reply.header["tally"][1])
                self.seconds[worker] += reply.header["seconds"]
                replies.append(Message(reply.header))
        return add_up(replies)

    def evaluate(self) -> Tally:
        replies = self._crew.ask("evaluate", payload=self._take_news(), dataset="validation")
        return add_up(replies.values())

    @abc.abstractmethod
    def _round(self, arguments: Header) -> Replies: ...

    @abc.abstractmethod
    def _waited(self, seconds: list[float]) -> float: ...

    @abc.abstractmethod
    def remember(self) -> None:
        """Makes the present state the final one, unless a later one is remembered."""

    @abc.abstractmethod
    def final_state(self) -> Iterator[bytes]: ...


class Hopping(Strategy):
    """The model and its optimizer's state visit each shard in turn. One worker needs no visits."""

    def __init__(self, crew: Crew, rows: Mapping[int, int], state: Iterable[bytes]) -> None:
        super().__init__(crew, rows, state)
        self._alone = len(crew.workers) == 1
        self._holder = self._keeper = min(self._rows)
        self._remembered = False

    def _round(self, arguments: Header) -> Replies:
        workers, replies = list(self._rows), {}
        # Each round starts where the last one ended, so no shard always has the last word.
        start = workers.index(self._holder)
        for worker in workers[start:] + workers[:start]:
            send = None if self._alone else "all"
            reply = self._crew.ask_one(worker, "train", self._take_news(), send=send, **arguments)
            self._news, self._holder = self._crew.download(worker, reply), worker
            replies[worker] = Message(reply.header)
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return sum(seconds)

    def remember(self) -> None:
        self._keeper, self._remembered = self._holder, True
        self._crew.ask_one(self._keeper, "remember")

    def final_state(self) -> Iterator[bytes]:
        worker = self._keeper if self._remembered else self._holder
        return self._crew.download(worker, self._crew.ask_one(worker, "recall"))


class Averaging(Strategy):
    """All train at once, and the weights are merged. Each keeps its own optimizer's state."""

    def __init__(
        self, crew: Crew, rows: Mapping[int, int], state: Iterable[bytes], layout: Header
    ) -> None:
        super().__init__(crew, rows, state)
        self._layout = layout
        share = min(PIECE_BYTES, _GATHER_BYTES // len(self._rows))
        self._piece = max(_SMALLEST_PIECE, share - share % 8)

    def _ask(self, op: str, **arguments: Any) -> Replies:
        return self._crew.ask(op, self._rows, self._take_news(), piece=self._piece, **arguments)

    def _round(self, arguments: Header) -> Replies:
        replies = self._ask("train", send="weights", **arguments)
        rows = {worker: reply.header["tally"][1] for worker, reply in replies.items()}
        if any(rows.values()):
            self._news = self._merge(replies, rows)
        return replies

    def _waited(self, seconds: list[float]) -> float:
        return max(seconds)

    def _merge(self, replies: Replies, rows: Mapping[int, float]) -> Iterator[bytes]:
        crew, workers = self._crew, list(self._rows)
        size = replies[workers[0]].header["size"]
        arguments = {"size": size, "rows": [rows[w] for w in workers], "layout": self._layout}
        for offset in range(0, size, self._piece):
            if offset:
                replies = crew.ask("get", workers, buffer="out", offset=offset, piece=self._piece)
            pieces = b"".join(replies[worker].payload for worker in workers)
            merged = crew.ask_one(HELPER, "merge", [pieces], offset=offset, **arguments)
        return crew.download(HELPER, merged)

    def remember(self) -> None:
        self._ask("remember")

    def final_state(self) -> Iterator[bytes]:
        return self._merge(self._ask("recall"), self._rows)
