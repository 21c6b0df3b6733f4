"""Holds rows out over all of a job's shards: see `model/training/holdout.py`.

A model stores a holdout as an object with these keys. Releases before 0.3.0 wrote the first two.

- `share`: the option `validation_split`.
- `rule`: see `Describe`. It may give each member of an ensemble a fold to hold out.
- `by`: the option `validation_by`, with its column's exact name.
- `learnt`: true if the model went on to learn from the rows that were held out.
- `stopping`: the rule for the rows that chose autofit's epoch, if the held-out ones did not.
- `unused`: true if the last fit had too few rows to hold any out. The next one goes on with it.
- `until`: for a holdout by time, the model has learnt from no row that is later than this.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import quote, some_of
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.runtime.session import Session
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoding import Encoding
from madgpu.model.training import holdout
from madgpu.model.training.row_statistics import RowStatistics
from madgpu.worker.workloads.keras.messages.datasets import (
    CountBelow,
    CountRepeats,
    FindRows,
    HashValidation,
    ListTimes,
    Statistics,
)

_EVERY_KEY = 2**holdout.KEY_BITS
_COMPARED_ROWS, _FEW_SHARED = 1000, 0.02
_FLATTERS = (
    "the model may have trained on rows that are held out now, so its validation figures may "
    "flatter it; "
)


def validates_on_folds(holdout: Json | None) -> bool:
    return holdout is not None and "folds" in holdout["rule"]


def categories_in(encoding: Encoding) -> dict[str, int]:
    sizes = {each.name: each.vocabulary_size for each in encoding.features}
    return {name: size for name, size in sizes.items() if size is not None}


async def _repeats(group: WorkerGroup, workers: Sequence[int]) -> holdout.Repeats:
    """Returns how the rows repeat in the largest shard.

    That shard may lack some kinds of row, so the number of different rows takes account of all
    shards.
    """
    counted = (await group.ask(CountRepeats(), workers)).values()
    found = max((holdout.Repeats(**each.repeats) for each in counted), key=lambda r: r.rows)
    anywhere = len({example for each in counted for example in each.examples})
    return replace(found, different=max(found.different, anywhere))


@dataclass
class Splitter:
    group: WorkerGroup
    workers: Sequence[int]
    encoding: Encoding
    share: float
    seed: int
    # In a warm start, the model as it is stored.
    previous: Model | None
    # Whether the source has columns that the model does not read.
    has_other_columns: bool
    # Whether a second pass will learn from the rows that are held out by time.
    learns_latest: bool

    async def choose(self, by: str | Json) -> Json | None:
        """Returns the holdout, or None if `by` names a time by which the rows cannot be divided."""
        previous = self.previous
        earlier = previous.holdout if previous and previous.validation_by == by else None
        if isinstance(by, dict) and "time" in by:
            return await self._by_time(by, earlier)
        if earlier and validates_on_folds(earlier):
            return {**earlier, "unused": False}
        if earlier and earlier.get("learnt"):
            self.group.session.notice(f"{_FLATTERS}give a validation table")
        elif previous and previous.history and not (earlier and self.share <= earlier["share"]):
            self.group.session.notice(
                f"{_FLATTERS}keep one validation_split and validation_by from the first fit on, or "
                "give a validation table"
            )
        if previous and earlier:
            rule = {"known": categories_in(previous.encoding), **earlier["rule"]}
            if self.share != earlier["share"]:
                thresholds = await self._thresholds(rule, len(rule["thresholds"]))
                if self.share < earlier["share"]:
                    thresholds = list(map(min, thresholds, rule["thresholds"]))
                rule["thresholds"] = thresholds
            return {**earlier, "share": self.share, "rule": rule, "unused": False}
        if isinstance(by, dict):
            return {"share": self.share, "by": by, "rule": await self.rule("group", self.seed)}
        repeats = await self.repeats()
        unit = repeats.unit(self.has_other_columns)
        if unit == "copy" or repeats.frequent:
            self.group.session.notice(
                "some combinations of features are so frequent that new rows will repeat them too, "
                "so their rows count as separate cases, and lie on both sides of validation"
            )
        rule = await self.rule(unit, self.seed, repeats.frequent)
        return {"share": self.share, "by": by, "rule": rule}

    async def _times(self) -> list[tuple[int, list[float]]]:
        listed = (await self.group.ask(ListTimes(), self.workers)).values()
        return [(each.rows, each.quantiles) for each in listed]

    async def latest_time(self, at_least: float) -> float:
        return max([at_least, *(time for _, times in await self._times() for time in times)])

    async def _by_time(self, by: Json, earlier: Json | None) -> Json | None:
        shards = await self._times()
        until = earlier["until"] if earlier else -math.inf
        cutoff = unseen = holdout.find_cutoff(shards, self.share, until)
        if cutoff is None:
            cutoff = holdout.find_cutoff(shards, self.share)
        if cutoff is None:
            return None
        if self.previous and self.previous.history and (not earlier or unseen is None):
            self.group.session.notice(f"{_FLATTERS}add later rows, or give a validation table")
        until = max(until, math.nextafter(cutoff, -math.inf))
        if self.learns_latest:
            until = await self.latest_time(until)
        chosen = {"share": self.share, "by": by, "rule": {"cutoff": cutoff}, "until": until}
        return {**chosen, "learnt": self.learns_latest}

    async def repeats(self) -> holdout.Repeats:
        return await _repeats(self.group, self.workers)

    async def rule(self, unit: holdout.Unit, seed: int, frequent: Sequence[int] = ()) -> Json:
        label = next((each for each in self.encoding.labels if each.has_classes), None)
        rule: Json = {"seed": seed, "label": None, "unit": unit, "frequent": list(frequent)}
        rule["known"] = categories_in(self.encoding)
        # Rows of several classes could not stay together if each class had its own threshold.
        if label and unit in ("row", "copy"):
            stratified = {**rule, "label": label.name}
            counts = await self._count_below(stratified, [_EVERY_KEY] * len(label.classes))
            if holdout.can_stratify(counts, self.share):
                thresholds = await self._thresholds(stratified, len(counts))
                return {**stratified, "thresholds": thresholds}
        return {**rule, "thresholds": await self._thresholds(rule, 1)}

    async def _count_below(self, rule: Json, thresholds: list[int]) -> list[int]:
        request = CountBelow(**{**rule, "thresholds": thresholds})
        counted = (await self.group.ask(request, self.workers)).values()
        return [sum(each) for each in zip(*(reply.counts for reply in counted))]

    async def _thresholds(self, rule: Json, classes: int) -> list[int]:
        counts = await self._count_below(rule, [_EVERY_KEY] * classes)
        return await holdout.find_thresholds(
            counts, self.share, lambda thresholds: self._count_below(rule, thresholds)
        )


async def notice_shared_rows(group: WorkerGroup, workers: Sequence[int]) -> None:
    """Gives a notice if rows of the validation table are also in the source.

    It stays silent if rows are equal by chance, because new rows will then repeat them too.
    """
    request = HashValidation(math.ceil(_COMPARED_ROWS / len(workers)))
    hashes = [n for each in (await group.ask(request, workers)).values() for n in each.hashes]
    answers = (await group.ask(FindRows(hashes), workers)).values()
    found = {n for each in answers for n in each.hashes}
    share = sum(n in found for n in hashes) / len(hashes)
    if share > _FEW_SHARED and not (await _repeats(group, workers)).are_inevitable:
        group.session.notice(
            f"{share:.0%} of the validation rows are also in the source, so their figures flatter "
            "the model; take them out of one of the two, or use validation_split"
        )


def indivisible(by: str | Json) -> MadgpuError:
    remedy = "give more rows, of classes that training has"
    if isinstance(by, dict):
        ((kind, name),) = by.items()
        remedy = f"column {quote(name)} needs rows of two {kind}s or more"
    return MadgpuError(f"no row is left to validate on; {remedy}", BAD_DATA)


def classes_held_out(shards: Iterable[Statistics]) -> RowStatistics:
    return RowStatistics([each.held_out_columns for each in shards if each.held_out["validation"]])


def one_sided(
    encoding: Encoding, training: RowStatistics, held_out: RowStatistics
) -> list[tuple[Encoder, str, list[str | None]]]:
    """Finds the labels that have classes with no rows in training, or with none in validation.

    Each entry has the label, the side that lacks the classes, and those classes.
    """
    found = []
    for label in encoding.labels:
        if label.has_classes:
            counts = list(zip(label.classes, training.counts(label), held_out.counts(label)))
            for side, missing in (
                ("validation", [value for value, trained, held in counts if trained and not held]),
                ("training", [value for value, trained, held in counts if held and not trained]),
            ):
                found += [(label, side, missing)] if missing else []
    return found


def notice_one_sided(
    session: Session,
    by: str | Json,
    encoding: Encoding,
    training: RowStatistics,
    held_out: RowStatistics,
) -> None:
    for label, side, missing in one_sided(encoding, training, held_out):
        subject = f'the class {some_of(missing)} of label "{label.name}"'
        if isinstance(by, dict):
            session.notice(
                f"{subject} has no row in {side} when rows are held out by {next(iter(by))}, so "
                "the validation figures do not describe it"
            )
        else:
            session.notice(
                f"{subject} is too rare to have a row in {side}; add rows of it, or merge it with "
                "another"
            )
