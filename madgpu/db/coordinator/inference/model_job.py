"""What the calls share that apply a stored model to a source."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from madgpu.db.coordinator import imported_inputs, store, weights
from madgpu.db.coordinator.cluster import Cluster, cluster_for
from madgpu.db.coordinator.opening import open_source
from madgpu.db.coordinator.row_loader import RowLoader
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.store import Stored
from madgpu.db.coordinator.worker_group import Threads, WorkerGroup, running_job
from madgpu.db.runtime.session import Session
from madgpu.model import packages, pairing
from madgpu.model.architecture.step_size import is_small_step
from madgpu.model.description import Json
from madgpu.model.training_options import DEFAULT_BATCH_SIZE
from madgpu.placement.options import Placement
from madgpu.protocol import requests


@dataclass
class Scoring:
    """A model and a source, as one snapshot has them."""

    cluster: Cluster
    placement: Placement
    stored: Stored
    source: Source
    options: Json

    @classmethod
    async def open(
        cls, session: Session, model: str | None, source: str | None, options: Json
    ) -> Scoring:
        placement = Placement.from_options(options)
        cluster = await cluster_for(session, placement.workers)
        table = await store.lock_model(session, model)
        cluster.prepare_scans()
        opened = await open_source(session, source, "source")
        stored = await Stored.read(session, table)
        packages.require(stored.model.architecture, stored.model.compile)
        await imported_inputs.suit_source(stored.model, opened)
        for warning in pairing.distrust(stored.model):
            session.warning(warning)
        return cls(cluster, placement, stored, opened, options)

    async def loader(self, purpose: requests.Purpose) -> RowLoader:
        model, weight = self.stored.model, None
        if "weight" in self.options:
            weights.require_apart(
                weight := self.source.named(self.options["weight"]), model.encoding
            )
        nulls = self.options.get("nulls")
        loader = await RowLoader.of(
            self.cluster, self.source, model.encoding, purpose, nulls, weight
        )
        model.encoding.shapes_for(model.architecture)
        return loader

    @contextlib.asynccontextmanager
    async def job(self, loader: RowLoader) -> AsyncIterator[WorkerGroup]:
        model = self.stored.model
        name = await store.display_name(self.cluster.session, self.stored.table)
        # The scan sets a small model's pace, so the worker that trained it will do as it is.
        small = is_small_step(model.architecture, model.encoding.input_size, DEFAULT_BATCH_SIZE)
        threads: Threads = "either" if small else "share"
        async with running_job(self.cluster, self.placement, name, threads=threads) as group:
            await loader.start(group)
            await group.replace_failed_gpus()
            yield group

    async def load_model(self, group: WorkerGroup) -> None:
        await group.confirm_devices()
        build = requests.Build(self.stored.model.recipe())
        built = await group.ask(build, payload=self.stored.state(weights_only=True))
        self.stored.require_weights_for(built[min(built)])

    @contextlib.asynccontextmanager
    async def loaded(self, loader: RowLoader) -> AsyncIterator[WorkerGroup]:
        """Workers that have the model, and the labelled rows as their dataset "evaluate"."""
        async with self.job(loader) as group:
            await loader.run(group, "evaluate", seal=requests.Seal(shuffle=loader.mixes))
            await self.load_model(group)
            yield group
