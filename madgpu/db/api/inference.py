"""madgpu.predict and madgpu.evaluate."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from madgpu.db.coordinator import output as output_table
from madgpu.db.coordinator import store
from madgpu.db.coordinator.cluster import Cluster, cluster_for
from madgpu.db.coordinator.opening import open_source
from madgpu.db.coordinator.row_loader import RowLoader
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.store import Stored
from madgpu.db.coordinator.strategies import add_up
from madgpu.db.coordinator.worker_group import Threads, WorkerGroup, running_job
from madgpu.db.runtime.catalog import Column
from madgpu.db.runtime.session import Row, Session
from madgpu.model.architecture.step_size import is_small_step
from madgpu.model.description import Json
from madgpu.model.options import parse_options
from madgpu.model.training_options import DEFAULT_BATCH_SIZE, EVALUATE_RULES, PREDICT_RULES
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.protocol import requests


@dataclass
class _Scoring:
    """A model and a source, as one snapshot has them."""

    cluster: Cluster
    placement: Placement
    stored: Stored
    source: Source

    @classmethod
    async def open(
        cls, session: Session, model: str | None, source: str | None, options: Json
    ) -> _Scoring:
        placement = Placement.from_options(options)
        cluster = await cluster_for(session, placement.workers)
        table = await store.lock_model(session, model)
        cluster.prepare_scans()
        opened = await open_source(session, source, "source")
        return cls(cluster, placement, await Stored.read(session, table), opened)

    async def loader(self, purpose: requests.Purpose, nulls: requests.Nulls) -> RowLoader:
        model = self.stored.model
        loader = await RowLoader.of(self.cluster, self.source, model.encoding, purpose, nulls)
        model.encoding.shapes_for(model.architecture)
        return loader

    def kept_columns(self, keep: str | None) -> list[Column]:
        if keep is not None:
            return self.source.listed(keep, "keep") if keep.strip() else []
        features = {feature.name for feature in self.stored.model.encoding.features}
        return [column for column in self.source.columns.values() if column.name not in features]

    @contextlib.asynccontextmanager
    async def job(self, loader: RowLoader) -> AsyncIterator[WorkerGroup]:
        model = self.stored.model
        name = await store.display_name(self.cluster.session, self.stored.table)
        # The scan sets a small model's pace, so the worker that trained it will do as it is.
        small = is_small_step(model.architecture, model.encoding.input_size, DEFAULT_BATCH_SIZE)
        threads: Threads = "either" if small else "share"
        async with running_job(self.cluster, self.placement, name, threads=threads) as group:
            await loader.start(group)
            yield group

    async def load_model(self, group: WorkerGroup) -> None:
        await group.confirm_devices()
        build = requests.Build(self.stored.model.recipe())
        await group.ask(build, payload=self.stored.state(weights_only=True))


async def evaluate(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    given = parse_options(options, {**PLACEMENT_RULES, **EVALUATE_RULES})
    scoring = await _Scoring.open(session, model, source, given)
    loader = await scoring.loader("evaluate", given.get("nulls", "error"))
    async with scoring.job(loader) as group:
        unseen = sum(each.unseen for each in (await loader.run(group, "evaluate")).values())
        await scoring.load_model(group)
        passes = await group.ask(requests.Evaluate("evaluate"))
        tally = add_up(each.tally for each in passes.values())
        scores = await group.ask_one(min(group.workers), requests.Score(tally, unseen))
    return [{"rows": round(tally[1]) + unseen, "loss": scores.loss, "metrics": scores.metrics}]


async def predict(
    session: Session,
    model: str | None,
    source: str | None,
    output: str | None,
    keep: str | None,
    options: str | None,
) -> int:
    given = parse_options(options, {**PLACEMENT_RULES, **PREDICT_RULES})
    scoring = await _Scoring.open(session, model, source, given)
    kept = scoring.kept_columns(keep)
    await output_table.require_exact(session, kept)
    loader = await scoring.loader("predict", given.get("nulls", "keep"))
    columns = await output_table.column_list(session, kept, scoring.stored.model.encoding)
    table = await output_table.create(
        scoring.cluster, output, columns, given.get("replace", False), scoring.source.table
    )
    if loader.survey.empty:
        return 0
    async with scoring.job(loader) as group:
        await loader.run(group, "predict", keep=[column.name for column in kept])
        await scoring.load_model(group)
        return await output_table.fill(group, table, bool(kept))
