"""One trial of a search, as a series of steps that each run on one worker."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Collection, Generator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Union

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.training.epochs import EpochLoop, Trainee, figures
from madgpu.db.coordinator.training.preparation import Preparation
from madgpu.db.coordinator.training.shards import copy_buffer
from madgpu.model.compile.outputs import metrics_for
from madgpu.model.description import Json, Model
from madgpu.model.training.search_space import Choices, Space
from madgpu.protocol import requests
from madgpu.protocol.replies import Failed
from madgpu.protocol.typed import Answer, Request
from madgpu.worker.workloads.keras.messages.training import (
    Evaluate,
    PassResult,
    Scores,
    Tally,
    Train,
)
from madgpu.worker.workloads.sampler.messages import Conclude, Prune, Suggest

Pass = Union[Train, Evaluate]

_SAVED = ("params", "state", "error", "placements", "started_at", "finished_at", "steps")
_LOWER_IS_BETTER = ("Error", "Crossentropy", "Hinge", "Divergence", "Poisson", "False")


@dataclass
class Step:
    """A trial awaits this, and the search answers with its `Outcome`."""

    request: Pass
    # The step may run on any one of these shards.
    shards: list[int]

    def __await__(self) -> Generator[Step, Outcome, Outcome]:
        return (yield self)


class Outcome(NamedTuple):
    worker: int
    shard: int
    reply: PassResult | Failed


class _TrialError(Exception):
    """Ends one trial, and not the search."""


def model_for(preparation: Preparation, point: Json) -> tuple[Model, int | None]:
    """The model at a point of the space, and its batch size if the point has one."""
    choices = Choices.of(point, preparation.design.compile)
    if choices.hidden_units is not None and (
        choices.architecture or preparation.design.architecture
    ):
        raise MadgpuError("hidden_units shapes the default network; search it or architectures")
    model = preparation.model(choices.architecture, choices.compile, choices.hidden_units)
    return model, choices.batch_size


@dataclass(frozen=True)
class Objective:
    name: str
    sign: int

    @classmethod
    def of(cls, text: str, model: Model) -> Objective:
        labels, signs = model.encoding.labels, {"val_loss": 1}
        for index, label in enumerate(labels):
            prefix = f"val_{label.name}_" if len(labels) > 1 else "val_"
            for metric in metrics_for(model.compile, index):
                if "package" in metric:
                    # It is not known whether a package's metric is better when higher or when
                    # lower.
                    continue
                lower = any(part in metric["class_name"] for part in _LOWER_IS_BETTER)
                signs[prefix + metric["config"]["name"]] = 1 if lower else -1
        name = text if text in signs else f"val_{text}"
        if name not in signs:
            raise MadgpuError(
                f"objective must be the validation loss or a built-in metric of the model, not "
                f"{text!r}" + suggestion(name, signs)
            )
        return cls(name, signs[name])


@dataclass
class SearchContext:
    """What all the trials of a search share."""

    group: WorkerGroup
    preparation: Preparation
    space: Space
    objective: Objective
    # Whether every worker has all the rows, rather than a shard of them.
    shared: bool
    prunes: bool
    started: float = field(default_factory=time.time)
    # Every request that the sampler has had. Replaying them brings a new sampler to the same state.
    asked: list[Json] = field(default_factory=list)

    async def ask_sampler(self, request: Request[Answer]) -> Answer:
        self.asked.append(request.to_message().header)
        return await self.group.ask_helper(request)


class Trial(Trainee):
    """One trial. Between steps, the worker that trained it last holds its model's state."""

    def __init__(self, context: SearchContext, number: int) -> None:
        self._context, self._group = context, context.group
        self._preparation = preparation = context.preparation
        self.number = number
        self.params: Json = {}
        self.state = "running"
        self.error: str | None = None
        self.loop = EpochLoop([], preparation.epochs, preparation.options.get("patience"))
        self.placements: list[Json] = []
        # The trial's rows for devices_used, by worker.
        self.devices: dict[int, Json] = {}
        self.started_at = self.finished_at = time.time()
        self.steps = 0
        self.latest_state: State | None = None
        self._remembered: State | None = None
        # The state with which the current epoch began. It is kept only for checkpoints.
        self._epoch_state: State | None = None
        self.is_between_epochs = True

    def progress(self) -> Json:
        """Returns what a checkpoint records of the trial, as of the start of its current epoch."""
        state = self._epoch_state if self.state == "running" else self.latest_state
        return {
            **{name: getattr(self, name) for name in _SAVED},
            "loop": self.loop.progress(),
            "devices": list(self.devices.values()),
            "weights_bytes": self.model.weights_bytes if state else 0,
            "buffers": [each and each.buffer for each in (state, self._remembered)],
        }

    def resume(self, progress: Json, holder: int) -> None:
        """Restores the trial. The caller must then send its `states` to the worker `holder`."""
        for name in _SAVED:
            setattr(self, name, progress[name])
        self.loop.resume(progress["loop"])
        self.devices = {each["segment_id"]: each for each in progress["devices"]}
        self.latest_state, self._remembered = (
            State([holder], name) if name else None for name in progress["buffers"]
        )
        if self.latest_state:
            self._epoch_state = self.latest_state if self.state == "running" else None
            self._choose_model()
            self.model.weights_bytes = progress["weights_bytes"]

    @property
    def states(self) -> dict[str, State]:
        """All the states that workers hold for this trial, by the name of their buffer."""
        every = self.latest_state, self._remembered, self._epoch_state
        return {each.buffer: each for each in every if each}

    async def move_states(self, away_from: Collection[int], to: int) -> None:
        for state in self.states.values():
            if state.holders[0] in away_from:
                await copy_buffer(self._group, state, to)
        self.latest_state, self._remembered, self._epoch_state = (
            State([to], each.buffer) if each and each.holders[0] in away_from else each
            for each in (self.latest_state, self._remembered, self._epoch_state)
        )

    async def run(self) -> None:
        if not self.params:
            sample = await self._context.ask_sampler(Suggest(self.number))
            self.params = self._context.space.point(sample.point)
        try:
            if not self.latest_state:
                self._choose_model()
            await self.loop.run(self)
            if self.state == "running" and math.isinf(self.loop.score):
                raise _TrialError(f"{self._context.objective.name} is not one finite number")
        except _TrialError as error:
            self.state, self.error = "failed", str(error)
        if self.state == "running":
            self.state = "complete"
        await self._begin_epoch(None)
        await self._context.ask_sampler(Conclude(self.number, self.state, self.loop.score))

    async def _begin_epoch(self, state: State | None) -> None:
        previous, self._epoch_state = self._epoch_state, state
        await self._forget(previous)

    def _choose_model(self) -> None:
        try:
            self.model, self._batch_size = model_for(self._preparation, self.params)
        except MadgpuError as error:
            # Choices that are each valid may not go together.
            raise _TrialError(error) from None

    async def train(self, epoch: int) -> Scores:
        self.is_between_epochs = True
        await self._begin_epoch(
            self.latest_state if self._preparation.checkpoints.are_kept else None
        )
        self._rows_this_epoch: Counter[int] = Counter()
        request = self._preparation.train_request(epoch, self._batch_size)
        return await self._visit(replace(request, send="all"), self._preparation.rows)

    async def validate(self) -> Scores:
        return await self._visit(Evaluate("validation"), self._preparation.validation_rows)

    async def _visit(self, request: Pass, rows: dict[int, int]) -> Scores:
        """Runs one pass over all the rows, and returns the loss and the metrics over them."""
        shared = self._context.shared
        left = sorted(self._group.workers if shared else (w for w in rows if rows[w]))
        earlier: list[Tally] = []
        while True:
            recipe = self.model.recipe(restart=not self.latest_state)
            if isinstance(request, Train):
                request = replace(request, buffer=f"trial {self.number}.{self.steps}")
            step = Step(replace(request, recipe=recipe, earlier=earlier), left)
            worker, shard, reply = await step
            if isinstance(reply, Failed):
                raise _TrialError(reply.cause)
            earlier = [reply.tally]
            if isinstance(request, Train):
                await self._keep(worker, reply, request.buffer)
            left = [] if shared else [each for each in left if each != shard]
            if not left:
                return Scores(reply.loss, reply.metrics)

    async def _keep(self, worker: int, reply: PassResult, buffer: str) -> None:
        self._rows_this_epoch[worker] += reply.rows
        seconds = self.devices.get(worker, {}).get("seconds", 0) + reply.seconds
        self.devices[worker] = {**self._group.devices[worker], "seconds": seconds}
        for each, device in self.devices.items():
            device["rows"] = self._rows_this_epoch[each]
        self.model.weights_bytes = reply.weights_bytes
        previous, self.latest_state = self.latest_state, State([worker], buffer)
        await self._forget(previous)

    async def _forget(self, state: State | None) -> None:
        if state and state.buffer not in self.states:
            await self._group.ask(requests.Forget(state.buffer), state.holders)

    def judge(self, record: Json) -> float | None:
        """Returns the epoch's score, or None if the objective has no value in this epoch.

        A metric such as precision may be undefined in one epoch, and defined in the next.
        """
        objective = self._context.objective
        value = figures(record).get(objective.name)
        return None if value is None else objective.sign * value

    async def remember(self) -> None:
        previous, self._remembered = self._remembered, self.latest_state
        await self._forget(previous)

    async def gives_up(self, epoch: int, score: float) -> bool:
        prune = Prune(self.number, epoch, score)
        if self._context.prunes and (await self._context.ask_sampler(prune)).yes:
            self.state = "pruned"
        return self.state == "pruned"

    @property
    def final_state(self) -> State:
        state = self._remembered or self.latest_state
        assert state, "the trial has not trained"
        return state

    async def drop_state(self) -> None:
        latest, remembered = self.latest_state, self._remembered
        self.latest_state = None
        await self._forget(latest)
        self._remembered = None
        await self._forget(remembered)

    def note_step(self, worker: int, start: float) -> None:
        self.finished_at = time.time()
        device = self._group.devices[worker]["gpu_uuid"] or "cpu"
        start, end = (round(t - self._context.started, 3) for t in (start, self.finished_at))
        self.steps, self.is_between_epochs = self.steps + 1, False
        stay = {"segment_id": worker, "device": device}
        # Consecutive steps on the same worker are recorded as one placement.
        if self.placements and stay.items() <= self.placements[-1].items():
            self.placements[-1]["end"] = end
        else:
            self.placements.append({**stay, "start": start, "end": end})

    def row(self, best: bool) -> Json:
        record = self.loop.kept
        return {
            "trial": self.number,
            "params": self.params,
            "state": self.state,
            "epochs": len(self.loop.history),
            **{key: record.get(key) for key in ("loss", "metrics", "val_loss", "val_metrics")},
            "best": best,
            "gpu_uuids": sorted({each["device"] for each in self.placements} - {"cpu"}),
            "started_at": self.started_at,
            "finished_at": self.finished_at,
            "error": self.error,
            "placements": self.placements,
        }
