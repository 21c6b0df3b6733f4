"""madgpu.fit: one model, trained where its rows are."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from madgpu.db.api.reports import as_row
from madgpu.db.coordinator import epochs as progress
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.phases import Phases
from madgpu.db.coordinator.preparation import Preparation, Request
from madgpu.db.coordinator.store import Slot, Stored
from madgpu.db.coordinator.strategies import Averaging, Hopping, Strategy, Tally
from madgpu.db.coordinator.worker_group import Crew, Threads, running_job
from madgpu.db.runtime.session import Row, Session
from madgpu.model.architecture.step_size import is_small_step
from madgpu.model.description import Model
from madgpu.model.options import parse_options
from madgpu.model.training_options import FIT_RULES
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.protocol import Header


def fit(session: Session, name: str | None, *arguments: Any) -> list[Row]:
    phases = Phases()
    options = parse_options(arguments[-1], {**PLACEMENT_RULES, **FIT_RULES})
    placement = Placement.from_options(options)
    cluster = cluster_for(session, placement.workers)
    slot = Slot(session, name, options.get("replace", False), options.get("warm_start", False))
    stored = Stored.read(session, slot.table) if options.get("warm_start") else None
    with session.settings(cluster.job_settings()):
        request = Request(*arguments[:-1])
        preparation = Preparation(cluster, request, options, stored.model if stored else None)
        draft = preparation.model()
        last_epoch = len(draft.history) + preparation.epochs
        # Never "either": the number of threads affects rounding, and a seed must give one result.
        small = is_small_step(draft.architecture, draft.encoding.input_size, preparation.batch_size)
        threads: Threads = "one" if small else "share"
        with running_job(cluster, placement, slot.name, last_epoch, threads) as crew:
            training = _Training(crew, preparation, draft, stored, phases)
            kept = training.run()
            model = training.model
            slot.write(model, training.strategy.final_state())
    phases.lap("store")
    session.debug(str(phases))
    summary = {
        **kept,
        "model": name,
        "epochs": len(model.history),
        "rows": sum(device["rows"] for device in model.devices),
        "seconds": phases.total,
        "gpu_workers": crew.count("gpu"),
        "cpu_workers": crew.count("cpu"),
    }
    return [as_row(summary)]


class _Training:
    def __init__(
        self,
        crew: Crew,
        preparation: Preparation,
        draft: Model,
        stored: Stored | None,
        phases: Phases,
    ) -> None:
        self._crew, self._preparation, self._phases = crew, preparation, phases
        preparation.training.start(crew)
        averages = len(crew.workers) > 1 and preparation.options.get("strategy") != "hop"
        if averages:
            crew.start_helper()
        # A default regressor's last layer depends on the labels, so it must wait for them.
        if preparation.architecture or draft.task == "classification":
            # Built and traced during the scan, which a faulty architecture then ends early.
            rehearse = "weighted" if "class_weight" in preparation.options else "plain"
            crew.ask("build", post=True, recipe=draft.recipe(), rehearse=rehearse)
        phases.lap("start")
        preparation.load(crew)
        phases.lap("load")
        crew.confirm_devices()
        self.model = replace(preparation.model(), history=list(draft.history))
        self.strategy = self._build(averages, stored)
        self._warn_of_mixed_devices()
        phases.lap("start")

    def _build(self, averages: bool, stored: Stored | None) -> Strategy:
        crew, model, rows = self._crew, self.model, self._preparation.rows
        # Averaging n workers takes one step where a single worker takes n, each less noisy.
        factor = math.sqrt(sum(map(bool, rows.values()))) if averages else 1
        if factor > 1 and not model.has_learning_rate:
            crew.session.notice(
                f"the default learning rate is multiplied by {factor:.3g} to suit the number of "
                "workers; one given in compile_params is used as it is"
            )
        first = min(worker for worker in rows if rows[worker])
        recipe = model.recipe(restart=True, rate_factor=factor)
        built = crew.ask("build", recipe=recipe)[first].header
        model.weights_bytes = built["weights_bytes"]
        state: Iterable[bytes] = ()
        if stored:
            state = stored.state(weights_only=not self._keeps_optimizer(stored.model))
        elif averages:
            # One seed need not give the same start on a GPU and on a CPU.
            state = crew.download(first, crew.ask_one(first, "build", send="weights"))
        return (
            Averaging(crew, rows, state, built["layout"])
            if averages
            else Hopping(crew, rows, state)
        )

    def _keeps_optimizer(self, previous: Model) -> bool:
        def variables(model: Model) -> tuple[Any, ...]:
            optimizer = model.compile["optimizer"]
            shaping = ("momentum", "amsgrad", "centered", "gradient_accumulation_steps")
            return optimizer["class_name"], [bool(optimizer["config"].get(k)) for k in shaping]

        keeps = variables(previous) == variables(self.model)
        if not keeps and previous.history:
            self._crew.session.notice("the optimizer has changed, so its state starts afresh")
        return keeps

    def _warn_of_mixed_devices(self) -> None:
        gpus, cpus = self._crew.count("gpu"), self._crew.count("cpu")
        if gpus and cpus:
            self._crew.session.notice(
                f"this job mixes GPU workers ({gpus}) and CPU workers ({cpus}), and the slowest "
                'sets the pace; give {"device": "gpu"} to send all rows to the GPUs, or a lower '
                "gpu_fraction to share them"
            )

    def _report(self, tally: Tally, unseen: int = 0) -> Header:
        worker = min(self._crew.workers)
        return self._crew.ask_one(worker, "report", tally=tally, unseen=unseen).header

    def _epoch(self, epoch: int) -> Header:
        preparation, started = self._preparation, time.monotonic()
        parts = preparation.options.get("syncs_per_epoch", 1) if len(self._crew.workers) > 1 else 1
        train = self._report(
            self.strategy.train_epoch(parts, preparation.training_arguments(epoch))
        )
        self._phases.lap("merge")
        self._phases.move(self.strategy.epoch_work, "merge", "train")
        validation = None
        if preparation.validates:
            validation = self._report(self.strategy.evaluate(), preparation.unseen)
            self._phases.lap("validate")
        return progress.epoch_record(epoch, train, validation, time.monotonic() - started)

    def run(self) -> Header:
        """Trains, and returns the record of the epoch whose weights are kept."""
        crew, preparation, history = self._crew, self._preparation, self.model.history
        patience = preparation.options.get("patience")
        best = progress.Best(patience)
        first, last = len(history) + 1, len(history) + preparation.epochs
        for epoch in range(first, last + 1):
            record = self._epoch(epoch)
            history.append(record)
            # The first epoch includes tracing the model, so it says little about the others.
            recent = history[min(first, epoch - 1) :][-5:]
            left = (last - epoch) * sum(each["seconds"] for each in recent) / len(recent)
            crew.job.update(epoch=epoch, loss=record["loss"])
            crew.session.notice(
                f"epoch {epoch}/{last}: {progress.in_words(record)} "
                f"({record['seconds']:.1f} s, about {progress.duration(left)} left)"
            )
            score = record["val_loss" if preparation.validates else "loss"]
            if patience is not None and best.offer(record, score):
                self.strategy.remember()
            if best.out_of_patience:
                break
        kept = best.record or history[-1]
        if kept is not history[-1]:
            crew.session.notice(f"no better after epoch {kept['epoch']}, so its weights are kept")
        trained, seconds = self.strategy.trained, self.strategy.seconds
        self.model.devices = [
            {**device, "rows": trained.get(worker, 0), "seconds": seconds[worker]}
            for worker, device in crew.devices.items()
        ]
        return kept
