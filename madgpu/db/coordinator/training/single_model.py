"""One model, trained by all of a job's workers."""

from __future__ import annotations

import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from madgpu.db.coordinator.checkpoints import Part
from madgpu.db.coordinator.epochs import EpochLoop, Trainee, duration, in_words
from madgpu.db.coordinator.phases import Phases
from madgpu.db.coordinator.preparation import Preparation
from madgpu.db.coordinator.store import Slot, Stored
from madgpu.db.coordinator.strategies import Averaging, Hopping, Strategy
from madgpu.db.coordinator.transfers import State
from madgpu.db.coordinator.worker_group import Payload, WorkerGroup
from madgpu.model.architecture.frozen import frozen_layers
from madgpu.model.description import Json, Model
from madgpu.model.names import some_of
from madgpu.protocol import requests
from madgpu.protocol.replies import Scores, Tally


class Training(Trainee):
    model: Model
    strategy: Strategy

    def __init__(self, group: WorkerGroup, preparation: Preparation, phases: Phases) -> None:
        self._group, self._preparation, self._phases = group, preparation, phases
        self._checkpoints = preparation.checkpoints
        self._has_trained = False
        # Of a resumed epoch: the rounds that are done, and all its rounds.
        self._resumed_at = 0, 0

    async def start(self, draft: Model | None = None, stored: Stored | None = None) -> None:
        """Leaves every worker with its rows and the model. `stored` is that of a warm start."""
        group, preparation, phases = self._group, self._preparation, self._phases
        await preparation.training.start(group)
        await group.replace_failed_gpus()
        if draft and preparation.is_sized:
            # Built and traced during the scan, which a faulty architecture then ends early.
            weighted = "class_weight" in preparation.options or preparation.weight
            build = requests.Build(draft.recipe(), "weighted" if weighted else "plain")
            await group.ask(requests.Post.of(build))
        phases.lap("start")
        await preparation.load(group)
        phases.lap("load")
        await group.confirm_devices()
        await preparation.donate(group)
        model, options = preparation.model(), preparation.options
        self._loop = EpochLoop(list(model.history), preparation.epochs, options.get("patience"))
        self.model = replace(model, history=self._loop.history)
        averages = len(group.workers) > 1 and options.get("strategy") != "hop"
        self.strategy = await self._build(averages, stored)
        if progress := self._checkpoints.progress:
            await self._resume(progress)
        self._warn_of_mixed_devices()
        phases.lap("start")

    async def _build(self, averages: bool, stored: Stored | None) -> Strategy:
        group, model, rows = self._group, self.model, self._preparation.rows
        # Averaging n workers takes one step where a single worker takes n, each less noisy.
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
        early, state = (state, None) if self._preparation.donors.any else (None, state)
        built = (await group.ask(requests.Build(recipe), payload=early))[first]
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
            return Hopping(group, rows, state)
        strategy = Averaging(group, rows, state, built)
        if not (stored or self._checkpoints.progress):
            await strategy.agree_on_weights()
        return strategy

    def _progress(self, request: requests.Train) -> Json:
        """Ahead of this round."""
        remembers = self._loop.kept and self._preparation.options.get("patience") is not None
        return {
            "loop": self._loop.progress(),
            "strategy": self.strategy.progress(),
            "round": (request.part, request.parts),
            "state": f"state {secrets.token_hex(8)}",
            "remembered": f"best {self._loop.kept['epoch']}" if remembers else None,
        }

    def _snapshot(self, request: requests.Train) -> tuple[Json, dict[str, Part]]:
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
            # It has a state for each weight that trains.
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
        return await self._group.ask_one(min(self._group.workers), requests.Score(tallies))

    def _rounds(self, epoch: int) -> Iterator[requests.Train]:
        preparation = self._preparation
        parts = preparation.options.get("syncs_per_epoch", 1) if len(self._group.workers) > 1 else 1
        return (
            replace(preparation.train_request(epoch), part=n, parts=parts) for n in range(parts)
        )

    def _validation(self) -> requests.Evaluate:
        return requests.Evaluate("validation")

    async def train(self, epoch: int) -> Scores:
        group, (done, parts), self._resumed_at = self._group, self._resumed_at, (0, 0)
        for request in self._rounds(epoch):
            # With another number of rounds, the epoch starts again.
            if request.parts == parts and request.part < done:
                continue
            snapshot = partial(self._snapshot, request) if self._has_trained else None
            learnt, yields = self._preparation.learnt, group.job.is_asked_to_yield()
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

    async def run(self, slot: Slot) -> Json:
        """Trains and stores the model, and returns most of fit's row."""
        group, loop = self._group, self._loop
        await loop.run(self)
        if loop.kept is not loop.history[-1]:
            epoch = loop.kept["epoch"]
            group.session.notice(f"no better after epoch {epoch}, so its weights are kept")
        trained, seconds = self.strategy.trained, self.strategy.seconds
        self.model.devices = [
            {**device, "rows": trained.get(worker, 0), "seconds": seconds[worker]}
            for worker, device in group.devices.items()
        ]
        self.model.best_epoch = loop.kept["epoch"]
        await slot.write(self.model, group.fetch(await self.strategy.final_state()))
        return {
            **loop.kept,
            "epochs": len(loop.history),
            "rows": sum(trained.values()),
            "gpu_workers": group.count("gpu"),
            "cpu_workers": group.count("cpu"),
        }
