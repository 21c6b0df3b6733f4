"""The stored models that give a new one weights: see the options that name them."""

from __future__ import annotations

from madgpu.db.coordinator import store
from madgpu.db.coordinator.store import Stored
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.model.architecture.last_layers import new_names
from madgpu.model.architecture.network import input_shapes
from madgpu.model.description import Json, Model
from madgpu.protocol import requests


class Donors:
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
        self._tables = [await store.lock_model(self._session, name) for name in self._names]

    async def read(self) -> None:
        """Under the snapshot of the sources."""
        self._stored = [await Stored.read(self._session, table) for table in self._tables]

    @property
    def any(self) -> bool:
        return bool(self._names)

    @property
    def initial(self) -> Model | None:
        return self._stored[0].model if self._gives_all else None

    async def send(self, group: WorkerGroup, with_new_last_layers: Model | None) -> None:
        model = with_new_last_layers
        fresh = new_names(model.architecture, len(model.encoding.labels)) if model else []
        for donor in self._stored:
            architecture = donor.model.architecture
            shapes = input_shapes(architecture) or donor.model.encoding.shapes_for(architecture)
            request = requests.Donate(architecture, list(map(list, shapes)), self._gives_all, fresh)
            await group.ask(request, payload=donor.state(weights_only=True))
