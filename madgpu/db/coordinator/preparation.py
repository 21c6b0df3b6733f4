"""What all training shares: from a request to checked columns, loaded workers and a model."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from madgpu.db.coordinator import (
    columns,
    holding_out,
    imported_inputs,
    recognition,
    store,
    warm_start,
    weights,
)
from madgpu.db.coordinator.adapting import Adapter, assign
from madgpu.db.coordinator.checkpoints import Checkpoints
from madgpu.db.coordinator.cluster import Cluster
from madgpu.db.coordinator.donors import Donors
from madgpu.db.coordinator.features import Features
from madgpu.db.coordinator.opening import open_source
from madgpu.db.coordinator.row_loader import RowLoader
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.errors import BAD_DATA, MadgpuError
from madgpu.model import assembly, inheritance, learning, pairing
from madgpu.model.architecture.frozen import frozen_layers, unlearnable_layers
from madgpu.model.architecture.network import parse_architecture
from madgpu.model.architecture.perceptron import HIDDEN_UNITS
from madgpu.model.columns import Column
from madgpu.model.compile.outputs import by_position
from madgpu.model.compile.params import loss_family, parse_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.choosing import Style
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.encoders.raw import Raw
from madgpu.model.names import quote
from madgpu.model.training_options import check_batch_size, check_epochs
from madgpu.protocol import requests

_NAMED_IN_A_NOTICE = 5


@dataclass
class Arguments:
    """Those that fit, autofit and tune have in common."""

    source: str | None
    label: str | None
    features: str | None
    architecture: str | None
    compile_params: str | None
    epochs: int
    batch_size: int
    validation: str | None


class Preparation:
    """Construction and `examine` check all that can be checked before any worker starts."""

    def __init__(
        self,
        arguments: Arguments,
        options: Json,
        checkpoints: Checkpoints,
        previous: Model | None = None,
    ) -> None:
        self.checkpoints = checkpoints
        # What it takes from the rows. A resumed job keeps that, whatever rows have come since.
        self.learnt: Json = {}
        self._arguments = arguments
        self.options = options
        self.epochs = check_epochs("epochs", arguments.epochs)
        self.batch_size = check_batch_size("batch_size", arguments.batch_size)
        self.previous = previous
        seed = options.get("seed", previous.seed if previous else secrets.randbits(31))
        self.seed: int = self._settled("seed", seed)
        given = arguments.architecture
        self.architecture = None if given is None else parse_architecture(given)
        self.compile = parse_compile_params(arguments.compile_params)
        if self.architecture and "hidden_units" in options:
            raise MadgpuError("hidden_units shapes the default network; give it or an architecture")
        if arguments.validation is not None and options.get("validation_split"):
            raise MadgpuError("give either a validation table or validation_split, not both")
        self._said: set[str] = set()
        self._holdout: Json | None = None
        self._left_out = previous.left_out if previous else []
        # The columns whose encoders are those of the model in initial_weights.
        self._inherited: set[str] = set()
        # By worker, once the rows are loaded.
        self.rows: dict[int, int] = {}
        self.validation_rows: dict[int, int] = {}

    def _settled(self, name: str, found: Any) -> Any:
        """The checkpoint's value in place of the one found now, if there is a checkpoint."""
        self.learnt[name] = (self.checkpoints.preparation or {}).get(name, found)
        return copy.deepcopy(self.learnt[name])

    def _settled_encoding(self, found: Encoding) -> Encoding:
        saved = self.checkpoints.preparation
        if saved and not Encoding.from_json(saved["encoding"]).can_replace(found):
            self.checkpoints.discard("the source's columns or classes have changed")
        settled = self._settled("encoding", copy.deepcopy(found.to_json()))
        return Encoding.from_json(settled) if self.checkpoints.preparation else found

    def _say(self, text: str) -> None:
        """Once, though many trials have the same to say."""
        if text not in self._said:
            self._said.add(text)
            self._source.session.notice(text)

    async def examine(self, cluster: Cluster, searched: Json | None = None) -> None:
        """Looks at the sources. From here on, the call reads them under one snapshot.

        `searched` is the first of a search's architectures.
        """
        session, arguments = cluster.session, self._arguments
        options, previous = self.options, self.previous
        if arguments.label is None:
            raise MadgpuError("label must name the column to predict, not be NULL")
        if previous:
            warm_start.refuse_initial_weights(options)
        donors = Donors(session, options)
        await donors.lock()
        self._source = source = await open_source(session, arguments.source, "source")
        self._source_name = await store.display_name(session, source.table)
        held_out = None
        if arguments.validation is not None:
            held_out = await open_source(session, arguments.validation, "validation")
            if held_out.table == source.table:
                self._say("validation is the source itself, so its figures flatter the model")
        await donors.read()
        self.donors, initial = donors, donors.initial
        self._given_network = self.architecture or searched
        default_scale = source.packed_scale or ("none" if self._given_network else "standard")
        if initial:
            default_scale = source.packed_scale or initial.fixed.get("scale", "none")
        self._scale = "none" if previous else options.get("scale", default_scale)
        await self._describe(source, arguments.label)
        self._assembler.freeze = options.get("freeze")
        self._adapter = Adapter(
            source, self.encoding, self._network, options.get("image_size"), self._scale
        )
        for encoder in self._to_adapt:
            for text in self._adapter.suit_network(encoder):
                self._say(text)
        if "image_size" in options and not any(
            isinstance(e, Pictures) for e in self.encoding.columns(True)
        ):
            raise MadgpuError(
                "image_size is for pictures in a column of bytea, and there is none; leave it out"
            )
        if "positive" in options:
            assembly.choose_positive(self.encoding, options["positive"])
        self.class_weights = learning.given_class_weights(
            self.encoding, options.get("class_weight")
        )

        self.weight = weight = self._weight_column()
        nulls = options.get("nulls")
        self.training = await RowLoader.of(cluster, source, self.encoding, "train", nulls, weight)
        self._validation = None
        if held_out:
            if weight and not (weight := held_out.columns.get(weight.name)):
                self._say(f"{held_out.table.sql} has no column of weights, so its rows count alike")
            self._validation = await RowLoader.of(
                cluster, held_out, self.encoding, "evaluate", nulls, weight
            )

    @property
    def validates(self) -> bool:
        return bool(self._validation or self.options.get("validation_split"))

    @property
    def is_sized(self) -> bool:
        """Whether the size of the network's input is known."""
        return self._assembler.sized

    @property
    def _network(self) -> Json | None:
        """The one that the features must suit; None if madgpu makes one to suit them."""
        initial = self.donors.initial
        return self._given_network or (initial.architecture if initial else None)

    @property
    def _fresh(self) -> Encoding:
        """Without the features that have learnt all they need in another model."""
        features = [e for e in self.encoding.features if e.column_name not in self._inherited]
        return replace(self.encoding, features=features)

    @property
    def _to_adapt(self) -> list[Raw]:
        return [
            e
            for e in self._fresh.columns(labelled=True)
            if isinstance(e, Raw) and not self.previous
        ]

    def _weight_column(self) -> Column | None:
        name = self.options.get("weight", self.previous and self.previous.weight)
        if name is None:
            return None
        if "weight" not in self.options and name not in self._source.columns:
            self._say(
                f'the source lacks the weights "{name}" of the last fit, so its rows count alike'
            )
            return None
        weights.require_apart(column := self._source.named(name), self.encoding)
        return column

    def _features(self, labels: list[Column]) -> Features:
        options, listed, initial = self.options, self._arguments.features, self.donors.initial
        style = Style(options.get("nulls") == "impute", self._scale == "robust", not self._network)
        if initial and listed is None and not self._given_network:
            theirs = initial.encoding.by_column()
            listed = (
                ", ".join(map(quote, theirs)) if set(theirs) <= set(self._source.columns) else None
            )
        features = Features(self._source, listed, labels, options, style)
        self._inherited = features.inherit(initial, options) if initial else set()
        if initial and not self._given_network:
            features.take_sequences_of(initial)
        return features

    async def _is_regression(self, label: Column, loss: Json | None) -> bool:
        has_pictures = await recognition.has_pictures(self._source, label)
        return columns.is_regression(label, loss, self.options.get("task"), has_pictures)

    async def _doubt_labels(self, losses: Sequence[Json | None]) -> None:
        for encoder, loss in zip(self.encoding.labels, losses):
            await columns.doubt_classes(self._source, encoder, not (loss or self.architecture))

    async def _describe(self, source: Source, label: str) -> None:
        """Settles the columns and their encoders."""
        listed, previous = self._arguments.features, self.previous
        labels, task = source.listed(label, "label"), self.options.get("task")
        names = [column.name for column in labels]
        if previous:
            features = source.listed(listed, "features") if listed else None
            given = [column.name for column in features] if features else None
            await imported_inputs.suit_source(previous, source)
            warm_start.check_unchanged(previous, names, given, self.architecture, self.options)
            if self._arguments.compile_params is None:
                self.compile = previous.compile
            self.compile["loss"] = self.compile["loss"] or previous.compile["loss"]
            self.architecture, self.encoding = previous.architecture, previous.encoding
            regressions = [loss_family(each) == "regression" for each in previous.compile["loss"]]
            self._assembler = assembly.Assembler(self.encoding, regressions, self._say, previous)
            return
        chosen = self._features(labels)
        if self.architecture:
            given = [column.name for column in chosen.columns]
            for text in assembly.explain_ends(self.architecture, given, names):
                self._say(text)
        labels = [labels[index] for index in assembly.label_order(self.architecture, names)]
        outputs = assembly.output_names(self.architecture, [column.name for column in labels])
        losses = by_position(self.compile, outputs)["loss"] or [None] * len(labels)
        losses = [None if pairing.is_open(each) else each for each in losses]
        regressions = [await self._is_regression(*pair) for pair in zip(labels, losses)]
        described = await columns.describe(source, chosen, labels, losses, regressions)
        initial = self.donors.initial
        same_task = initial and inheritance.take_labels(initial, described.labels, regressions)
        self.encoding = self._settled_encoding(described)
        self._left_out = chosen.left_out
        if not task:
            await self._doubt_labels(losses)
        self._assembler = assembly.Assembler(self.encoding, regressions, self._say)
        self._assembler.sized = not (self._to_adapt or any(e.learns for e in self._fresh.features))
        self._assembler.scales_labels = self._scale in ("standard", "robust") and not same_task
        if initial and not self._given_network:
            self._take_network(initial, bool(same_task))

    def _take_network(self, initial: Model, same_task: bool) -> None:
        if "hidden_units" in self.options:
            raise MadgpuError("hidden_units shapes the default network; give it or initial_weights")
        if same_task:
            self.architecture = initial.architecture
            self.compile["loss"] = self.compile["loss"] or initial.compile["loss"]
        else:
            self._assembler.base = initial

    def model(
        self,
        architecture: Json | None = None,
        compiled: Json | None = None,
        hidden_units: list[int] | None = None,
    ) -> Model:
        """The model to train, with a trial's choices. Final once the rows are loaded."""
        architecture = architecture or self.architecture
        if hidden_units is None:
            hidden_units = self.options.get("hidden_units", HIDDEN_UNITS)
        model = self._assembler.model(architecture, compiled or self.compile, hidden_units)
        if not self.previous:
            model.fixed = {"scale": self._scale}
            model.fixed.update(
                {
                    k: self.options[k]
                    for k in ("exclude", "encode", "image_size")
                    if k in self.options
                }
            )
            self._warn_of_lost_state(model.architecture)
            if not (architecture or self._assembler.ensemble or self._assembler.base):
                model.fixed["hidden_units"] = hidden_units
        elif self.donors.any and not frozen_layers(model.architecture):
            self._say("the model has no frozen or adapted layer, so frozen_weights has no effect")
        tag = self.options.get("tag", model.tag)
        model = replace(
            model, seed=self.seed, tag=tag, holdout=self._holdout, left_out=self._left_out
        )
        weight = self.weight.name if self.weight else None
        return replace(model, source=self._source_name, weight=weight)

    def _warn_of_lost_state(self, architecture: Json) -> None:
        names = [] if self.donors.any else list(unlearnable_layers(architecture))
        if names:
            more = ", ..." * (len(names) > _NAMED_IN_A_NOTICE)
            self._say(
                f"the architecture has frozen or adapted layers "
                f"({', '.join(names[:_NAMED_IN_A_NOTICE])}{more}), but JSON holds no weights, so "
                "they start afresh and never learn; give the Python client the built model, or "
                'store it with import_model and name it in the option "frozen_weights"'
            )

    async def donate(self, group: WorkerGroup) -> None:
        await self.donors.send(group, self.model() if self._assembler.base else None)

    async def _adapt(self, group: WorkerGroup, worker: int) -> None:
        saved = self.checkpoints.preparation or {}
        for encoder in self._to_adapt:
            key = f"adapted {encoder.name}"
            found = saved.get(key) or await self._adapter.adapted(group, worker, encoder)
            assign(encoder, self._settled(key, found))
        if self._to_adapt and self._network and not any(e.imputes for e in self.encoding.features):
            # Ahead of the scan, which may take long.
            self.encoding.shapes_for(self._network)

    async def load(self, group: WorkerGroup, workers: Sequence[int] | None = None) -> None:
        workers = sorted(workers or group.workers)
        await self._adapt(group, workers[0])
        seal = requests.Seal(self.options.get("shuffle", True))
        await self.training.run(group, "train", workers, seal=seal)
        if share := self.options.get("validation_split"):
            chosen = await holding_out.choose(
                group, workers, self.encoding, share, self.seed, self.previous
            )
            self._holdout = self._settled("holdout", chosen)
        balanced = self.options.get("class_weight") == "balanced"
        read = {each.name: self._source.read_by(each) for each in self.encoding.features}
        measured = learning.columns_to_measure(self._fresh, read, self._scale, not self.previous)
        request = requests.Describe(measured, self._holdout and self._holdout["rule"])
        shards = await group.ask(request, workers)
        self.rows = {worker: each.rows for worker, each in shards.items()}
        self.validation_rows = {worker: each.held_out for worker, each in shards.items()}
        statistics = self._settled("statistics", [e.columns for e in shards.values() if e.rows])
        self._found = found = learning.Findings(statistics)
        if not self.is_sized:
            found.teach(self._fresh)
            self._assembler.sized = True
        for text in found.fit_features(self._fresh, read, self._scale):
            self._say(text)
        self._assembler.summaries = found.label_summaries(self.encoding, self._say)
        if balanced:
            self.class_weights = found.balanced_weights(self.encoding)
        if self._holdout:
            held_out = learning.Findings(
                [e.held_out_columns for e in shards.values() if e.held_out]
            )
            holding_out.notice_one_sided(group.session, self.encoding, found, held_out)
        left = sum(self.validation_rows.values())
        if self._validation:
            counts = await self._validation.run(group, "validation", workers)
            self.validation_rows = {worker: each.rows for worker, each in counts.items()}
            first = self.encoding.labels[0].name
            left = sum(each.rows - each.unseen.get(first, 0) for each in counts.values())
        if self.validates and not left:
            raise MadgpuError(
                "no row is left to validate on; give more rows, of classes that training has",
                BAD_DATA,
            )

    def train_request(self, epoch: int, batch_size: int | None = None) -> requests.Train:
        return requests.Train(
            epoch,
            self.seed,
            batch_size or self.batch_size,
            self.options.get("shuffle", True),
            self.class_weights,
            # A last batch of a few rows is a full step in a poor direction, and each shard has one.
            even_batches=sum(map(bool, self.rows.values())) > 1,
        )
