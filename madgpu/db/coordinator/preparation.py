"""What fit and tune share: from a request to checked columns, loaded workers and a model."""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from madgpu.db.coordinator import columns
from madgpu.db.coordinator.cluster import Cluster
from madgpu.db.coordinator.opening import open_source
from madgpu.db.coordinator.row_loader import RowLoader
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.errors import BAD_DATA, MadgpuError, suggestion
from madgpu.model import defaults
from madgpu.model.architecture.network import parse_architecture
from madgpu.model.compile.params import loss_family, parse_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.training_options import check_batch_size, check_epochs
from madgpu.protocol import requests
from madgpu.protocol.replies import RowCounts

_FIXED_OPTIONS = ("hidden_units", "scale")


@dataclass
class Arguments:
    """Those that fit and tune have in common."""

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

    def __init__(self, arguments: Arguments, options: Json, previous: Model | None = None) -> None:
        self._arguments = arguments
        self.options = options
        self.epochs = check_epochs("epochs", arguments.epochs)
        self.batch_size = check_batch_size("batch_size", arguments.batch_size)
        self.previous = previous
        self.seed = options.get("seed", previous.seed if previous else secrets.randbits(31))
        given = arguments.architecture
        self.architecture = None if given is None else parse_architecture(given)
        self.compile = parse_compile_params(arguments.compile_params)
        if self.architecture and "hidden_units" in options:
            raise MadgpuError("hidden_units shapes the default network; give it or an architecture")
        if arguments.validation is not None and options.get("validation_split"):
            raise MadgpuError("give either a validation table or validation_split, not both")

    async def examine(self, cluster: Cluster, searches_architectures: bool = False) -> None:
        """Looks at the sources. From here on, the call reads them under one snapshot."""
        session, arguments = cluster.session, self._arguments
        options, previous = self.options, self.previous
        if arguments.label is None:
            raise MadgpuError("label must name the column to predict, not be NULL")
        source, held_out = await open_source(session, arguments.source, "source"), None
        self._labels = source.listed(arguments.label, "label")
        if arguments.validation is not None:
            held_out = await open_source(session, arguments.validation, "validation")
        if previous:
            self._continue(previous, source, arguments)
        else:
            features = columns.feature_columns(source, arguments.features, self._labels)
            losses = defaults.losses_by_output(self.compile, len(self._labels))
            self.encoding = await columns.describe(source, features, self._labels, losses)
        given_network = self.architecture or searches_architectures
        default_scale = source.packed_scale or ("none" if given_network else "standard")
        self._scale = "none" if previous else options.get("scale", default_scale)
        self._spreads: dict[str, tuple[list[float], list[float]]] = {}
        self.class_weights = self._given_class_weights()

        nulls = options.get("nulls", "error")
        self.training = await RowLoader.of(cluster, source, self.encoding, "train", nulls)
        self._validation = held_out and await RowLoader.of(
            cluster, held_out, self.encoding, "evaluate", nulls
        )
        self.validates = bool(self._validation or options.get("validation_split"))
        # By worker, once the rows are loaded.
        self.rows: dict[int, int] = {}
        self.validation_rows: dict[int, int] = {}
        self.unseen = 0

    def _continue(self, previous: Model, source: Source, arguments: Arguments) -> None:
        self.encoding = previous.encoding
        given = {
            "label": [column.name for column in self._labels],
            "features": arguments.features
            and [c.name for c in source.listed(arguments.features, "features")],
            "architecture": self.architecture,
            **{key: self.options.get(key) for key in _FIXED_OPTIONS},
        }
        stored = {
            "label": [label.name for label in self.encoding.labels],
            "features": [feature.name for feature in self.encoding.features],
            "architecture": previous.architecture,
            **previous.fixed,
        }
        for key, value in given.items():
            if value is not None and value != stored.get(key):
                was = "" if key == "architecture" else f" ({stored.get(key)})"
                raise MadgpuError(
                    f"warm_start cannot change the model's {key}{was}; leave that as it was, or "
                    "start afresh with replace"
                )
        self.architecture = previous.architecture
        if arguments.compile_params is None:
            self.compile = previous.compile
        else:
            self.compile["loss"] = self.compile["loss"] or previous.compile["loss"]
        self.compile = {**self.compile, "loss": self._losses(self.architecture, self.compile)}

    def _losses(self, architecture: Json | None, compiled: Json) -> list[Json]:
        labels = self.encoding.labels
        heads = defaults.heads_of(architecture, len(labels))
        losses = defaults.losses_by_output(compiled, len(labels)) or [
            defaults.default_loss(label, columns.is_regression(column, None), head)
            for label, column, head in zip(labels, self._labels, heads)
        ]
        for label, head, loss in zip(labels, heads, losses):
            if not label.shape and (loss_family(loss) == "regression") != (label.values is None):
                raise MadgpuError(
                    f'the loss {loss["class_name"]} would change label "{label.name}" between '
                    "regression and classification; that takes a new model, with that loss in "
                    "compile_params"
                )
            defaults.check_head(label, head, loss)
        return losses

    def model(
        self,
        architecture: Json | None = None,
        compiled: Json | None = None,
        hidden_units: Sequence[int] | None = None,
    ) -> Model:
        """The model to train, with a trial's choices. Final once the rows are loaded."""
        architecture, compiled = architecture or self.architecture, compiled or self.compile
        losses = self._losses(architecture, compiled)
        fixed = {"scale": self._scale}
        if not architecture:
            if hidden_units is None:
                hidden_units = self.options.get("hidden_units", defaults.HIDDEN_UNITS)
            fixed["hidden_units"] = hidden_units
            architecture = defaults.perceptron(self.encoding, losses, hidden_units, self._spreads)
        self.encoding.shapes_for(architecture)
        model = self.previous or Model(self.encoding, architecture, compiled, fixed=fixed)
        tag = self.options.get("tag", model.tag)
        return replace(model, compile={**compiled, "loss": losses}, seed=self.seed, tag=tag)

    def _given_class_weights(self) -> list[float] | None:
        weights = self.options.get("class_weight")
        if weights is None:
            return None
        classes = self.encoding.labels[0].values
        if classes is None or len(self.encoding.labels) > 1:
            raise MadgpuError("class_weight needs a classifier with one label; leave it out")
        if weights == "balanced":
            return None
        for name in weights.keys() - classes:
            raise MadgpuError(
                f"class_weight names {name!r}, which is not one of the label's classes"
                + suggestion(name, filter(None, classes))
            )
        return [weights.get(name, 1.0) for name in classes]

    async def load(self, group: WorkerGroup, workers: Sequence[int] | None = None) -> None:
        features, labels = self.encoding.features, self.encoding.labels
        measured = [f.name for f in features if f.values is None and self._scale == "standard"]
        balanced = self.options.get("class_weight") == "balanced"
        if balanced or not self.architecture:
            measured += [label.name for label in labels if balanced or label.values is None]
        seal = requests.Seal(
            measured,
            self.seed,
            self.options.get("shuffle", True),
            self.options.get("validation_split", 0),
        )
        counts = await self.training.run(group, "train", workers, seal=seal)
        self.rows = {worker: each.rows for worker, each in counts.items()}
        self.validation_rows = {worker: each.held_out for worker, each in counts.items()}
        self._learn_from([each for each in counts.values() if each.rows], measured)
        if self._validation:
            counts = await self._validation.run(group, "validation", workers)
            self.validation_rows = {worker: each.rows for worker, each in counts.items()}
            self.unseen = sum(each.unseen for each in counts.values())
        if self.validates and not sum(self.validation_rows.values()):
            raise MadgpuError(
                "no row is left to validate on; give more rows, of classes that training has",
                BAD_DATA,
            )

    def _learn_from(self, shards: list[RowCounts], measured: list[str]) -> None:
        for feature in self.encoding.features:
            if feature.name in measured:
                feature.mean, feature.divisor = _mean_and_deviation(shards, feature.name)
            elif feature.values is None and not isinstance(self._scale, str):
                feature.divisor = [self._scale]
        for label in self.encoding.labels:
            if label.name in measured and label.values is None:
                self._spreads[label.name] = _mean_and_deviation(shards, label.name)
            elif label.name in measured:
                by_worker = (shard.columns[label.name]["counts"] for shard in shards)
                counts = [sum(each) for each in zip(*by_worker)]
                share = sum(counts) / sum(map(bool, counts))
                self.class_weights = [share / count if count else 1.0 for count in counts]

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


def _mean_and_deviation(counts: Sequence[RowCounts], name: str) -> tuple[list[float], list[float]]:
    rows = sum(each.rows for each in counts)
    shards = [(each.rows / rows, each.columns[name]) for each in counts]
    means, deviations = [], []
    for i in range(len(shards[0][1]["mean"])):
        mean = math.fsum(share * shard["mean"][i] for share, shard in shards)
        variance = math.fsum(
            share * (shard["variance"][i] + (shard["mean"][i] - mean) ** 2)
            for share, shard in shards
        )
        deviation = math.sqrt(variance)
        means.append(mean)
        # A constant column stays as it is, rather than having its rounding errors magnified.
        deviations.append(deviation if deviation > max(1e-9 * abs(mean), 1e-30) else 1.0)
    return means, deviations
