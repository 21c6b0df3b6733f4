"""madgpu.fit and madgpu.autofit: one model, trained where its rows are."""

from __future__ import annotations

import functools
from typing import Any

from madgpu.db.coordinator.automatic import AutoPreparation, AutoTraining
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.hosts import preload_early
from madgpu.db.coordinator.phases import Phases
from madgpu.db.coordinator.preparation import Arguments, Preparation
from madgpu.db.coordinator.store import Slot, Stored
from madgpu.db.coordinator.training import Training
from madgpu.db.coordinator.worker_group import running_job
from madgpu.db.runtime.session import Row, Session
from madgpu.model.architecture.step_size import training_threads
from madgpu.model.options import parse_options
from madgpu.model.training_options import AUTOFIT_RULES, DEFAULT_BATCH_SIZE, FIT_RULES
from madgpu.placement.options import PLACEMENT_RULES, Placement


async def fit(
    session: Session, model: str | None, options: str | None, **arguments: Any
) -> list[Row]:
    phases = Phases()
    given = parse_options(options, {**PLACEMENT_RULES, **FIT_RULES})
    placement = Placement.from_options(given)
    cluster = await cluster_for(session, placement.workers)
    warm_start = given.get("warm_start", False)
    slot = await Slot.claim(session, model, given.get("replace", False), warm_start)
    stored = await Stored.read(session, slot.table) if warm_start else None
    await preload_early(cluster, placement)
    preparation = Preparation(Arguments(**arguments), given, stored.model if stored else None)
    cluster.prepare_scans()
    await preparation.examine(cluster)
    draft = preparation.model()
    last_epoch = len(draft.history) + preparation.epochs
    # Never "either": the number of threads affects rounding, and a seed must give one result.
    step = draft.architecture, draft.encoding.input_size, preparation.batch_size
    threads = functools.partial(training_threads, *step)
    async with running_job(cluster, placement, slot.name, last_epoch, threads) as group:
        training = Training(group, preparation, phases)
        await training.start(draft, stored)
        summary = await training.run(slot)
    return _result(session, model, summary, phases)


async def autofit(
    session: Session, model: str | None, options: str | None, **given_arguments: Any
) -> list[Row]:
    phases = Phases()
    given = parse_options(options, {**PLACEMENT_RULES, **AUTOFIT_RULES})
    placement = Placement.from_options(given)
    cluster = await cluster_for(session, placement.workers)
    slot = await Slot.claim(session, model, given.get("replace", False))
    await preload_early(cluster, placement)
    # The rows decide these.
    open_choices: dict[str, Any] = {"architecture": None, "compile_params": None, "epochs": 1}
    arguments = Arguments(**given_arguments, **open_choices, batch_size=DEFAULT_BATCH_SIZE)
    preparation = AutoPreparation(arguments, given)
    cluster.prepare_scans()
    await preparation.examine(cluster)
    async with running_job(cluster, placement, slot.name) as group:
        training = AutoTraining(group, preparation, phases)
        await training.start()
        summary = await training.run(slot)
    return _result(session, model, summary, phases)


def _result(session: Session, model: str | None, summary: Row, phases: Phases) -> list[Row]:
    phases.lap("store")
    session.debug(str(phases))
    return [{**summary, "model": model, "seconds": phases.total}]
