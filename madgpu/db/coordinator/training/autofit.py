"""autofit's preparation and training: those of fit, with madgpu's own choices."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from madgpu import errors
from madgpu.db.coordinator import columns
from madgpu.db.coordinator.checkpoints import Checkpoints
from madgpu.db.coordinator.chosen_features import ChosenFeatures
from madgpu.db.coordinator.cluster import Cluster
from madgpu.db.coordinator.phases import Phases
from madgpu.db.coordinator.preparation import Arguments, Preparation
from madgpu.db.coordinator.training import Training
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.errors import MadgpuError
from madgpu.model import assembly, limits, regimen
from madgpu.model.architecture.ensemble import Ensemble
from madgpu.model.architecture.wiring import Lookup, width_after
from madgpu.model.columns import INTEGERS, Column
from madgpu.model.compile.params import check_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.choosing import Style
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.raw import Raw
from madgpu.model.names import quote, some_of
from madgpu.model.regimen import Regimen
from madgpu.protocol import requests

_OPTIMIZER = {"class_name": "Adam", "config": {"learning_rate": regimen.LATER_RATE, "beta_2": 0.99}}
_OF_ERRORS = [{"class_name": "RootMeanSquaredError", "config": {"name": "rmse"}}, "mae"]


class AutoPreparation(Preparation):
    regimen: Regimen

    def __init__(self, arguments: Arguments, options: Json, checkpoints: Checkpoints) -> None:
        super().__init__(arguments, {"nulls": "impute", **options, "scale": "robust"}, checkpoints)
        if options.get("validation_split") == 0 and arguments.validation is None:
            raise MadgpuError(
                "autofit needs rows to find its best epoch; leave validation_split out"
            )
        self._leaks: list[str] = []

    def _features(self, labels: list[Column]) -> ChosenFeatures:
        style = Style(self.options["nulls"] == "impute", robust=True)
        self._chosen = ChosenFeatures(
            self._source, self._arguments.features, labels, self.options, style
        )
        return self._chosen

    async def _is_regression(self, label: Column, loss: Json | None) -> bool:
        if task := self.options.get("task"):
            return bool(task == "regression")
        return await columns.looks_like_a_quantity(self._source, label)

    async def _doubt_labels(self, losses: Sequence[Json | None]) -> None:
        for label in self.encoding.labels:
            if isinstance(label, Categories) and 2 * len(label.values) > self._chosen.rows > 20:
                raise MadgpuError(
                    f"label {quote(label.name)} has {len(label.values)} values in "
                    f"{self._chosen.rows} rows, too many for classes; convert it to a number or "
                    "group it, in a view",
                    errors.BAD_DATA,
                )

    async def examine(self, cluster: Cluster, searched: Json | None = None) -> None:
        await super().examine(cluster)
        rows = self._chosen.rows
        inputs = sum(e.encoded_size for e in self.encoding.features if not isinstance(e, Raw))
        if inputs > limits.AUTOFIT_INPUTS:
            raise MadgpuError(
                f"a row has {inputs} feature values, and autofit's limit is "
                f"{limits.AUTOFIT_INPUTS}; use fewer features, or fit with a network of your own",
                errors.LIMIT_EXCEEDED,
            )
        if not self.validates:
            self.options["validation_split"] = regimen.held_out_share(rows)
        if cluster.session.greenplum:
            self.training.use_at_most(cluster, regimen.useful_workers(rows))
        for each in self.encoding.features:
            if isinstance(each, Quantities) and any(self._assembler.regressions):
                each.suit_regression()
        metrics = {}
        for label, regression in zip(self.encoding.labels, self._assembler.regressions):
            two = isinstance(label, Categories) and len(label.values) == 2
            metrics[label.name] = _OF_ERRORS if regression else ["accuracy", *["auc"] * two]
            if regression and label.type_name.lstrip("_") in INTEGERS:
                # Rounding would only add to the error.
                label.type_name = "_float8" if label.shape else "float8"
        listed = metrics if len(metrics) > 1 else metrics.popitem()[1]
        self.compile = check_compile_params({"optimizer": _OPTIMIZER, "metrics": listed})

    async def load(self, group: WorkerGroup, workers: Sequence[int] | None = None) -> None:
        await super().load(group)
        encoding, rows = self.encoding, self._settled("rows", sum(self.rows.values()))
        outputs = sum(label.encoded_size for label in encoding.labels)
        own = [each for each in assembly.branches_for(encoding) if not isinstance(each, Lookup)]
        self.regimen = chosen = Regimen.of(
            rows, width_after(encoding.input_size, own), outputs, own
        )
        self.epochs, self.batch_size = chosen.epochs, chosen.batch_size
        self.options.update(patience=chosen.patience, strategy="hop")
        width = sum(math.prod(e.shape or []) for e in encoding.features if not isinstance(e, Raw))
        width += sum(each.width for each in own)
        self._assembler.ensemble = Ensemble(
            chosen.members, rows, width, all(self._assembler.regressions)
        )
        self._assembler.shares = self._found.shares(encoding, self.class_weights)
        group.job.update(epochs=self.epochs)
        self._announce(sum(map(bool, self.rows.values())))
        largest = max(self.rows, key=self.rows.__getitem__)
        self._leaks = (await group.ask_one(largest, requests.FindLeaks())).features
        if self._leaks:
            group.session.warning(
                f"column {some_of(self._leaks)} gives the label away almost by itself; if it is "
                'not known at the time of a prediction, leave it out with the option "exclude"'
            )

    def _announce(self, workers: int) -> None:
        tasks = [
            f"classification of {quote(each.name)} into {len(each.values)} classes"
            if isinstance(each, Categories)
            else f"{'regression' if regression else 'classification'} of {quote(each.name)}"
            for each, regression in zip(self.encoding.labels, self._assembler.regressions)
        ]
        kinds: dict[str, list[str]] = {}
        for name, own in self.encoding.by_column().items():
            kinds.setdefault(own[0].choice if own[0].key is None else "keys", []).append(name)
        parts = [f"as {kind}: {some_of(names)}" for kind, names in kinds.items()]
        if self._left_out:
            parts.append(f"left out: {some_of([each['feature'] for each in self._left_out])}")
        self._say(
            f"autofit chose {', '.join(tasks)}, from {sum(self.rows.values())} rows, with "
            f"{sum(self.validation_rows.values())} more to validate on"
        )
        self._say(f"features {'; '.join(parts)}; madgpu.features says how and why")
        self._say(f"network: {self.regimen.describe(workers)}")

    def model(
        self,
        architecture: Json | None = None,
        compiled: Json | None = None,
        hidden_units: list[int] | None = None,
    ) -> Model:
        return replace(super().model(), leaks=self._leaks)


class AutoTraining(Training):
    """The rate falls with the share of the epochs or of the time, whichever is further on."""

    _preparation: AutoPreparation

    def __init__(self, group: WorkerGroup, preparation: AutoPreparation, phases: Phases) -> None:
        super().__init__(group, preparation, phases)
        self._deadline = (
            time.monotonic() - phases.total + preparation.options.get("max_seconds", math.inf)
        )
        # When the first round, which traces the network, had ended.
        self._since: float | None = None

    def _progress(self, request: requests.Train) -> Json:
        now = time.monotonic()
        clock = now - (self._since or now), self._deadline - now
        return {**super()._progress(request), "clock": clock}

    async def _resume(self, progress: Json) -> None:
        await super()._resume(progress)
        spent, left = progress["clock"]
        self._since, self._deadline = time.monotonic() - spent, time.monotonic() + left

    def _time_used(self) -> float:
        now = time.monotonic()
        if self._since is None:
            return 0
        return 1 if now >= self._deadline else (now - self._since) / (self._deadline - self._since)

    def _rounds(self, epoch: int) -> Iterator[requests.Train]:
        chosen = self._preparation.regimen
        request = replace(
            self._preparation.train_request(epoch), parts=chosen.rounds, even_batches=True
        )
        for part in range(chosen.rounds):
            if part and self._has_trained and self._time_used() >= 1:
                return
            progress = max((epoch - 1 + part / chosen.rounds) / chosen.epochs, self._time_used())
            yield replace(request, part=part, learning_rate=regimen.learning_rate(progress))
            self._since = self._since or time.monotonic()

    def _validation(self) -> requests.Evaluate:
        """Unweighted, the best epoch would be one that has not yet heeded the weights."""
        return requests.Evaluate("validation", class_weights=self._preparation.class_weights)

    async def gives_up(self, epoch: int, score: float) -> bool:
        if out_of_time := self._time_used() >= 1:
            self._group.session.notice(f"max_seconds is up after epoch {epoch}")
        return out_of_time
