"""madgpu.tune: many trials over one load of the data."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from madgpu import errors
from madgpu.db.api.hosts import inventory
from madgpu.db.api.reports import as_row
from madgpu.db.coordinator import epochs as progress
from madgpu.db.coordinator.cluster import HELPER, cluster_for
from madgpu.db.coordinator.preparation import Preparation, Request
from madgpu.db.coordinator.store import Slot
from madgpu.db.coordinator.trial import Objective, Setting, Step, Steps, Trial
from madgpu.db.coordinator.worker_group import running_job
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.description import Json, Model
from madgpu.model.options import parse_options
from madgpu.model.space import Choices, Space
from madgpu.model.training_options import TUNE_RULES
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.placement.planner import plan
from madgpu.placement.scheduler import Scheduler, explain
from madgpu.protocol import Message

_DEFAULT_TRIALS = 20
_HELD_OUT = 0.2
_POLL_SECONDS = 0.005, 0.05


def _method_and_trials(space: Space, options: Json) -> tuple[str, int]:
    size = space.grid_size
    method = options.get("method", "random" if size is None else "grid")
    if method != "grid":
        return method, options.get("trials", _DEFAULT_TRIALS)
    if size is None:
        raise MadgpuError('a grid needs lists of choices; for a range, use the method "random"')
    trials = min(size, options.get("trials", size))
    if trials > limits.TRIALS:
        raise MadgpuError(
            f'the grid has {size} points, and the limit is {limits.TRIALS}; give "trials" to try '
            "a sample of them",
            errors.LIMIT_EXCEEDED,
        )
    return method, trials


def _local_slots(session: Session, placement: Placement, wanted: int) -> int:
    """PostgreSQL: a worker for each share of a GPU or, with no GPU, for each core."""
    most = cluster_for(session, min(wanted, limits.WORKERS))
    hosts = inventory(most, placement)
    on_gpus = sum(bool(each.gpu) for each in plan(most.segments, hosts, placement))
    (host,) = hosts.values()
    return on_gpus or min(len(most.segments), max(1, host.cores - host.reserve_cores))


def _model_for(preparation: Preparation, point: Json) -> tuple[Model, int | None]:
    choices = Choices.of(point, preparation.compile)
    if choices.hidden_units is not None and (choices.architecture or preparation.architecture):
        raise MadgpuError("hidden_units shapes the default network; search it or architectures")
    model = preparation.model(choices.architecture, choices.compile, choices.hidden_units)
    return model, choices.batch_size


def tune(
    session: Session, name: str | None, source: str, label: str, space_json: str, *arguments: Any
) -> list[Row]:
    options = parse_options(arguments[-1], {**PLACEMENT_RULES, **TUNE_RULES})
    space = Space(space_json)
    method, trials = _method_and_trials(space, options)
    placement = Placement.from_options(options)
    if not session.greenplum and "workers" not in options:
        wanted = min(trials, options.get("max_concurrent_trials", trials))
        placement = replace(placement, workers=_local_slots(session, placement, wanted))
    cluster = cluster_for(session, placement.workers)
    slot = Slot(session, name, options.get("replace", False))
    request = Request(source, label, *arguments[:-1])
    holds_out = request.validation is None and not options.get("validation_split")
    if holds_out:
        options["validation_split"] = _HELD_OUT
    with session.settings(cluster.job_settings()):
        preparation = Preparation(
            cluster, request, options, None, "architecture" in space.dimensions
        )
        for point in space.probes():
            draft = _model_for(preparation, point)[0]
            objective = Objective.of(options.get("objective", "val_loss"), draft)
        with running_job(cluster, placement, slot.name, trials * preparation.epochs) as crew:
            setting = Setting(
                crew, preparation, objective, not session.greenplum, method == "hyperband"
            )
            search = _Search(setting, space, method, trials)
            if holds_out:
                session.notice(
                    f"no validation was given, so {_HELD_OUT:.0%} of the rows are held out"
                )
            search.load()
            best = search.run()
            rows = [trial.row(trial is best) for trial in search.trials]
            devices = [
                {**device, "rows": best.trained.get(w, 0), "seconds": best.seconds[w]}
                for w, device in crew.devices.items()
                if w in best.seconds
            ]
            model = replace(best.model, history=best.history, devices=devices, trials=rows)
            slot.write(model, best.kept_state())
    return [as_row(row) for row in rows]


class _Search:
    def __init__(self, setting: Setting, space: Space, method: str, trials: int) -> None:
        self._setting, self._crew, self._space = setting, setting.crew, space
        self._count = trials
        self.trials: list[Trial] = []
        self._steps: dict[int, tuple[Steps, Step]] = {}
        self._step_starts: dict[int, float] = {}
        self._best: Trial | None = None
        crew, preparation = setting.crew, setting.preparation
        if setting.shared:
            crew.start()
        else:
            preparation.training.start(crew)
        self._most = preparation.options.get("max_concurrent_trials")
        planned = {w: each.gpu.uuid if each.gpu else None for w, each in crew.workers.items()}
        crew.session.notice(explain(trials, planned, crew.placement.gpu_fraction, self._most))
        crew.start_helper()
        study = {"method": method, "trials": trials, "epochs": preparation.epochs}
        crew.ask_one(
            HELPER, "study", dimensions=space.for_sampler(), seed=preparation.seed, **study
        )

    def load(self) -> None:
        crew = self._crew
        lender, *others = sorted(crew.workers)
        self._setting.preparation.load(crew, [lender] if self._setting.shared else None)
        if self._setting.shared:
            for dataset in ("train", "validation"):
                crew.ask("share", others, lender=lender, dataset=dataset)
        crew.confirm_devices()
        self._setting.started = time.time()

    def run(self) -> Trial:
        crew = self._crew
        devices = {worker: device["gpu_uuid"] for worker, device in crew.devices.items()}
        # Hopping trials wait for one another's shards; spare ones keep those shards busy.
        scheduler = Scheduler(devices, self._most or 2 * len(devices))
        shortest, longest = _POLL_SECONDS
        waited = 0.0
        while True:
            for number, worker in scheduler.assign(self._begin_trial):
                self._post(number, worker)
            if not scheduler.running:
                break
            seconds = min(longest, max(shortest, waited / 10))
            waited += seconds
            for worker, reply in crew.ask("collect", scheduler.running, seconds=seconds).items():
                if "pending" not in reply.header:
                    scheduler.finish(
                        worker, self._advance(scheduler.running[worker], worker, reply)
                    )
                    waited = 0
            crew.session.pause()
        if self._best is None:
            raise MadgpuError(
                f"all {self._count} trials failed; the first: {self.trials[0].error}",
                errors.DIVERGED,
            )
        crew.session.notice(f"trial {self._best.number} is the best, and is stored as the model")
        return self._best

    def _begin_trial(self) -> int | None:
        while len(self.trials) < self._count:
            number = len(self.trials) + 1
            sample = self._crew.ask_one(HELPER, "suggest", trial=number).header["sample"]
            trial = Trial(self._setting, number, self._space.point(sample))
            self.trials.append(trial)
            try:
                steps = trial.steps(*_model_for(self._setting.preparation, trial.params))
            except MadgpuError as error:
                # Choices that are each valid may not go together.
                self._end(trial, str(error))
                continue
            self._steps[number] = steps, next(steps)
            return number
        return None

    def _post(self, number: int, worker: int) -> None:
        step = self._steps[number][1]
        self._step_starts[number] = time.time()
        state = self.trials[number - 1].latest_state()
        self._crew.ask_one(worker, step.op, state, post=True, **step.arguments)

    def _advance(self, number: int, worker: int, reply: Message) -> list[int]:
        """Takes a step's result, and returns the workers that the next step may run on."""
        trial, (steps, _) = self.trials[number - 1], self._steps.pop(number)
        trial.note_step(worker, self._step_starts.pop(number))
        if "failed" in reply.header:
            self._end(trial, reply.header["failed"]["error"])
            return []
        try:
            self._steps[number] = steps, steps.send((worker, reply))
        except StopIteration:
            self._end(trial, trial.error)
            return []
        self._show_progress()
        return self._steps[number][1].workers

    def _show_progress(self) -> None:
        epochs = self._setting.preparation.epochs
        done = sum(len(t.history) if t.state == "running" else epochs for t in self.trials)
        best = self._best and self._best.best.record
        self._crew.job.update(epoch=done, loss=best["val_loss"] if best else None)

    def _end(self, trial: Trial, error: str | None) -> None:
        if error:
            trial.state, trial.error = "failed", error
        score = trial.best.score
        self._crew.ask_one(HELPER, "conclude", trial=trial.number, state=trial.state, score=score)
        loser: Trial | None = trial
        if trial.state == "complete" and (
            self._best is None or (score, trial.number) < (self._best.best.score, self._best.number)
        ):
            loser, self._best = self._best, trial
        if loser:
            loser.drop_state()
        self._show_progress()
        done = sum(each.state != "running" for each in self.trials)
        outcome = error or progress.in_words(trial.best.record or {})
        self._crew.session.notice(
            f"trial {trial.number} {trial.state} ({done}/{self._count} done): {outcome}"
        )
