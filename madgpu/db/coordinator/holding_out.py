"""validation_split over all of a job's shards: see `model/holdout.py`."""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime.session import Session
from madgpu.model import holdout
from madgpu.model.description import Json, Model
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.learning import Findings
from madgpu.model.names import some_of
from madgpu.protocol import requests

_EVERY_KEY = 2**holdout.KEY_BITS


async def choose(
    group: WorkerGroup,
    workers: Sequence[int],
    encoding: Encoding,
    share: float,
    seed: int,
    previous: Model | None,
) -> Json:
    """The share, and the rule: the fields of a `CountBelow` that counts the rows to hold out."""
    earlier = previous.holdout if previous else None
    if earlier and earlier["share"] == share:
        return earlier
    if previous and not (earlier and share < earlier["share"]):
        group.session.notice(
            "the model may have trained on rows that are held out now, so its validation figures "
            "may flatter it; keep one validation_split from the first fit on, or give a validation "
            "table"
        )
    label = next((each for each in encoding.labels if isinstance(each, Categories)), None)
    rule: Json = {"seed": seed, "label": label.name if label else None}
    classes = len(label.values) if label else 1
    if earlier:
        rule, classes = earlier["rule"], len(earlier["rule"]["thresholds"])

    async def count_below(thresholds: list[int]) -> list[int]:
        request = requests.CountBelow(**{**rule, "thresholds": thresholds})
        replies = (await group.ask(request, workers)).values()
        return [sum(each) for each in zip(*(reply.counts for reply in replies))]

    counts = await count_below([_EVERY_KEY] * classes)
    if not (earlier or holdout.can_stratify(counts, share)):
        rule, counts = {**rule, "label": None}, [sum(counts)]
    thresholds = await holdout.find_thresholds(counts, share, count_below)
    if earlier and share < earlier["share"]:
        thresholds = list(map(min, thresholds, rule["thresholds"]))
    return {"share": share, "rule": {**rule, "thresholds": thresholds}}


def notice_one_sided(
    session: Session, encoding: Encoding, training: Findings, held_out: Findings
) -> None:
    for label in encoding.labels:
        if not isinstance(label, Categories):
            continue
        counts = list(zip(label.values, training.counts(label), held_out.counts(label)))
        for side, missing in (
            ("validation", [value for value, trained, held in counts if trained and not held]),
            ("training", [value for value, trained, held in counts if held and not trained]),
        ):
            if missing:
                session.notice(
                    f'the class {some_of(missing)} of label "{label.name}" is too rare to have a '
                    f"row in {side}; add rows of it, or merge it with another"
                )
