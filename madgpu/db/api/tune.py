"""madgpu.tune, which loads the data once and runs many trials on it."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from madgpu.common import errors, limits
from madgpu.common.errors import MadgpuError
from madgpu.common.options import parse_options
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.jobs.hosts import inventory
from madgpu.db.coordinator.jobs.roles import within_cap
from madgpu.db.coordinator.keras_jobs import keras_job
from madgpu.db.coordinator.store.model_table import Slot
from madgpu.db.coordinator.training.arguments import HELD_OUT, Arguments
from madgpu.db.coordinator.training.checkpoints import Checkpoints
from madgpu.db.coordinator.training.preparation import Preparation
from madgpu.db.coordinator.training.search import Search
from madgpu.db.coordinator.training.trial import Objective, SearchContext, model_for
from madgpu.db.runtime.session import Row, Session
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import plan
from madgpu.model.description import Json
from madgpu.model.training.search_space import Choices, Space
from madgpu.model.training.training_options import TUNE_RULES
from madgpu.worker.workloads.keras import JOB_RULES

_DEFAULT_TRIALS = 20
_STORED_EPOCHS = 20_000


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


async def _local_slots(session: Session, placement: Placement, wanted: int) -> int:
    """Returns how many workers a search uses on PostgreSQL, up to `wanted`.

    There is one for each share of a GPU or, if there is no GPU, one for each core.
    """
    most = await cluster_for(session, min(wanted, limits.WORKERS))
    hosts, placement = await inventory(most, placement), await within_cap(session, placement)
    on_gpus = sum(bool(each.gpu) for each in plan(most.segments, hosts, placement))
    (host,) = hosts.values()
    cores = max(1, host.cores - host.reserve_cores)
    return on_gpus or min(len(most.segments), cores, host.max_cpu_workers or cores)


async def tune(
    session: Session, model: str | None, space: str, options: str | None, **arguments: Any
) -> list[Row]:
    given = parse_options(options, {**JOB_RULES, **TUNE_RULES})
    searched = Space(space)
    method, trials = _method_and_trials(searched, given)
    placement = Placement.from_options(given)
    if not session.greenplum and "workers" not in given:
        wanted = min(trials, given.get("max_concurrent_trials", trials))
        placement = replace(placement, workers=await _local_slots(session, placement, wanted))
    cluster = await cluster_for(session, placement.workers)
    slot = await Slot.claim(session, model, given.get("replace", False))
    holds_out = arguments["validation"] is None and not given.get("validation_split")
    if holds_out:
        given["validation_split"] = HELD_OUT
    checkpoints = Checkpoints(session, model, space, given, arguments)

    async def prepare() -> tuple[Preparation, Objective]:
        preparation = Preparation(Arguments(**arguments), given, checkpoints)
        cluster.prepare_scans()
        first = Choices.of(next(searched.probes()), preparation.request.compile)
        await preparation.examine(cluster, first.architecture)
        for point in searched.probes():
            draft = model_for(preparation, point)[0]
            objective = Objective.of(given.get("objective", "val_loss"), draft)
        return preparation, objective

    async def run_search(prepared: tuple[Preparation, Objective]) -> list[Row]:
        preparation, objective = prepared
        shared, prunes = not session.greenplum, method == "hyperband"
        context = SearchContext(group, preparation, searched, objective, shared, prunes)
        search = Search(context, method, trials)
        await search.start()
        if holds_out:
            session.notice(f"no validation was given, so {HELD_OUT:.0%} of the rows are held out")
        await search.load()
        best = await search.run()
        rows = [trial.row(trial is best) for trial in search.trials]
        devices = [best.devices[worker] for worker in sorted(best.devices)]
        chosen = replace(best.model, history=best.loop.history, devices=devices)
        # Each trial is stored with its history. A large search keeps only every n-th epoch, counted
        # back from the last.
        step = 1 + sum(row["epochs"] for row in rows) // _STORED_EPOCHS
        chosen.trials = [
            {**row, "history": trial.loop.history[::-step][::-1]}
            for row, trial in zip(rows, search.trials)
        ]
        chosen.best_epoch, chosen.trained_at = best.loop.kept["epoch"], time.time()
        await slot.write(chosen, group.fetch(best.final_state))
        return rows

    first = await prepare()
    async with keras_job(cluster, given, slot.name, trials * first[0].epochs) as group:
        return await checkpoints.run(group, first, prepare, run_search)
