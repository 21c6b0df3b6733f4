"""The steps that are common to all calls that apply a Keras model to a source."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass

from madgpu.db.coordinator.features import imported_inputs, row_weights
from madgpu.db.coordinator.features.row_loader import RowLoader
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.worker_group import Threads, WorkerGroup
from madgpu.db.coordinator.keras_jobs import keras_job
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.model.allow_lists import packages
from madgpu.model.architecture.step_size import is_small_step
from madgpu.model.assembly import pairing
from madgpu.model.description import Json
from madgpu.model.training.training_options import DEFAULT_BATCH_SIZE
from madgpu.worker.workloads.keras.messages.datasets import Purpose, Seal
from madgpu.worker.workloads.keras.messages.training import Build


@dataclass
class ModelJob:
    """A model and a source, both read under the same snapshot."""

    cluster: Cluster
    stored: Stored
    source: Source
    options: Json
    # The stored model's version, from before an imported model takes its shapes from the source.
    version: str = ""

    @classmethod
    async def of(cls, cluster: Cluster, stored: Stored, source: Source, options: Json) -> ModelJob:
        version = json.dumps(stored.version) if "key" in options else ""
        packages.require(stored.model.architecture, stored.model.compile)
        await imported_inputs.suit_source(stored.model, source)
        for warning in pairing.activation_warnings(stored.model):
            cluster.session.warning(warning)
        return cls(cluster, stored, source, options, version)

    async def loader(self, purpose: Purpose) -> RowLoader:
        model, weight = self.stored.model, None
        if "weight" in self.options:
            row_weights.require_apart(
                weight := self.source.named(self.options["weight"]), model.encoding
            )
        nulls = self.options.get("nulls")
        loader = await RowLoader.of(
            self.cluster, self.source, model.encoding, purpose, nulls, weight
        )
        model.encoding.shapes_for(model.architecture)
        return loader

    @contextlib.asynccontextmanager
    async def running(self, loader: RowLoader) -> AsyncIterator[WorkerGroup]:
        model = self.stored.model
        name = await model_table.display_name(self.cluster.session, self.stored.table)
        # The scan limits the speed of a small model, so the worker that trained it can be reused
        # whatever its number of threads.
        small = is_small_step(model.architecture, model.encoding.input_size, DEFAULT_BATCH_SIZE)
        threads: Threads = "either" if small else "share"
        async with keras_job(self.cluster, self.options, name, threads=threads) as group:
            await loader.feed.start(group)
            await group.replace_failed_gpus()
            yield group

    async def load_model(self, group: WorkerGroup) -> None:
        await group.confirm_devices()
        build = Build(self.stored.model.recipe())
        built = await group.ask(build, payload=self.stored.state(weights_only=True))
        self.stored.require_weights_for(built[min(built)])

    @contextlib.asynccontextmanager
    async def loaded(self, loader: RowLoader) -> AsyncIterator[WorkerGroup]:
        """Yields workers that hold the model, and the labelled rows as the dataset "evaluate"."""
        async with self.running(loader) as group:
            await loader.run(group, "evaluate", seal=Seal(shuffle=loader.feed.mixes))
            await self.load_model(group)
            yield group
