"""The tables that a training job reads, and the loaders that send their rows to workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from madgpu.common.columns import Column
from madgpu.db.coordinator.features import row_weights
from madgpu.db.coordinator.features.row_loader import RowLoader
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.sources.opening import open_source
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.training.arguments import TrainingRequest
from madgpu.db.runtime.session import Session
from madgpu.model.description import Json
from madgpu.model.encoders.dividers import Divider
from madgpu.model.encoding import Encoding


@dataclass
class TrainingSources:
    source: Source
    # The source's name, as the model records it.
    name: str
    validation: Source | None
    _request: TrainingRequest
    _say: Callable[[str], None]

    @classmethod
    async def open(
        cls, session: Session, request: TrainingRequest, say: Callable[[str], None]
    ) -> TrainingSources:
        arguments, validation = request.arguments, None
        source = await open_source(session, arguments.source, "source")
        name = await model_table.display_name(session, source.table)
        if arguments.validation is not None:
            validation = await open_source(session, arguments.validation, "validation")
            if validation.table == source.table:
                say("validation is the source itself, so its figures flatter the model")
        return cls(source, name, validation, request, say)

    def weight_column(self, encoding: Encoding) -> Column | None:
        """Returns the column of row weights. A warm start defaults to the last fit's column."""
        options, previous = self._request.options, self._request.previous
        name = options.get("weight", previous and previous.weight)
        if name is None:
            return None
        if "weight" not in options and name not in self.source.columns:
            self._say(
                f'the source lacks the weights "{name}" of the last fit, so all rows weigh the same'
            )
            return None
        row_weights.require_apart(column := self.source.named(name), encoding)
        return column

    async def training_loader(
        self, cluster: Cluster, encoding: Encoding, weight: Column | None, by: str | Json | None
    ) -> RowLoader:
        """`by` says how rows are held out. A column that it names travels with the rows."""
        divider = None
        if isinstance(by, dict):
            ((kind, name),) = by.items()
            feature = next((each for each in encoding.features if each.name == name), None)
            column = self.source.column(feature.column_name if feature else name)
            divider = Divider.of(column, kind == "time", feature)
        nulls = self._request.options.get("nulls")
        return await RowLoader.of(cluster, self.source, encoding, "train", nulls, weight, divider)

    async def validation_loader(
        self, cluster: Cluster, encoding: Encoding, weight: Column | None
    ) -> RowLoader | None:
        if not (source := self.validation):
            return None
        if weight and not (weight := source.columns.get(weight.name)):
            self._say(f"{source.table.sql} has no column of weights, so all rows weigh the same")
        nulls = self._request.options.get("nulls")
        return await RowLoader.of(cluster, source, encoding, "evaluate", nulls, weight)
