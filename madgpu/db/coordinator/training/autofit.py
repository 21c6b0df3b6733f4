"""autofit prepares and trains as fit does, but madgpu makes the choices for the user."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from madgpu.common import errors, limits
from madgpu.common.columns import INTEGERS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote, some_of
from madgpu.db.coordinator.features import label_columns, row_structure
from madgpu.db.coordinator.features.autofit_features import ChosenFeatures
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.worker_group import Payload, WorkerGroup
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.coordinator.training import holding_out, trends, validation_choice
from madgpu.db.coordinator.training.arguments import Arguments
from madgpu.db.coordinator.training.checkpoints import Checkpoints
from madgpu.db.coordinator.training.designer import Designer
from madgpu.db.coordinator.training.phases import Phases
from madgpu.db.coordinator.training.preparation import Preparation
from madgpu.db.coordinator.training.single_model import Training, start_few
from madgpu.db.coordinator.training.strategies import Averaging, MemberHopping
from madgpu.devices.placement.few_workers import UsefulWorkers
from madgpu.model.architecture.ensemble import Ensemble
from madgpu.model.architecture.wiring import Lookup, Trend, width_after
from madgpu.model.assembly import assembler
from madgpu.model.autofit import training_plan
from madgpu.model.autofit.training_plan import TrainingPlan
from madgpu.model.compile.params import check_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.choosing import Style
from madgpu.model.encoding import Encoding
from madgpu.worker.workloads.keras.messages.datasets import FindLeaks
from madgpu.worker.workloads.keras.messages.training import Built, Evaluate, Scores, Train

_OPTIMIZER = {
    "class_name": "Adam",
    "config": {"learning_rate": training_plan.LATER_RATE, "beta_2": 0.99},
}
_OF_ERRORS = [{"class_name": "RootMeanSquaredError", "config": {"name": "rmse"}}, "mae"]


class AutoDesigner(Designer):
    """Chooses the features and the task by the columns' names and values."""

    @property
    def rows(self) -> int:
        """How many rows the source has. It is known once the features are chosen."""
        return self._chosen.rows

    def _features(self, labels: list[Column]) -> ChosenFeatures:
        style = Style(self.request.options["nulls"] == "impute", robust=True)
        self._chosen = ChosenFeatures(
            self.source, self.request.arguments.features, labels, self.request.options, style
        )
        return self._chosen

    async def _is_regression(self, label: Column, loss: Json | None) -> bool:
        if task := self.request.options.get("task"):
            return bool(task == "regression")
        return await label_columns.looks_like_a_quantity(self.source, label)

    async def _doubt_labels(self, encoding: Encoding, losses: Sequence[Json | None]) -> None:
        for label in encoding.labels:
            if 2 * len(label.classes) > self.rows > 20:
                raise MadgpuError(
                    f"label {quote(label.name)} has {len(label.classes)} values in "
                    f"{self.rows} rows, too many for classes; for a number, give the "
                    'option {"task": "regression"}, and otherwise group it in a view',
                    errors.BAD_DATA,
                )


class AutoPreparation(Preparation):
    plan: TrainingPlan
    _learns_latest = True

    def __init__(self, arguments: Arguments, options: Json, checkpoints: Checkpoints) -> None:
        super().__init__(arguments, {"nulls": "impute", **options, "scale": "robust"}, checkpoints)
        if options.get("validation_split") == 0 and arguments.validation is None:
            raise MadgpuError(
                "autofit needs rows to find its best epoch; leave validation_split out"
            )
        self._leaks: list[str] = []
        self._groups: row_structure.Groups | None = None
        self._has_share = "validation_split" in options

    def _designer(self, network: Json | None) -> Designer:
        self._choices = AutoDesigner(
            self._source, self.request, self.source_models, network, self.settled, self._say
        )
        return self._choices

    async def examine(self, cluster: Cluster, searched: Json | None = None) -> None:
        await super().examine(cluster)
        rows = self._choices.rows
        inputs = sum(e.encoded_size for e in self.encoding.features if not e.is_decoded)
        if inputs > limits.AUTOFIT_INPUTS:
            raise MadgpuError(
                f"a row has {inputs} feature values, and autofit's limit is "
                f"{limits.AUTOFIT_INPUTS}; use fewer features, or fit with a network of your own",
                errors.LIMIT_EXCEEDED,
            )
        decodes = any(each.is_decoded for each in self.encoding.features)
        gpus, cpus = training_plan.useful_workers(rows, decodes)
        if not cluster.session.greenplum:
            # On PostgreSQL, the user has chosen the number of workers.
            cpus = training_plan.possible_workers(rows)
        self.useful_workers = UsefulWorkers(gpus, cpus)
        # Members would share the branches for ids, pictures and texts, and so learn from each
        # other's folds.
        shares_layers = decodes or assembler.branches_for(self.encoding)
        is_small = training_plan.suits_folds(rows, len(self.encoding.features), inputs)
        self._takes_folds = is_small and not (self._has_share or shares_layers)
        if any(self.design.assembler.regressions):
            for each in self.encoding.features:
                each.suit_regression()
        metrics = {}
        for label, regression in zip(self.encoding.labels, self.design.assembler.regressions):
            of_classes = ["accuracy", "auc"] if len(label.classes) == 2 else ["accuracy"]
            metrics[label.name] = _OF_ERRORS if regression else of_classes
            if regression and label.type_name.lstrip("_") in INTEGERS:
                # An integer label is predicted as a float, because rounding would only add to the
                # error.
                label.type_name = "_float8" if label.shape else "float8"
        listed = metrics if len(metrics) > 1 else metrics.popitem()[1]
        self.design.compile = check_compile_params({"optimizer": _OPTIMIZER, "metrics": listed})

    async def _validation_by(self) -> str | Json | None:
        if self.request.arguments.validation is not None:
            return None
        source, rows = self._source, self._choices.rows
        self.options.setdefault("validation_split", training_plan.held_out_share(rows))
        day = await row_structure.event_time(source, self.encoding)
        self._groups = groups = await row_structure.groups_in(source, self.encoding, rows, day)
        if "validation_by" in self.options:
            return await super()._validation_by()
        return validation_choice.usual(day, groups)

    async def _hold_out(self, group: WorkerGroup, by: str | Json) -> Json:
        splitter = own = self._splitter(group)
        if not self._has_share:
            own = replace(
                splitter, share=validation_choice.share_for(by, splitter.share, self._groups)
            )
        if "validation_by" in self.options:
            chosen = await own.choose(by)
        else:
            chosen = await validation_choice.if_sound(own, by) or await splitter.choose("random")
        if chosen is None:
            raise holding_out.indivisible(by)
        chosen = await validation_choice.with_second_pass(splitter, chosen)
        return validation_choice.with_folds(chosen) if self._takes_folds else chosen

    def _holdouts(self) -> dict[str, Json]:
        stopping = self._holdout and self._holdout.get("stopping")
        return {**super()._holdouts(), **({"stopping": stopping} if stopping else {})}

    @property
    def trains_on_folds(self) -> bool:
        return any("folds" in rule for rule in self._holdouts().values())

    @property
    def stopping_rows(self) -> int:
        """The number of rows that are held out only to choose the best epoch.

        It is 0 if the validation rows choose the epoch.
        """
        return sum(each.held_out.get("stopping", 0) for each in self._shards.values())

    async def _find_trends(self, group: WorkerGroup, worker: int) -> None:
        if dates := trends.time_of(self.encoding, self._by):
            found = self.settled.settle(
                "levels", await trends.measure(group, worker, self.encoding, dates)
            )
            courses = trends.courses(found, self.encoding, self.design.assembler.summaries)
            trends.give(self.encoding, dates, {n: each.line() for n, each in courses.items()})
            if self.first_pass and self._holdout and "until" in self._holdout:
                metrics = self.first_pass["kept"]["val_metrics"]
                for text in trends.doubts(found, self._holdout["share"], metrics):
                    self._say(text)

    async def _learn(self, group: WorkerGroup) -> None:
        await super()._learn(group)
        largest = max(self.rows, key=self.rows.__getitem__)
        await self._find_trends(group, largest)
        encoding, rows = self.encoding, self.settled.settle("rows", sum(self.rows.values()))
        outputs = sum(label.encoded_size for label in encoding.labels)
        own = [
            each
            for each in assembler.branches_for(encoding)
            if not isinstance(each, (Lookup, Trend))
        ]
        inputs, workers = width_after(encoding.input_size, own), sum(map(bool, self.rows.values()))
        folds, regression = self.trains_on_folds, all(self.design.assembler.regressions)
        chosen = TrainingPlan.of(rows, inputs, outputs, own, folds, regression)
        # A job may resume on more or fewer workers, but must keep its network.
        is_divided = self.settled.settle(
            "members divided", not folds and max(workers, self.useful_workers.on_gpus) > 1
        )
        if is_divided:
            members = self.settled.settle("members", workers * math.ceil(chosen.members / workers))
            chosen = replace(chosen, members=members)
        else:
            self.options["strategy"] = "hop"
        if self.first_pass:
            done = self.first_pass["kept"]["epoch"] / self.first_pass["planned"]
            chosen = chosen.as_far_as(done)
        else:
            self.options["patience"] = chosen.patience
        self.plan = chosen
        self.epochs, self.batch_size = chosen.epochs, chosen.batch_size
        width = sum(math.prod(e.shape or []) for e in encoding.features if not e.is_decoded)
        width += sum(each.width for each in own)
        self.design.assembler.ensemble = Ensemble(
            chosen.members, rows, width, regression, own_gates=folds or is_divided
        )
        self.design.assembler.shares = self._found.shares(encoding, self.class_weights)
        group.job.update(epochs=self.epochs)
        if not self.first_pass:
            self._announce(workers)
        told = self._leaks
        self._leaks = (await group.ask_one(largest, FindLeaks())).features
        if set(self._leaks) - set(told):
            group.session.warning(
                f"column {some_of(self._leaks)} gives the label away almost by itself; if it is "
                'not known at the time of a prediction, leave it out with the option "exclude"'
            )

    def _announce(self, workers: int) -> None:
        tasks = [
            f"classification of {quote(each.name)} into {len(each.classes)} classes"
            if each.has_classes
            else f"{'regression' if regression else 'classification'} of {quote(each.name)}"
            for each, regression in zip(self.encoding.labels, self.design.assembler.regressions)
        ]
        kinds: dict[str, list[str]] = {}
        for name, own in self.encoding.by_column().items():
            kinds.setdefault(own[0].choice if own[0].key is None else "keys", []).append(name)
        parts = [f"as {kind}: {some_of(names)}" for kind, names in kinds.items()]
        if self.design.left_out:
            parts.append(f"left out: {some_of([each['feature'] for each in self.design.left_out])}")
        rows = f"{sum(self.rows.values())} rows"
        if not holding_out.validates_on_folds(self._holdout):
            rows += f", with {sum(self.validation_rows.values())} more to validate on"
        self._say(f"autofit chose {', '.join(tasks)}, from {rows}")
        self._say(f"features {'; '.join(parts)}; madgpu.features says how and why")
        if self._holdout:
            for text in validation_choice.explain(self._holdout, self._groups):
                self._say(text)
        how = "take turns" if "strategy" in self.options else "train different members at once"
        several = f"; {workers} workers {how}" if workers > 1 else ""
        self._say(f"network: {self.plan.describe()}{several}")

    def model(
        self,
        architecture: Json | None = None,
        compiled: Json | None = None,
        hidden_units: list[int] | None = None,
    ) -> Model:
        return replace(super().model(), leaks=self._leaks)


class AutoTraining(Training):
    """The learning rate falls with the share of epochs or of time used, whichever is larger."""

    _preparation: AutoPreparation

    def __init__(self, group: WorkerGroup, preparation: AutoPreparation, phases: Phases) -> None:
        super().__init__(group, preparation, phases)
        # The time at which the first round ended. That round also traces the network.
        self._since: float | None = None
        self._stopping_loss: float | None = None

    async def _start_workers(self) -> None:
        await start_few(self._group, self._preparation.useful_workers)

    def _side_by_side(self, state: Payload, built: Built) -> Averaging:
        rows, members = self._preparation.rows, self._preparation.plan.members
        return MemberHopping(self._group, rows, state, built, members)

    async def begin(self, stored: Stored | None) -> None:
        preparation = self._preparation
        left = preparation.options.get("max_seconds", math.inf) - self._phases.total
        self._deadline = time.monotonic() + left / (2 if preparation.needs_second_pass else 1)
        await super().begin(stored)

    @property
    def _slack(self) -> float:
        return training_plan.SLACK_ON_FOLDS if self._preparation.trains_on_folds else 0

    def _progress(self, request: Train) -> Json:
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

    def _rounds(self, epoch: int) -> Iterator[Train]:
        chosen = self._preparation.plan
        request = replace(
            self._preparation.train_request(epoch), parts=chosen.rounds, even_batches=True
        )
        for part in range(chosen.rounds):
            if part and self._has_trained and self._time_used() >= 1:
                return
            progress = max((epoch - 1 + part / chosen.rounds) / chosen.epochs, self._time_used())
            rate = training_plan.learning_rate(progress, chosen.peak_rate)
            yield replace(request, part=part, learning_rate=rate)
            self._since = self._since or time.monotonic()

    def _validation(self) -> Evaluate:
        """Validation uses the class weights. Without them, the best epoch would be an early one in
        which the weights have not yet had their effect.
        """
        return Evaluate("validation", class_weights=self._preparation.class_weights)

    async def validate(self) -> Scores | None:
        if self._preparation.stopping_rows:
            request = replace(self._validation(), dataset="stopping")
            self._stopping_loss = (await self._scores(await self.strategy.evaluate(request))).loss
        return await super().validate()

    def judge(self, record: Json) -> float | None:
        score = super().judge(record)
        return self._stopping_loss if self._preparation.stopping_rows else score

    async def gives_up(self, epoch: int, score: float) -> bool:
        if out_of_time := self._time_used() >= 1:
            self._group.session.notice(f"max_seconds is up after epoch {epoch}")
        return out_of_time
