"""A search: many trials that take turns on a job's workers."""

from __future__ import annotations

import functools
import time
import types
from collections.abc import Coroutine, Generator
from dataclasses import replace
from typing import Any, cast

from madgpu import errors
from madgpu.db.coordinator.checkpoints import Part
from madgpu.db.coordinator.epochs import in_words
from madgpu.db.coordinator.trial import Outcome, Setting, Step, Trial
from madgpu.errors import MadgpuError
from madgpu.model.description import Json
from madgpu.placement.scheduler import Scheduler, explain
from madgpu.protocol import Message, replies, requests
from madgpu.protocol.typed import parse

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
        self._checkpoints = setting.preparation.checkpoints
        # Whether it is bringing its trials to the ends of their epochs, to yield its GPUs.
        self._yields = False
        # Trials between two epochs that the scheduler does not have.
        self._paused: list[int] = []

    async def start(self) -> None:
        group, preparation = self._group, self._setting.preparation
        await (group.start() if self._setting.shared else preparation.training.start(group))
        await group.replace_failed_gpus()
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
        if progress := self._checkpoints.progress:
            await self._resume(progress)

    def _snapshot(self) -> tuple[Json, dict[str, Part]]:
        trials = [trial.progress() for trial in self.trials]
        parts: dict[str, Part] = {
            name: functools.partial(self._group.fetch, trial.states[name])
            for trial, saved in zip(self.trials, trials)
            for name in filter(None, saved["buffers"])
        }
        setting, best = self._setting, self._best and self._best.number
        progress = {"asked": setting.asked, "started": setting.started, "best": best}
        return {**progress, "trials": trials}, parts

    async def _resume(self, progress: Json) -> None:
        group, holder = self._group, min(self._group.workers)
        self._setting.started = progress["started"]
        for header in progress["asked"]:
            await self._setting.ask_sampler(parse(Message(header), requests.WorkerRequest))
        for number, saved in enumerate(progress["trials"], 1):
            self.trials.append(trial := Trial(self._setting, number))
            trial.resume(saved, holder)
            for name in trial.states:
                await group.ask_one(holder, requests.Keep(name), self._checkpoints.state(name))
        self._paused = [trial.number for trial in self.trials if trial.state == "running"]
        self._best = self.trials[progress["best"] - 1] if progress["best"] else None
        group.session.notice(f"resuming from the checkpoint after {self._finished} finished trials")

    @property
    def _finished(self) -> int:
        return sum(trial.state != "running" for trial in self.trials)

    @property
    def _epochs_done(self) -> int:
        epochs = self._setting.preparation.epochs
        return sum(len(t.loop.history) if t.state == "running" else epochs for t in self.trials)

    async def run(self) -> Trial:
        group = self._group
        devices = {worker: device["gpu_uuid"] for worker, device in group.devices.items()}
        # Hopping trials wait for one another's shards; spare ones keep those shards busy.
        scheduler = Scheduler(devices, self._most or 2 * len(devices))
        learnt = self._setting.preparation.learnt
        await self._run_trials(scheduler)
        while self._finished < self._count:
            snapshot = self._snapshot if self.trials else None
            await self._checkpoints.between_rounds(group, learnt, snapshot, yields=True)
            # It could not be saved, so it goes on.
            self._yields = False
            await self._run_trials(scheduler)
        if self._best is None:
            raise MadgpuError(
                f"all {self._count} trials failed; the first: {self.trials[0].error}",
                errors.DIVERGED,
            )
        group.session.notice(f"trial {self._best.number} is the best, and is stored as the model")
        return self._best

    async def _run_trials(self, scheduler: Scheduler) -> None:
        """Until all have ended, or the search is ready to yield."""
        group, learnt = self._group, self._setting.preparation.learnt
        shortest, longest = _POLL_SECONDS
        waited, saved = 0.0, self._epochs_done
        while await self._fill_workers(scheduler):
            await self._give_back(scheduler)
            if self._epochs_done > saved and self._checkpoints.is_due:
                saved = self._epochs_done
                await self._checkpoints.between_rounds(group, learnt, self._snapshot, yields=False)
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
            self._yields = group.job.is_asked_to_yield()
            await group.session.pause()

    async def _give_back(self, scheduler: Scheduler) -> None:
        """A worker that has a shard of the rows is needed by every trial."""
        if self._setting.shared and (spare := scheduler.retire_spare(self._count - self._finished)):
            keeper = min(self._group.workers.keys() - spare)
            for trial in self.trials:
                await trial.move_states(spare, keeper)
            await self._group.release(spare)

    async def _fill_workers(self, scheduler: Scheduler) -> bool:
        """Starts a step wherever it can, and says whether any worker is busy."""
        while started := scheduler.assign(self._new_trial):
            for number, worker in started:
                trial = self.trials[number - 1]
                if self._yields and trial.is_between_epochs:
                    self._paused.append(number)
                    scheduler.finish(worker, [])
                    continue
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
        if self._paused and not self._yields:
            return self._paused.pop(0)
        if self._yields or len(self.trials) == self._count:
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
        loss = self._best and self._best.loop.kept["val_loss"]
        self._group.job.update(epoch=self._epochs_done, loss=loss)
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
        done, epochs = self._finished, self._count * self._setting.preparation.epochs
        detail = trial.error or in_words(trial.loop.kept)
        step = {"unit": "trial", "done": done, "total": self._count, "detail": detail}
        counts = {"epochs_done": self._epochs_done, "epochs_total": epochs}
        self._group.session.notice(
            f"trial {trial.number} {trial.state} ({done}/{self._count} done): {detail}",
            progress={**step, **counts, "failed": trial.state == "failed"},
        )
