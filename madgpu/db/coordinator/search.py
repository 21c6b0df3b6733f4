"""A search: many trials that take turns on a job's workers."""

from __future__ import annotations

import functools
import time
import types
from collections.abc import Coroutine, Generator
from dataclasses import replace
from typing import Any, cast

from madgpu import errors
from madgpu.db.coordinator.epochs import in_words
from madgpu.db.coordinator.trial import Outcome, Setting, Step, Trial
from madgpu.errors import MadgpuError
from madgpu.placement.scheduler import Scheduler, explain
from madgpu.protocol import replies, requests

_POLL_SECONDS = 0.005, 0.05

Run = Coroutine[Any, Any, None]


@types.coroutine
def _until_next_step(run: Run, outcome: Outcome | None) -> Generator[Any, Any, Step | None]:
    """Resumes a trial. Its statements go on to the driver, and its steps stop here."""
    resume = functools.partial(run.send, outcome)
    while True:
        try:
            awaited = resume()
        except StopIteration:
            return None
        if isinstance(awaited, Step):
            return awaited
        try:
            resume = functools.partial(run.send, (yield awaited))
        except Exception as error:
            resume = functools.partial(run.throw, error)


class Search:
    def __init__(self, setting: Setting, method: str, trials: int) -> None:
        self._setting, self._group = setting, setting.group
        self._method, self._count = method, trials
        self._most = setting.preparation.options.get("max_concurrent_trials")
        self.trials: list[Trial] = []
        # By the number of a trial that is under way.
        self._runs: dict[int, Run] = {}
        self._steps: dict[int, Step] = {}
        self._step_starts: dict[int, float] = {}
        self._best: Trial | None = None

    async def start(self) -> None:
        group, preparation = self._group, self._setting.preparation
        await (group.start() if self._setting.shared else preparation.training.start(group))
        planned = {w: each.gpu.uuid if each.gpu else None for w, each in group.workers.items()}
        group.session.notice(
            explain(self._count, planned, group.placement.gpu_fraction, self._most)
        )
        await group.start_helper()
        dimensions, epochs = self._setting.space.for_sampler(), preparation.epochs
        study = requests.Study(dimensions, self._method, self._count, epochs, preparation.seed)
        await group.ask_helper(study)

    async def load(self) -> None:
        group = self._group
        lender, *others = sorted(group.workers)
        await self._setting.preparation.load(group, [lender] if self._setting.shared else None)
        if self._setting.shared:
            for dataset in ("train", "validation"):
                await group.ask(requests.Share(lender, dataset), others)
        await group.confirm_devices()
        await self._setting.preparation.donate(group)
        self._setting.started = time.time()

    async def run(self) -> Trial:
        group = self._group
        devices = {worker: device["gpu_uuid"] for worker, device in group.devices.items()}
        # Hopping trials wait for one another's shards; spare ones keep those shards busy.
        scheduler = Scheduler(devices, self._most or 2 * len(devices))
        shortest, longest = _POLL_SECONDS
        waited = 0.0
        while await self._fill_workers(scheduler):
            seconds = min(longest, max(shortest, waited / 10))
            waited += seconds
            collected = await group.ask(requests.Collect(seconds), scheduler.running)
            for worker, reply in collected.items():
                if not isinstance(reply, replies.Pending):
                    trial = self.trials[scheduler.running[worker] - 1]
                    trial.note_step(worker, self._step_starts.pop(trial.number))
                    step = await self._advance(trial, cast(Outcome, (worker, reply)))
                    scheduler.finish(worker, step.workers if step else [])
                    waited = 0
            await group.session.pause()
        if self._best is None:
            raise MadgpuError(
                f"all {self._count} trials failed; the first: {self.trials[0].error}",
                errors.DIVERGED,
            )
        group.session.notice(f"trial {self._best.number} is the best, and is stored as the model")
        return self._best

    async def _fill_workers(self, scheduler: Scheduler) -> bool:
        """Starts a step wherever it can, and says whether any worker is busy."""
        while started := scheduler.assign(self._new_trial):
            for number, worker in started:
                trial = self.trials[number - 1]
                step = self._steps.get(number) or await self._advance(trial, None)
                if step is None:
                    scheduler.finish(worker, [])
                    continue
                request = step.request
                # Shared rows get one shuffle on any worker, so placement does not change a result.
                if isinstance(request, requests.Train) and not self._setting.shared:
                    request = replace(request, shard=worker)
                self._step_starts[number] = time.time()
                await self._group.ask_one(worker, requests.Post.of(request), trial.latest_state)
        return bool(scheduler.running)

    def _new_trial(self) -> int | None:
        if len(self.trials) == self._count:
            return None
        self.trials.append(Trial(self._setting, len(self.trials) + 1))
        return len(self.trials)

    async def _advance(self, trial: Trial, outcome: Outcome | None) -> Step | None:
        """Gives the trial its last step's outcome, and returns its next step."""
        run = self._runs.pop(trial.number, None) or trial.run()
        self._steps.pop(trial.number, None)
        step = await _until_next_step(run, outcome)
        if step:
            self._runs[trial.number], self._steps[trial.number] = run, step
        else:
            await self._end(trial)
        epochs = self._setting.preparation.epochs
        done = sum(len(t.loop.history) if t.state == "running" else epochs for t in self.trials)
        self._group.job.update(epoch=done, loss=self._best and self._best.loop.kept["val_loss"])
        return step

    async def _end(self, trial: Trial) -> None:
        loser: Trial | None = trial
        best = self._best
        if trial.state == "complete" and (
            best is None or (trial.loop.score, trial.number) < (best.loop.score, best.number)
        ):
            loser, self._best = best, trial
        if loser:
            await loser.drop_state()
        done = sum(each.state != "running" for each in self.trials)
        detail = trial.error or in_words(trial.loop.kept)
        step = {"unit": "trial", "done": done, "total": self._count, "detail": detail}
        self._group.session.notice(
            f"trial {trial.number} {trial.state} ({done}/{self._count} done): {detail}",
            progress={**step, "failed": trial.state == "failed"},
        )
