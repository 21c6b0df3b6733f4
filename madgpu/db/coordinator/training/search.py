"""A search: many trials that take turns on a job's workers."""

from __future__ import annotations

import functools
import time
import types
from collections.abc import Coroutine, Generator
from dataclasses import replace
from typing import Any, cast

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.training.checkpoints import Part
from madgpu.db.coordinator.training.epochs import in_words
from madgpu.db.coordinator.training.shards import Shards
from madgpu.db.coordinator.training.trial import Outcome, SearchContext, Step, Trial
from madgpu.db.coordinator.training.trial_scheduler import Scheduler, explain
from madgpu.model.description import Json
from madgpu.protocol import Message, replies, requests
from madgpu.protocol.typed import parse
from madgpu.worker.workloads import sampler
from madgpu.worker.workloads.keras.messages.training import PassResult, Train
from madgpu.worker.workloads.sampler.messages import Study

_POLL_SECONDS = 0.005, 0.05

Run = Coroutine[Any, Any, None]


@types.coroutine
def _until_next_step(run: Run, outcome: Outcome | None) -> Generator[Any, Any, Step | None]:
    """Runs a trial until it awaits its next step, and returns that step, or None at its end.

    The SQL statements that the trial awaits meanwhile are passed on to the driver.
    """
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
    def __init__(self, context: SearchContext, method: str, trials: int) -> None:
        self._context, self._group = context, context.group
        self._method, self._count = method, trials
        self._most = context.preparation.options.get("max_concurrent_trials")
        self.trials: list[Trial] = []
        # These are keyed by the numbers of the trials that are under way.
        self._runs: dict[int, Run] = {}
        self._steps: dict[int, Step] = {}
        # The shard on which each running step works, and the time at which it started.
        self._visits: dict[int, tuple[int, float]] = {}
        self._best: Trial | None = None
        self._checkpoints = context.preparation.checkpoints
        # Whether the search is letting its trials finish their epochs, so that it can yield its
        # GPUs.
        self._yields = False
        # The trials that are paused between two epochs. The scheduler does not know of them.
        self._paused: list[int] = []

    async def start(self) -> None:
        group, preparation = self._group, self._context.preparation
        await (group.start() if self._context.shared else preparation.training.feed.start(group))
        await group.replace_failed_gpus()
        planned = {w: each.gpu.uuid if each.gpu else None for w, each in group.workers.items()}
        group.session.notice(
            explain(self._count, planned, group.placement.gpu_fraction, self._most)
        )
        await group.start_helper(sampler.PROGRAM)
        dimensions, epochs = self._context.space.for_sampler(), preparation.epochs
        study = Study(dimensions, self._method, self._count, epochs, preparation.seed)
        await group.ask_helper(study)

    async def load(self) -> None:
        group = self._group
        lender, *others = sorted(group.workers)
        await self._context.preparation.load(group, [lender] if self._context.shared else None)
        if self._context.shared:
            for dataset in ("train", "validation"):
                await group.ask(requests.Share(lender, dataset), others)
        await group.confirm_devices()
        await self._context.preparation.send_initial_weights(group)
        self._shards = Shards(group, validates=True)
        self._context.started = time.time()
        if progress := self._checkpoints.progress:
            await self._resume(progress)

    def _snapshot(self) -> tuple[Json, dict[str, Part]]:
        trials = [trial.progress() for trial in self.trials]
        parts: dict[str, Part] = {
            name: functools.partial(self._group.fetch, trial.states[name])
            for trial, saved in zip(self.trials, trials)
            for name in filter(None, saved["buffers"])
        }
        context, best = self._context, self._best and self._best.number
        progress = {"asked": context.asked, "started": context.started, "best": best}
        return {**progress, "trials": trials}, parts

    async def _resume(self, progress: Json) -> None:
        group, holder = self._group, min(self._group.workers)
        self._context.started = progress["started"]
        for header in progress["asked"]:
            await self._context.ask_sampler(parse(Message(header), requests.WorkerRequest))
        for number, saved in enumerate(progress["trials"], 1):
            self.trials.append(trial := Trial(self._context, number))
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
        epochs = self._context.preparation.epochs
        return sum(len(t.loop.history) if t.state == "running" else epochs for t in self.trials)

    async def run(self) -> Trial:
        group = self._group
        devices = {worker: device["gpu_uuid"] for worker, device in group.devices.items()}
        # Trials that hop between shards have to wait for one another. Having more trials than
        # workers under way keeps the shards busy.
        scheduler = Scheduler(devices, self._most or 2 * len(devices))
        learnt = self._context.preparation.settled.values
        await self._run_trials(scheduler)
        while self._finished < self._count:
            snapshot = self._snapshot if self.trials else None
            await self._checkpoints.between_rounds(group, learnt, snapshot, yields=True)
            # The checkpoint could not be saved, so the search goes on without yielding.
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
        """Runs trials until all have ended, or until the search is ready to yield its GPUs."""
        group, learnt = self._group, self._context.preparation.settled.values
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
                    shard, started = self._visits.pop(trial.number)
                    trial.note_step(worker, started)
                    outcome = Outcome(worker, shard, cast("PassResult | replies.Failed", reply))
                    scheduler.finish(worker, self._workers_for(await self._advance(trial, outcome)))
                    waited = 0
            self._yields = group.job.is_asked_to_yield()
            await group.session.pause()

    async def _give_back(self, scheduler: Scheduler) -> None:
        """Releases the workers that the remaining trials cannot use.

        A worker that has a shard of its own must hand that over first. That takes time, so it is
        done only for a job that waits.
        """
        group, shared, left = self._group, self._context.shared, self._count - self._finished
        # This spares most polls from reading the queue, which takes a lock.
        if not scheduler.has_too_many_gpu_slots(left):
            return
        is_awaited = bool(self._shards.awaited_workers())
        spare = scheduler.spare(left, frees_whole_gpus=is_awaited)
        if not spare or not (shared or is_awaited):
            return
        staying = [w for w, each in sorted(group.workers.items()) if each.gpu and w not in spare]
        for trial in self.trials:
            await trial.move_states(spare, staying[0])
        if not shared:
            await self._shards.hand_over(spare, staying)
        scheduler.retire(spare, lambda number: self._workers_for(self._steps[number]))
        await group.release(spare)

    async def _fill_workers(self, scheduler: Scheduler) -> bool:
        """Starts a step on each worker that can take one, and returns whether any is busy."""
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
                if worker in (able := self._workers_for(step)):
                    await self._post(trial, step, worker)
                else:
                    scheduler.finish(worker, able)
        return bool(scheduler.running)

    def _workers_for(self, step: Step | None) -> list[int]:
        return sorted({self._shards.holders[shard] for shard in step.shards}) if step else []

    async def _post(self, trial: Trial, step: Step, worker: int) -> None:
        shard = next(each for each in step.shards if self._shards.holders[each] == worker)
        request = replace(step.request, dataset=self._shards.dataset(shard, step.request.dataset))
        # Shared rows are shuffled alike on every worker, so that a result does not depend on where
        # a step runs.
        if isinstance(request, Train) and not self._context.shared:
            request = replace(request, shard=shard)
        self._visits[trial.number] = shard, time.time()
        await self._group.ask_one(worker, requests.Post.of(request), trial.latest_state)

    def _new_trial(self) -> int | None:
        if self._paused and not self._yields:
            return self._paused.pop(0)
        if self._yields or len(self.trials) == self._count:
            return None
        self.trials.append(Trial(self._context, len(self.trials) + 1))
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
        done, epochs = self._finished, self._count * self._context.preparation.epochs
        detail = trial.error or in_words(trial.loop.kept)
        step = {"unit": "trial", "done": done, "total": self._count, "detail": detail}
        counts = {"epochs_done": self._epochs_done, "epochs_total": epochs}
        self._group.session.notice(
            f"trial {trial.number} {trial.state} ({done}/{self._count} done): {detail}",
            progress={**step, **counts, "failed": trial.state == "failed"},
        )
