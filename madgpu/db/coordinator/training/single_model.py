"""One model, trained by all of a job's workers."""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from madgpu.common.sql_names import some_of
from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.coordinator.jobs.worker_group import Payload, WorkerGroup
from madgpu.db.coordinator.store.model_table import Slot, Stored
from madgpu.db.coordinator.training.checkpoints import Part
from madgpu.db.coordinator.training.epochs import EpochLoop, Trainee, duration, in_words
from madgpu.db.coordinator.training.phases import Phases
from madgpu.db.coordinator.training.preparation import Preparation
from madgpu.db.coordinator.training.shards import Shards
from madgpu.db.coordinator.training.strategies import Averaging, Hopping, Strategy
from madgpu.devices.placement.few_workers import FewWorkers, UsefulWorkers
from madgpu.model.architecture.frozen import frozen_layers
from madgpu.model.description import Json, Model
from madgpu.protocol import requests
from madgpu.worker.workloads.keras.messages.training import (
    Build,
    Built,
    Evaluate,
    Score,
    Scores,
    Tally,
    Train,
)


async def start_few(group: WorkerGroup, useful: UsefulWorkers) -> None:
    segments = group.cluster.segments
    await group.start_for(lambda placement: FewWorkers.of(segments, placement, useful))


class Training(Trainee):
    model: Model
    strategy: Strategy

    def __init__(self, group: WorkerGroup, preparation: Preparation, phases: Phases) -> None:
        self._group, self._preparation, self._phases = group, preparation, phases
        self._checkpoints = preparation.checkpoints
        self._has_trained = False
        # For a resumed epoch, how many of its rounds are done and how many it has in all.
        self._resumed_at = 0, 0

    async def start(self, draft: Model | None = None, stored: Stored | None = None) -> None:
        """Starts the workers, and gives each its rows and the model.

        `stored` is the model that a warm start continues.
        """
        group, preparation, phases = self._group, self._preparation, self._phases
        await self._start_workers()
        await group.replace_failed_gpus()
        if draft and preparation.is_sized:
            # The model is built and traced during the scan, so a faulty architecture ends the scan
            # early.
            weighted = "class_weight" in preparation.options or preparation.weight
            build = Build(draft.recipe(), "weighted" if weighted else "plain")
            await group.ask(requests.Post.of(build))
        phases.lap("start")
        await preparation.load(group)
        phases.lap("load")
        await group.confirm_devices()
        self._warn_of_mixed_devices()
        await self.begin(stored)

    @property
    def _slack(self) -> float:
        """See `EpochLoop`."""
        return 0

    async def _start_workers(self) -> None:
        await self._preparation.training.feed.start(self._group)

    async def begin(self, stored: Stored | None) -> None:
        """Starts a pass over the rows that the workers have."""
        group, preparation = self._group, self._preparation
        await preparation.send_initial_weights(group)
        model, options = preparation.model(), preparation.options
        patience = options.get("patience")
        self._loop = EpochLoop(list(model.history), preparation.epochs, patience, self._slack)
        self.model = replace(model, history=self._loop.history)
        averages = len(group.workers) > 1 and options.get("strategy") != "hop"
        self.strategy = await self._build(
            averages, stored if preparation.keeps_stored_state else None
        )
        if progress := self._checkpoints.progress:
            await self._resume(progress)
        self._phases.lap("start")

    async def _build(self, averages: bool, stored: Stored | None) -> Strategy:
        group, model, rows = self._group, self.model, self._preparation.rows
        # Averaging n workers takes one step where a single worker takes n. That step is less noisy,
        # so the learning rate can be higher.
        factor = math.sqrt(sum(map(bool, rows.values()))) if averages else 1
        if factor > 1 and not model.has_learning_rate:
            group.session.notice(
                f"the default learning rate is multiplied by {factor:.3g} to suit the number of "
                "workers; one given in compile_params is used as it is"
            )
        first = min(worker for worker in rows if rows[worker])
        recipe = model.recipe(restart=True, rate_factor=factor)
        state: Payload = None
        if stored:
            state = stored.state(weights_only=not self._keeps_optimizer(stored.model))
        # The layers of frozen_weights replace part of the stored state, so that must arrive first.
        early, state = (state, None) if self._preparation.source_models.any else (None, state)
        built = (await group.ask(Build(recipe), payload=early))[first]
        if stored:
            stored.require_weights_for(built)
        model.weights_bytes = built.weights_bytes
        if not built.weights_bytes:
            group.session.notice("the network has no weights, so training cannot change it")
        if built.fresh:
            group.session.notice(
                f"layer {some_of(built.fresh)} starts afresh; the others start from initial_weights"
            )
        if not averages:
            return Hopping(group, rows, state, Shards(group, self._preparation.validates))
        strategy = self._side_by_side(state, built)
        if not (stored or self._checkpoints.progress):
            await strategy.agree_on_weights()
        return strategy

    def _side_by_side(self, state: Payload, built: Built) -> Averaging:
        return Averaging(self._group, self._preparation.rows, state, built)

    def _progress(self, request: Train) -> Json:
        """Returns what a checkpoint records of the progress before the round in `request`."""
        remembers = self._loop.kept and self._preparation.options.get("patience") is not None
        return {
            "loop": self._loop.progress(),
            "strategy": self.strategy.progress(),
            "round": (request.part, request.parts),
            "state": f"state {secrets.token_hex(8)}",
            "remembered": f"best {self._loop.kept['epoch']}" if remembers else None,
        }

    def _snapshot(self, request: Train) -> tuple[Json, dict[str, Part]]:
        async def fetch(put_out: Callable[[], Awaitable[State]]) -> AsyncIterator[bytes]:
            async for piece in self._group.fetch(await put_out()):
                yield piece

        progress, strategy = self._progress(request), self.strategy
        parts = {
            progress["remembered"]: strategy.final_state,
            progress["state"]: strategy.present_state,
        }
        return progress, {name: partial(fetch, each) for name, each in parts.items() if name}

    async def _resume(self, progress: Json) -> None:
        state, remembered = (
            self._checkpoints.state(name) if name else None
            for name in (progress["state"], progress["remembered"])
        )
        self._loop.resume(progress["loop"])
        await self.strategy.resume(progress["strategy"], state, remembered)
        self._resumed_at = tuple(progress["round"])
        done = len(self._loop.history)
        self._group.job.update(epoch=done)
        self._group.session.notice(f"resuming from the checkpoint after epoch {done}")

    def _keeps_optimizer(self, previous: Model) -> bool:
        def variables(model: Model) -> tuple[Any, ...]:
            optimizer = model.compile["optimizer"]
            shaping = ("momentum", "amsgrad", "centered", "gradient_accumulation_steps")
            return optimizer["class_name"], [bool(optimizer["config"].get(k)) for k in shaping]

        if frozen_layers(previous.architecture) != frozen_layers(self.model.architecture):
            # The optimizer has a state for each trainable weight, so the stored state does not fit.
            return False
        keeps = variables(previous) == variables(self.model)
        if not keeps and previous.history:
            self._group.session.notice("the optimizer has changed, so its state starts afresh")
        return keeps

    def _warn_of_mixed_devices(self) -> None:
        gpus, cpus = self._group.count("gpu"), self._group.count("cpu")
        if gpus and cpus:
            self._group.session.notice(
                f"this job mixes GPU workers ({gpus}) and CPU workers ({cpus}), and the slowest "
                'sets the pace; give {"device": "gpu"} to send all rows to the GPUs, or a lower '
                "gpu_fraction to share them"
            )

    async def _scores(self, tallies: list[Tally]) -> Scores:
        return await self._group.ask_one(min(self._group.workers), Score(tallies))

    def _rounds(self, epoch: int) -> Iterator[Train]:
        preparation = self._preparation
        parts = preparation.options.get("syncs_per_epoch", 1) if len(preparation.rows) > 1 else 1
        return (
            replace(preparation.train_request(epoch), part=n, parts=parts) for n in range(parts)
        )

    def _validation(self) -> Evaluate:
        return Evaluate("validation")

    async def train(self, epoch: int) -> Scores:
        group, (done, parts), self._resumed_at = self._group, self._resumed_at, (0, 0)
        for request in self._rounds(epoch):
            # A resumed epoch skips its finished rounds, unless the number of rounds has changed.
            if request.parts == parts and request.part < done:
                continue
            snapshot = partial(self._snapshot, request) if self._has_trained else None
            learnt, yields = self._preparation.settled.values, group.job.is_asked_to_yield()
            await self._checkpoints.between_rounds(group, learnt, snapshot, yields)
            await self.strategy.train(request)
            self._has_trained = True
        scores = await self._scores(self.strategy.tallies)
        self._phases.lap("merge")
        self._phases.move(self.strategy.epoch_work, "merge", "train")
        return scores

    async def validate(self) -> Scores | None:
        if not self._preparation.validates:
            return None
        scores = await self._scores(await self.strategy.evaluate(self._validation()))
        self._phases.lap("validate")
        return scores

    def judge(self, record: Json) -> float | None:
        epoch, last, left = record["epoch"], self._loop.last, self._loop.seconds_left
        detail, seconds = in_words(record), record["seconds"]
        self._group.job.update(epoch=epoch, loss=record["loss"])
        step = {"unit": "epoch", "done": epoch, "total": last, "detail": detail}
        self._group.session.notice(
            f"epoch {epoch}/{last}: {detail} ({seconds:.1f} s, about {duration(left)} left)",
            progress={**step, "seconds": seconds, "left": duration(left)},
        )
        score: float | None = record["val_loss" if self._preparation.validates else "loss"]
        return score

    async def remember(self) -> None:
        await self.strategy.remember()

    async def run(self, slot: Slot, stored: Stored | None = None) -> Json:
        """Trains and stores the model, and returns most of fit's row."""
        group, preparation, loop = self._group, self._preparation, self._loop
        await loop.run(self)
        figures = preparation.first_pass or {"history": loop.history, "kept": loop.kept}
        if preparation.needs_second_pass:
            await preparation.learn_from_all_rows(group, {**figures, "planned": loop.last})
            group.session.notice(
                f"the figures are those of epoch {loop.kept['epoch']}; a second pass now trains on "
                f"all {sum(preparation.rows.values())} rows, with those that were held out"
            )
            second = type(self)(group, preparation, self._phases)
            await second.begin(stored)
            second.strategy.seconds.update(self.strategy.seconds)
            return await second.run(slot)
        if loop.kept is not loop.history[-1]:
            epoch = loop.kept["epoch"]
            group.session.notice(
                f"no epoch after epoch {epoch} was better, so its weights are kept"
            )
        trained, seconds = self.strategy.rows_in_an_epoch, self.strategy.seconds
        self.model.devices = [
            {**device, "rows": trained.get(worker, 0), "seconds": seconds[worker]}
            for worker, device in group.devices.items()
        ]
        self.model.history, self.model.best_epoch = figures["history"], figures["kept"]["epoch"]
        self.model.trained_at = time.time()
        await slot.write(self.model, group.fetch(await self.strategy.final_state()))
        return {
            **figures["kept"],
            "epochs": len(figures["history"]),
            "rows": sum(trained.values()),
            "gpu_workers": group.count("gpu"),
            "cpu_workers": group.count("cpu"),
        }
