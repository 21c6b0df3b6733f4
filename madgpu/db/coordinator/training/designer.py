"""Works out a model's features, labels and network from a request and its source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.features import imported_inputs, label_columns, recognition
from madgpu.db.coordinator.features.user_features import Features
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store.initial_weights import SourceModels
from madgpu.db.coordinator.training import warm_start
from madgpu.db.coordinator.training.arguments import TrainingRequest
from madgpu.db.coordinator.training.model_design import ModelDesign
from madgpu.db.coordinator.training.settled_values import SettledValues
from madgpu.model.assembly import assembler, inheritance, pairing
from madgpu.model.compile.outputs import by_position
from madgpu.model.compile.params import loss_family
from madgpu.model.description import Json, Model
from madgpu.model.encoders.choosing import Style
from madgpu.model.encoding import Encoding


@dataclass
class Designer:
    """Makes fit's choices. autofit has a subclass that makes its own."""

    source: Source
    request: TrainingRequest
    source_models: SourceModels
    # The user's architecture or, in a search, the first of the architectures to try.
    given_network: Json | None
    settled: SettledValues
    say: Callable[[str], None]

    @property
    def _network(self) -> Json | None:
        initial = self.source_models.initial
        return self.given_network or (initial.architecture if initial else None)

    @property
    def _scale(self) -> str | float:
        initial, default = self.source_models.initial, "none" if self.given_network else "standard"
        if initial:
            default = initial.fixed.get("scale", "none")
        scale: str | float = self.request.options.get("scale", self.source.packed_scale or default)
        return scale

    async def design(self, label: str) -> ModelDesign:
        labels, previous = self.source.listed(label, "label"), self.request.previous
        design = await (self._continued(previous, labels) if previous else self._new(labels))
        design.assembler.freeze = self.request.options.get("freeze")
        return design

    async def _continued(self, previous: Model, labels: list[Column]) -> ModelDesign:
        request, listed = self.request, self.request.arguments.features
        features = self.source.listed(listed, "features") if listed else None
        given = [column.name for column in features] if features else None
        await imported_inputs.suit_source(previous, self.source)
        names = [column.name for column in labels]
        warm_start.check_unchanged(previous, names, given, request.architecture, request.options)
        compiled = previous.compile if request.arguments.compile_params is None else request.compile
        compiled["loss"] = compiled["loss"] or previous.compile["loss"]
        regressions = [loss_family(each) == "regression" for each in previous.compile["loss"]]
        return ModelDesign(
            assembler.Assembler(previous.encoding, regressions, self.say, previous),
            previous.architecture,
            compiled,
            request.options,
            scale="none",
            has_source_models=self.source_models.any,
            left_out=previous.left_out,
        )

    async def _new(self, labels: list[Column]) -> ModelDesign:
        request, initial = self.request, self.source_models.initial
        architecture, names = request.architecture, [column.name for column in labels]
        features = self._features(labels)
        inherited = features.inherit(initial, request.options) if initial else set()
        if initial and not self.given_network:
            features.take_sequences_of(initial)
        if architecture:
            given = [column.name for column in features.columns]
            for text in assembler.explain_ends(architecture, given, names):
                self.say(text)
        labels = [labels[index] for index in assembler.label_order(architecture, names)]
        outputs = assembler.output_names(architecture, [column.name for column in labels])
        losses = by_position(request.compile, outputs)["loss"] or [None] * len(labels)
        losses = [None if pairing.leaves_task_to_label(each) else each for each in losses]
        regressions = [await self._is_regression(*pair) for pair in zip(labels, losses)]
        described = await label_columns.describe(self.source, features, labels, losses, regressions)
        same_task = initial and inheritance.take_labels(initial, described.labels, regressions)
        encoding = self.settled.settle_encoding(described)
        if not request.options.get("task"):
            await self._doubt_labels(encoding, losses)
        design = ModelDesign(
            assembler.Assembler(encoding, regressions, self.say),
            architecture,
            request.compile,
            request.options,
            self._scale,
            self.source_models.any,
            self._network,
            features.left_out,
            inherited,
        )
        learns = any(each.learns for each in design.own_encoding.features)
        design.assembler.sized = not (design.to_adapt or learns)
        design.assembler.scales_labels = design.scale in ("standard", "robust") and not same_task
        if initial and not self.given_network:
            _take_network(design, initial, bool(same_task))
        return design

    def _features(self, labels: list[Column]) -> Features:
        options, listed = self.request.options, self.request.arguments.features
        style = Style(options.get("nulls") == "impute", self._scale == "robust", not self._network)
        initial = self.source_models.initial
        if initial and listed is None and not self.given_network:
            theirs = initial.encoding.by_column()
            if set(theirs) <= set(self.source.columns):
                listed = ", ".join(map(quote, theirs))
        return Features(self.source, listed, labels, options, style)

    async def _is_regression(self, label: Column, loss: Json | None) -> bool:
        has_pictures = await recognition.has_pictures(self.source, label)
        task = self.request.options.get("task")
        return label_columns.is_regression(label, loss, task, has_pictures)

    async def _doubt_labels(self, encoding: Encoding, losses: Sequence[Json | None]) -> None:
        for label, loss in zip(encoding.labels, losses):
            by_type_alone = not (loss or self.request.architecture)
            await label_columns.doubt_classes(self.source, label, by_type_alone)


def _take_network(design: ModelDesign, initial: Model, same_task: bool) -> None:
    """Uses the network of the model in initial_weights, with new last layers for a new task."""
    if "hidden_units" in design.options:
        raise MadgpuError("hidden_units shapes the default network; give it or initial_weights")
    if same_task:
        design.architecture = initial.architecture
        design.compile["loss"] = design.compile["loss"] or initial.compile["loss"]
    else:
        design.assembler.base = initial
        for each in design.encoding.features:
            each.forget_labels()
