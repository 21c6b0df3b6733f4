"""madgpu.tune: many trials over one load of the data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from madgpu import errors
from madgpu.db.coordinator.checkpoints import Checkpoints
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.hosts import inventory
from madgpu.db.coordinator.preparation import Arguments, Preparation
from madgpu.db.coordinator.roles import within_cap
from madgpu.db.coordinator.search import Search
from madgpu.db.coordinator.store import Slot
from madgpu.db.coordinator.trial import Objective, Setting, model_for
from madgpu.db.coordinator.worker_group import running_job
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.description import Json
from madgpu.model.options import parse_options
from madgpu.model.space import Choices, Space
from madgpu.model.training_options import TUNE_RULES
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.placement.planner import plan

_DEFAULT_TRIALS = 20
_HELD_OUT = 0.2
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
    """PostgreSQL: a worker for each share of a GPU or, with no GPU, for each core."""
    most = await cluster_for(session, min(wanted, limits.WORKERS))
    hosts, placement = await inventory(most, placement), await within_cap(session, placement)
    on_gpus = sum(bool(each.gpu) for each in plan(most.segments, hosts, placement))
    (host,) = hosts.values()
    cores = max(1, host.cores - host.reserve_cores)
    return on_gpus or min(len(most.segments), cores, host.max_cpu_workers or cores)


async def tune(
    session: Session, model: str | None, space: str, options: str | None, **arguments: Any
) -> list[Row]:
    given = parse_options(options, {**PLACEMENT_RULES, **TUNE_RULES})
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
        given["validation_split"] = _HELD_OUT
    checkpoints = Checkpoints(session, model, space, given, arguments)

    async def prepare() -> tuple[Preparation, Objective]:
        preparation = Preparation(Arguments(**arguments), given, checkpoints)
        cluster.prepare_scans()
        first = Choices.of(next(searched.probes()), preparation.compile)
        await preparation.examine(cluster, first.architecture)
        for point in searched.probes():
            draft = model_for(preparation, point)[0]
            objective = Objective.of(given.get("objective", "val_loss"), draft)
        return preparation, objective

    async def run_search(prepared: tuple[Preparation, Objective]) -> list[Row]:
        preparation, objective = prepared
        shared, prunes = not session.greenplum, method == "hyperband"
        setting = Setting(group, preparation, searched, objective, shared, prunes)
        search = Search(setting, method, trials)
        await search.start()
        if holds_out:
            session.notice(f"no validation was given, so {_HELD_OUT:.0%} of the rows are held out")
        await search.load()
        best = await search.run()
        rows = [trial.row(trial is best) for trial in search.trials]
        devices = [best.devices[worker] for worker in sorted(best.devices)]
        chosen = replace(best.model, history=best.loop.history, devices=devices)
        # Each with its curve, of which a large search keeps every n-th epoch and the last.
        step = 1 + sum(row["epochs"] for row in rows) // _STORED_EPOCHS
        chosen.trials = [
            {**row, "history": trial.loop.history[::-step][::-1]}
            for row, trial in zip(rows, search.trials)
        ]
        chosen.best_epoch = best.loop.kept["epoch"]
        await slot.write(chosen, group.fetch(best.final_state))
        return rows

    first = await prepare()
    async with running_job(cluster, placement, slot.name, trials * first[0].epochs) as group:
        return await checkpoints.run(group, first, prepare, run_search)
