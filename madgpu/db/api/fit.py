"""madgpu.fit and madgpu.autofit: one model, trained where its rows are."""

from __future__ import annotations

import copy
import functools
from typing import Any

from madgpu.db.coordinator.automatic import AutoPreparation, AutoTraining
from madgpu.db.coordinator.checkpoints import Checkpoints
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.hosts import preload_early
from madgpu.db.coordinator.phases import Phases
from madgpu.db.coordinator.preparation import Arguments, Preparation
from madgpu.db.coordinator.store import Slot, Stored
from madgpu.db.coordinator.training import Training
from madgpu.db.coordinator.worker_group import running_job
from madgpu.db.runtime.session import Row, Session
from madgpu.model.architecture.step_size import training_threads
from madgpu.model.description import Model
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
    checkpoints = Checkpoints(session, model, given, arguments, stored and stored.checksum)

    async def prepare() -> tuple[Preparation, Model]:
        previous = copy.deepcopy(stored.model) if stored else None
        preparation = Preparation(Arguments(**arguments), given, checkpoints, previous)
        cluster.prepare_scans()
        await preparation.examine(cluster)
        return preparation, preparation.model()

    async def train(prepared: tuple[Preparation, Model]) -> Row:
        training = Training(group, prepared[0], phases)
        await training.start(prepared[1], stored)
        return await training.run(slot)

    preparation, draft = await prepare()
    last_epoch = len(draft.history) + preparation.epochs
    # Never "either": the number of threads affects rounding, and a seed must give one result.
    step = draft.architecture, draft.encoding.input_size, preparation.batch_size
    threads = functools.partial(training_threads, *step)
    async with running_job(cluster, placement, slot.name, last_epoch, threads) as group:
        summary = await checkpoints.run(group, (preparation, draft), prepare, train)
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
    checkpoints = Checkpoints(session, model, given, given_arguments)

    async def prepare() -> AutoPreparation:
        preparation = AutoPreparation(arguments, given, checkpoints)
        cluster.prepare_scans()
        await preparation.examine(cluster)
        return preparation

    async def train(preparation: AutoPreparation) -> Row:
        training = AutoTraining(group, preparation, phases)
        await training.start()
        return await training.run(slot)

    prepared = await prepare()
    async with running_job(cluster, placement, slot.name) as group:
        summary = await checkpoints.run(group, prepared, prepare, train)
    return _result(session, model, summary, phases)


def _result(session: Session, model: str | None, summary: Row, phases: Phases) -> list[Row]:
    phases.lap("store")
    session.debug(str(phases))
    return [{**summary, "model": model, "seconds": phases.total}]
