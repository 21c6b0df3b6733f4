"""madgpu.fit and madgpu.autofit, which each train one model where its rows are stored."""

from __future__ import annotations

import functools
from typing import Any

from madgpu.common.options import parse_options
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.keras_jobs import keras_job, preload_early
from madgpu.db.coordinator.store.model_table import Slot, Stored
from madgpu.db.coordinator.training.arguments import Arguments
from madgpu.db.coordinator.training.autofit import AutoPreparation, AutoTraining
from madgpu.db.coordinator.training.checkpoints import Checkpoints
from madgpu.db.coordinator.training.phases import Phases
from madgpu.db.coordinator.training.preparation import Preparation
from madgpu.db.coordinator.training.retraining import RenewedTraining, Retraining
from madgpu.db.coordinator.training.single_model import Training
from madgpu.db.runtime.session import Row, Session
from madgpu.devices.placement.options import Placement
from madgpu.model.architecture.step_size import training_threads
from madgpu.model.autofit import growth
from madgpu.model.description import Model
from madgpu.model.training.training_options import AUTOFIT_RULES, DEFAULT_BATCH_SIZE, FIT_RULES
from madgpu.worker.workloads.keras import JOB_RULES


async def fit(
    session: Session, model: str | None, options: str | None, **arguments: Any
) -> list[Row]:
    phases = Phases()
    given = parse_options(options, {**JOB_RULES, **FIT_RULES})
    placement = Placement.from_options(given)
    cluster = await cluster_for(session, placement.workers)
    warm_start = given.get("warm_start", False)
    slot = await Slot.claim(session, model, given.get("replace", False), warm_start)
    stored = await Stored.read(session, slot.table) if warm_start else None
    is_cold = await preload_early(cluster, given)
    checkpoints = Checkpoints(session, model, given, arguments, stored and stored.checksum)

    async def prepare() -> tuple[Preparation, Model]:
        if stored and growth.can_grow(stored.model):
            preparation: Preparation = Retraining(
                Arguments(**arguments), given, checkpoints, stored
            )
        else:
            previous = stored.model if stored else None
            preparation = Preparation(Arguments(**arguments), given, checkpoints, previous)
        cluster.prepare_scans()
        await preparation.examine(cluster)
        return preparation, preparation.model()

    async def train(prepared: tuple[Preparation, Model]) -> Row:
        kind = RenewedTraining if isinstance(prepared[0], Retraining) else Training
        training = kind(group, prepared[0], phases)
        await training.start(prepared[1], stored)
        return await training.run(slot, stored)

    preparation, draft = await prepare()
    last_epoch = len(draft.history) + preparation.epochs
    # Training asks for an exact number of threads, and never for "either" (see `Threads`). That
    # number affects rounding, and a seed must always give the same result.
    step = draft.architecture, draft.encoding.input_size, preparation.batch_size
    threads = functools.partial(training_threads, *step)
    async with keras_job(cluster, given, slot.name, last_epoch, threads) as group:
        if is_cold:
            phases.lap("start")
            await preparation.read_ahead(group)
            phases.lap("load")
        summary = await checkpoints.run(group, (preparation, draft), prepare, train)
    return _result(session, model, summary, phases)


async def autofit(
    session: Session, model: str | None, options: str | None, **given_arguments: Any
) -> list[Row]:
    phases = Phases()
    given = parse_options(options, {**JOB_RULES, **AUTOFIT_RULES})
    placement = Placement.from_options(given)
    cluster = await cluster_for(session, placement.workers)
    slot = await Slot.claim(session, model, given.get("replace", False))
    await preload_early(cluster, given)
    # These are placeholders. autofit chooses the real values after it has examined the rows.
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
    async with keras_job(cluster, given, slot.name) as group:
        summary = await checkpoints.run(group, prepared, prepare, train)
    return _result(session, model, summary, phases)


def _result(session: Session, model: str | None, summary: Row, phases: Phases) -> list[Row]:
    phases.lap("store")
    session.debug(str(phases))
    return [{**summary, "model": model, "seconds": phases.total}]
