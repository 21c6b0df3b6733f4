"""The steps that all training takes, in order, from a request to workers that hold its rows."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from madgpu.common.columns import Column
from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.db.coordinator.features.adapting import Adapter, assign
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.store.initial_weights import SourceModels
from madgpu.db.coordinator.training import holding_out, warm_start
from madgpu.db.coordinator.training.arguments import HELD_OUT, Arguments, TrainingRequest
from madgpu.db.coordinator.training.checkpoints import Checkpoints
from madgpu.db.coordinator.training.designer import Designer
from madgpu.db.coordinator.training.settled_values import SettledValues
from madgpu.db.coordinator.training.training_sources import TrainingSources
from madgpu.model.assembly import assembler
from madgpu.model.description import Json, Model
from madgpu.model.encoding import Encoding
from madgpu.model.training import row_statistics
from madgpu.model.training.training_options import check_batch_size, check_epochs
from madgpu.worker.workloads.keras import READER
from madgpu.worker.workloads.keras.messages.datasets import Describe, Seal
from madgpu.worker.workloads.keras.messages.training import Train

# Rows are read ahead if a segment's share is within these sizes. A smaller share is read in less
# time than a reader takes to start. During a longer scan it gains more to build the model, which
# also finds a faulty architecture early.
_READ_AHEAD_BYTES = range(2 * 2**20, 2**30)
# A source of unknown size is read ahead if it has this many rows.
_READ_AHEAD_ROWS = 20_000


class Preparation:
    """Construction and `examine` check all that can be checked before any worker starts."""

    # Whether a second pass learns from rows that were held out by time.
    _learns_latest = False

    def __init__(
        self,
        arguments: Arguments,
        options: Json,
        checkpoints: Checkpoints,
        previous: Model | None = None,
    ) -> None:
        self.checkpoints = checkpoints
        self.settled = SettledValues(checkpoints)
        self.epochs = check_epochs("epochs", arguments.epochs)
        self.batch_size = check_batch_size("batch_size", arguments.batch_size)
        self.request = TrainingRequest.checked(arguments, options, previous)
        self.options, self._as_stored = self.request.options, previous
        seed = options.get("seed", previous.seed if previous else secrets.randbits(31))
        self.seed: int = self.settled.settle("seed", seed)
        self._said: set[str] = set()
        self._holdout: Json | None = None
        # The readers that have the training rows, if those were read ahead.
        self._readers: list[int] = []
        # This is set in a second pass, which learns from all rows. It has the first pass's
        # `history`, and its `kept` epoch.
        self.first_pass: Json | None = None
        # Each worker's number of training rows and validation rows, once the rows are loaded.
        self.rows: dict[int, int] = {}
        self.validation_rows: dict[int, int] = {}

    def _say(self, text: str) -> None:
        """Gives a notice only once, even if many trials have the same notice to give."""
        if text not in self._said:
            self._said.add(text)
            self._session.notice(text)

    async def examine(self, cluster: Cluster, searched: Json | None = None) -> None:
        """Looks at the sources. From here on, the call reads them under one snapshot.

        `searched` is the first of a search's architectures.
        """
        self._session = session = cluster.session
        request, label = self.request, self.request.arguments.label
        if label is None:
            raise MadgpuError("label must name the column to predict, not be NULL")
        if request.previous:
            warm_start.refuse_initial_weights(self.options)
        self.source_models = SourceModels(session, self.options)
        await self.source_models.lock()
        self._sources = sources = await TrainingSources.open(session, request, self._say)
        self._source = sources.source
        await self.source_models.read()
        self.design = await self._designer(request.architecture or searched).design(label)
        self._apply_options()
        self.weight = weight = sources.weight_column(self.encoding)
        await self._complete_encoding()
        self._by: str | Json | None = self.settled.settle(
            "validation_by", await self._validation_by()
        )
        self.training = await sources.training_loader(cluster, self.encoding, weight, self._by)
        self._validation = await sources.validation_loader(cluster, self.encoding, weight)

    def _designer(self, network: Json | None) -> Designer:
        return Designer(
            self._source, self.request, self.source_models, network, self.settled, self._say
        )

    def _apply_options(self) -> None:
        """Applies the options that concern particular columns, and checks that those exist."""
        options, design, encoding = self.options, self.design, self.encoding
        image_size = options.get("image_size")
        self._adapter = Adapter(self._source, encoding, design.network, image_size, design.scale)
        for encoder in design.to_adapt:
            for text in self._adapter.suit_network(encoder):
                self._say(text)
        if image_size and not any("image_size" in e.shaped_by for e in encoding.columns(True)):
            raise MadgpuError(
                "image_size is for pictures in a column of bytea, and there is none; leave it out"
            )
        if "positive" in options:
            assembler.choose_positive(encoding, options["positive"])
        self.class_weights = row_statistics.given_class_weights(
            encoding, options.get("class_weight")
        )

    async def _complete_encoding(self) -> None:
        """A subclass can change the encoding here, which is the last moment before the scan."""

    async def _validation_by(self) -> str | Json | None:
        """Returns how rows are held out, or None if no rows are."""
        given = self.options.get("validation_by")
        if given:
            self.options.setdefault("validation_split", HELD_OUT)
        if not self.options.get("validation_split"):
            return None
        previous = self.request.previous
        by = given or (previous and previous.validation_by) or "random"
        if not isinstance(by, dict):
            return "random"
        ((kind, name),) = by.items()
        is_feature = any(each.name == name for each in self.encoding.features)
        return {kind: name if is_feature else self._source.named(name).name}

    @property
    def _holds_rows_out(self) -> bool:
        unused = self._holdout and self._holdout.get("unused")
        return bool(self._by) and not (unused or self.first_pass)

    @property
    def validates(self) -> bool:
        return bool(self._validation) or self._holds_rows_out

    @property
    def needs_second_pass(self) -> bool:
        wanted = self._learns_latest and self._holdout and self._holdout.get("learnt")
        return bool(wanted) and self._holds_rows_out

    @property
    def is_sized(self) -> bool:
        """Whether the size of the network's input is known."""
        return self.design.assembler.sized

    @property
    def encoding(self) -> Encoding:
        return self.design.encoding

    def model(
        self,
        architecture: Json | None = None,
        compiled: Json | None = None,
        hidden_units: list[int] | None = None,
    ) -> Model:
        """Returns the model to train, with a trial's choices. It is final once rows are loaded."""
        return replace(
            self.design.model(architecture, compiled, hidden_units),
            seed=self.seed,
            holdout=self._holdout,
            source=self._sources.name,
            weight=self.weight.name if self.weight else None,
        )

    async def send_initial_weights(self, group: WorkerGroup) -> None:
        await self.source_models.send(group, self.model() if self.design.assembler.base else None)

    @property
    def keeps_stored_state(self) -> bool:
        """Whether a warm start's network is unchanged, so that the stored state fits it."""
        return True

    async def _adapt(self, group: WorkerGroup, worker: int) -> None:
        network = self.design.network
        for encoder in self.design.to_adapt:
            key = f"adapted {encoder.name}"
            found = self.settled.saved(key) or await self._adapter.adapted(group, worker, encoder)
            assign(encoder, self.settled.settle(key, found))
        if self.design.to_adapt and network and not any(e.imputes for e in self.encoding.features):
            # This checks that the features fit the network before the scan, which may take long.
            self.encoding.shapes_for(network)

    async def _scan(self, group: WorkerGroup, workers: Sequence[int]) -> None:
        seal = Seal(self.options.get("shuffle", True))
        await self.training.run(group, "train", workers, seal=seal)

    async def read_ahead(self, group: WorkerGroup) -> None:
        """Reads the training rows while the hosts import the framework, with no GPU leased."""
        if size := await self._source.stored_bytes():
            pays = size // len(group.cluster.segments) in _READ_AHEAD_BYTES
        else:
            pays = await self._source.count_up_to(_READ_AHEAD_ROWS) == _READ_AHEAD_ROWS
        if pays and (readers := await group.start_readers(READER, self.training.feed.idle)):
            await self._adapt(group, readers[0])
            await self._scan(group, readers)
            self._readers = readers

    async def load(self, group: WorkerGroup, workers: Sequence[int] | None = None) -> None:
        self._workers = workers = sorted(workers or group.workers)
        readers, self._readers = self._readers, []
        if not readers:
            await self._adapt(group, workers[0])
        if not (readers and await self.training.take_over(group, "train", readers, workers)):
            await self._scan(group, workers)
        if self._by:
            self._holdout = self.settled.settle("holdout", await self._hold_out(group, self._by))
        if first_pass := self.settled.saved("first_pass"):
            self._enter_second_pass(first_pass)
        await self._learn(group)
        left = sum(self.validation_rows.values())
        if self._validation:
            counts = await self._validation.run(group, "validation", workers)
            self.validation_rows = {worker: each.rows for worker, each in counts.items()}
            first = self.encoding.labels[0].name
            left = sum(each.rows - each.unseen.get(first, 0) for each in counts.values())
        if self.validates and not left:
            raise holding_out.indivisible(self._by or "random")
        if self._validation and self._validation.source.table != self._source.table:
            await holding_out.notice_shared_rows(group, workers)

    def _splitter(self, group: WorkerGroup) -> holding_out.Splitter:
        read = {each.column_name for each in self.encoding.columns(labelled=True)}
        return holding_out.Splitter(
            group,
            self._workers,
            self.encoding,
            self.options["validation_split"],
            self.seed,
            self._as_stored,
            bool(self._source.columns.keys() - read),
            self._learns_latest,
        )

    async def _hold_out(self, group: WorkerGroup, by: str | Json) -> Json:
        chosen = await self._splitter(group).choose(by)
        if chosen is None:
            raise holding_out.indivisible(by)
        return chosen

    def _holdouts(self) -> dict[str, Json]:
        """Returns the rule of each held-out dataset by its name, as `Describe` takes them."""
        return {"validation": self._holdout["rule"]} if self._holdout else {}

    def _enter_second_pass(self, first_pass: Json) -> None:
        self.settled.values["first_pass"] = self.first_pass = first_pass
        self.options.pop("patience", None)

    async def learn_from_all_rows(self, group: WorkerGroup, first_pass: Json) -> None:
        """Prepares the second pass."""
        self.checkpoints.move_on()
        self._enter_second_pass(first_pass)
        await self._learn(group)

    def _to_measure(self, read: Mapping[str, Column]) -> list[str]:
        return row_statistics.columns_to_measure(
            self.design.own_encoding, read, self.design.scale, not self.request.previous
        )

    async def _learn(self, group: WorkerGroup) -> None:
        """Divides the rows, and learns from the training rows all that the model is built from."""
        read = {each.name: self._source.read_by(each) for each in self.encoding.features}
        request = Describe(self._to_measure(read), self._holdouts() if self._holds_rows_out else {})
        self._shards = shards = await group.ask(request, self._workers)
        self.rows = {worker: each.rows for worker, each in shards.items()}
        if not any(self.rows.values()):
            raise MadgpuError(
                "no row is left to train on; give more rows, or a smaller validation_split",
                BAD_DATA,
            )
        self.validation_rows = {w: each.held_out.get("validation", 0) for w, each in shards.items()}
        statistics = self.settled.settle(
            "statistics", [e.columns for e in shards.values() if e.rows]
        )
        self._found = found = row_statistics.RowStatistics(statistics)
        if self.request.previous:
            found.widen_ranges(self.encoding)
        elif self.first_pass or not self.is_sized:
            found.fit_encoders(self.design.own_encoding)
            self.design.assembler.sized = True
        for text in found.fit_features(self.design.own_encoding, read, self.design.scale):
            self._say(text)
        self.design.assembler.summaries = found.label_summaries(self.encoding, self._say)
        if self.options.get("class_weight") == "balanced":
            self.class_weights = found.balanced_weights(self.encoding)
        if self._holdout and self._holds_rows_out:
            held_out = holding_out.classes_held_out(shards.values())
            by = self._holdout.get("by", "random")
            holding_out.notice_one_sided(group.session, by, self.encoding, found, held_out)

    def train_request(self, epoch: int, batch_size: int | None = None) -> Train:
        return Train(
            epoch,
            self.seed,
            batch_size or self.batch_size,
            self.options.get("shuffle", True),
            self.class_weights,
            # A last batch of a few rows takes a full step in a poor direction, and each shard would
            # have such a batch.
            even_batches=sum(map(bool, self.rows.values())) > 1,
        )
