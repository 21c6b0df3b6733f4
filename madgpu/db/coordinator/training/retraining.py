"""A warm start of an autofit model. It validates as autofit did, and learns what is new."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from madgpu.common.columns import Column
from madgpu.common.sql_names import some_of
from madgpu.db.coordinator.features import vocabulary
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.store import initial_weights
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.coordinator.training import trends
from madgpu.db.coordinator.training.arguments import Arguments
from madgpu.db.coordinator.training.checkpoints import Checkpoints
from madgpu.db.coordinator.training.preparation import Preparation
from madgpu.db.coordinator.training.single_model import Training, start_few
from madgpu.devices.placement.few_workers import UsefulWorkers
from madgpu.model.autofit import training_plan
from madgpu.model.autofit.growth import Growth
from madgpu.model.description import Json
from madgpu.model.encoders.frequent import frequent_among
from madgpu.model.encoders.times import Times, times_among
from madgpu.worker.workloads.keras.messages.datasets import Describe
from madgpu.worker.workloads.keras.messages.training import Train

# The learning rate falls in at least this many steps, however few epochs there are.
_FEWEST_ROUNDS = 16


class Retraining(Preparation):
    _learns_latest = True

    def __init__(
        self, arguments: Arguments, options: Json, checkpoints: Checkpoints, stored: Stored
    ) -> None:
        options, earlier = {"strategy": "hop", **options}, stored.model.holdout
        self._was_asked_to_validate = bool({"validation_split", "validation_by"} & options.keys())
        if earlier and arguments.validation is None:
            options.setdefault("validation_split", earlier["share"])
        super().__init__(arguments, options, checkpoints, stored.model)
        self._stored = stored
        self._growth: Growth | None = None

    async def _complete_encoding(self) -> None:
        own = frequent_among(self.encoding.features)
        found = await vocabulary.frequent_values(self._source, own, least=2)
        spelt_otherwise = await vocabulary.other_spellings(self._source, own)
        for each in own:
            offered = copy.copy(each)
            await vocabulary.give_values(self._source, offered, found[each.name])
            known = spelt_otherwise.get(each.name, {})
            new = [text for text in offered.values if text is not None and text not in known]
            each.offer(self.settled.settle(f"values of {each.name}", new))
        self._offered = copy.deepcopy(self.encoding.features)

    async def _validation_by(self) -> str | Json | None:
        by = self._stored.model.validation_by
        names = set(by.values()) if isinstance(by, dict) else set()
        names -= {each.name for each in self.encoding.features}
        is_inherited = self.request.arguments.validation is None and not self._was_asked_to_validate
        if is_inherited and (missing := sorted(names - self._source.columns.keys())):
            self._say(
                f"the source lacks the column {some_of(missing)}, by which the model was "
                "validated, so no rows are held out"
            )
            return None
        return await super()._validation_by()

    async def _hold_out(self, group: WorkerGroup, by: str | Json) -> Json:
        """Holds rows out as the earlier fits did, or holds none out if there are too few.

        A warm start on a few new rows must not fail over a validation that the user did not ask
        for.
        """
        earlier = self._stored.model.holdout
        if self._was_asked_to_validate or not earlier:
            return await super()._hold_out(group, by)
        splitter = self._splitter(group)
        if chosen := await splitter.choose(by):
            request = Describe([], {"validation": chosen["rule"]})
            shards = (await group.ask(request, splitter.workers)).values()
            if any(each.rows for each in shards) and any(e.held_out["validation"] for e in shards):
                return chosen
        self._say("the source has too few rows to hold any out as the model's earlier fits did")
        unused = {**earlier, "unused": True}
        if "until" in earlier:
            unused["until"] = await splitter.latest_time(earlier["until"])
        return unused

    def _to_measure(self, read: Mapping[str, Column]) -> list[str]:
        growing = [each.name for each in self.encoding.features if each.grows]
        return [*super()._to_measure(read), *growing]

    async def _learn(self, group: WorkerGroup) -> None:
        encoding, stored = self.encoding, self._stored.model
        # A second pass starts from the stored model again.
        encoding.features[:] = copy.deepcopy(self._offered)
        await super()._learn(group)
        encoding.features[:] = [each.grown(self._found.of(each)) for each in encoding.features]
        if time := trends.time_of(encoding, self._by):
            await self._continue_trends(group, time)
        self._growth = Growth.of(
            stored, encoding, self.settled.settle("rows", sum(self.rows.values()))
        )
        self.design.architecture = (
            self._growth.architecture if self._growth else stored.architecture
        )
        if self.first_pass:
            self.epochs = self.first_pass["kept"]["epoch"] - len(stored.history)
        pairs = zip(frequent_among(stored.encoding.features), frequent_among(encoding.features))
        if gained := [now.name for before, now in pairs if now.kept > before.kept]:
            self._say(f"column {some_of(gained)} has new categories, which the model now learns")

    async def _continue_trends(self, group: WorkerGroup, time: Times) -> None:
        (before,) = (each for each in times_among(self._offered) if each.name == time.name)
        if not before.edges:
            return
        largest = max(self.rows, key=self.rows.__getitem__)
        levels = self.settled.settle(
            "levels", await trends.measure(group, largest, self.encoding, time)
        )
        lines = time.trend_lines
        for label, own in trends.courses(
            levels, self.encoding, self.design.assembler.summaries
        ).items():
            lines[label] = own.line_after(lines.get(label, []), before.edges[-1])
        trends.give(self.encoding, time, lines)

    @property
    def keeps_stored_state(self) -> bool:
        return self._growth is None

    @property
    def chooses_rate(self) -> bool:
        """Whether training follows autofit's whole schedule of learning rates.

        New inputs need that schedule, because the stored rate is only large enough for fine-tuning.
        """
        return self._growth is not None and self.request.arguments.compile_params is None

    async def send_initial_weights(self, group: WorkerGroup) -> None:
        await super().send_initial_weights(group)
        if self._growth:
            await initial_weights.send_weights(
                group, self._stored, gives_all=True, origins=self._growth.origins
            )


class RenewedTraining(Training):
    _preparation: Retraining

    async def _start_workers(self) -> None:
        if self._preparation.options["strategy"] != "hop":
            return await super()._start_workers()
        # Workers that take turns are no faster than one. And a second pass divides the rows anew,
        # so a worker could not hand its rows over to free its GPU.
        await start_few(self._group, UsefulWorkers(1, 1))

    def _rounds(self, epoch: int) -> Iterator[Train]:
        preparation = self._preparation
        if not preparation.chooses_rate:
            yield from super()._rounds(epoch)
            return
        parts = math.ceil(_FEWEST_ROUNDS / preparation.epochs)
        for part in range(parts):
            progress = (epoch - self._loop.first + part / parts) / preparation.epochs
            rate = training_plan.learning_rate(progress)
            yield replace(
                preparation.train_request(epoch), part=part, parts=parts, learning_rate=rate
            )
