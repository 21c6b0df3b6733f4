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
from madgpu.db.coordinator.worker_group import Threads, WorkerGroup, running_job
from madgpu.db.runtime.session import Row, Session
from madgpu.model import assembly, pairing
from madgpu.model.architecture.step_size import is_small_step
from madgpu.model.columns import Column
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
        stored = await Stored.read(session, table)
        labels, losses = stored.model.encoding.labels, stored.model.compile["loss"]
        heads = pairing.heads_of(stored.model.architecture, len(labels))
        # fit refuses such a model, but an earlier release or another program may have made one.
        for fault in filter(None, map(pairing.activation_fault, labels, heads, losses)):
            session.warning(f"this model's answers are not to be trusted: {fault}")
        return cls(cluster, placement, stored, opened)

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
    if "positive" in given:
        assembly.choose_positive(scoring.stored.model.encoding, given["positive"])
    for text in assembly.explain_metrics(scoring.stored.model):
        session.notice(text)
    loader = await scoring.loader("evaluate", given.get("nulls", "error"))
    async with scoring.job(loader) as group:
        await loader.run(group, "evaluate")
        await scoring.load_model(group)
        passes = (await group.ask(requests.Evaluate("evaluate"))).values()
        score = requests.Score([each.tally for each in passes])
        scores = await group.ask_one(min(group.workers), score)
    rows = sum(each.rows for each in passes)
    return [{"rows": rows, "loss": scores.loss, "metrics": scores.metrics}]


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
