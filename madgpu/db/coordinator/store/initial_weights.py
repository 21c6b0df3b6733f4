"""The stored models that the options initial_weights and frozen_weights take weights from."""

from __future__ import annotations

from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.runtime.session import Session
from madgpu.model.architecture.last_layers import last_layer_names
from madgpu.model.architecture.network import input_shapes
from madgpu.model.description import Json, Model
from madgpu.worker.workloads.keras.messages.training import SetInitialWeights


class SourceModels:
    def __init__(self, session: Session, options: Json) -> None:
        self._session, self._gives_all = session, "initial_weights" in options
        if self._gives_all and options.get("frozen_weights"):
            raise MadgpuError(
                "initial_weights gives frozen layers their weights too; leave frozen_weights out"
            )
        self._names = (
            [options["initial_weights"]] if self._gives_all else options.get("frozen_weights", [])
        )

    async def lock(self) -> None:
        self._tables = [await model_table.lock_model(self._session, name) for name in self._names]

    async def read(self) -> None:
        """Reads the models. Call it under the same snapshot as the job's sources are read in."""
        self._stored = [await Stored.read(self._session, table) for table in self._tables]

    @property
    def any(self) -> bool:
        return bool(self._names)

    @property
    def initial(self) -> Model | None:
        return self._stored[0].model if self._gives_all else None

    async def send(self, group: WorkerGroup, with_new_last_layers: Model | None) -> None:
        model = with_new_last_layers
        fresh = last_layer_names(model.architecture, len(model.encoding.labels)) if model else []
        for source_model in self._stored:
            await send_weights(group, source_model, gives_all=self._gives_all, fresh=fresh)


async def send_weights(group: WorkerGroup, source_model: Stored, **how: Any) -> None:
    """`how` has further fields of `SetInitialWeights`."""
    architecture = source_model.model.architecture
    shapes = input_shapes(architecture) or source_model.model.encoding.shapes_for(architecture)
    request = SetInitialWeights(architecture, list(map(list, shapes)), **how)
    await group.ask(request, payload=source_model.state(weights_only=True))
