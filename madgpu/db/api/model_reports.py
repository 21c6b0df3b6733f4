"""Reports on how well a model does on a source's rows. Each is exact over all segments."""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Optional

from madgpu.common.errors import BAD_DATA, NOT_SUPPORTED, MadgpuError, suggestion
from madgpu.common.sql_names import quote, some_of
from madgpu.db.coordinator.inference.evaluation import evaluated
from madgpu.db.coordinator.inference.model_job import ModelJob
from madgpu.db.coordinator.inference.opening import open_job, open_labelled
from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.runtime.session import Row, Session
from madgpu.model.assembly import assembler
from madgpu.model.encoders.categories import Categories, as_classes
from madgpu.model.training import training_options
from madgpu.worker.workloads.keras.messages.inference import Classify, CountFlagged, Rank
from madgpu.worker.workloads.keras.messages.training import Evaluate

# The default thresholds are closer together near 0 and 1, because the probabilities of a rare class
# and of a very common one lie there.
_THRESHOLDS = sorted([*(n / 100 for n in range(101)), 0.001, 0.002, 0.005, 0.995, 0.998, 0.999])
_REPEATS = 5

# The cells of a confusion matrix: the number of rows for each actual and predicted class.
_Cells = Counter[tuple[Optional[str], Optional[str]]]


def _class_label(job: ModelJob) -> tuple[int, Categories]:
    """Returns the output position and the encoder of the class label that the report is about."""
    labels = enumerate(map(as_classes, job.stored.model.encoding.labels))
    found = {label.name: (n, label) for n, label in labels if label}
    if not found:
        raise MadgpuError(
            f"model {job.stored.table.sql} predicts no class; for its errors, "
            "use evaluate with "
            'the option "metrics"'
        )
    name = job.options.get("label")
    if name is None and len(found) > 1:
        raise MadgpuError(f'the model has the labels {some_of(list(found))}; choose with "label"')
    if name is not None and name not in found:
        raise MadgpuError(
            f"the model has no classification label {quote(name)}{suggestion(name, found)}"
        )
    return found[name or next(iter(found))]


@contextlib.asynccontextmanager
async def _classifying(
    session: Session, model: str | None, source: str | None, options: str | None
) -> AsyncIterator[tuple[WorkerGroup, int, Categories]]:
    """Yields workers that hold the model and the rows, and the result of `_class_label`."""
    job = await open_labelled(session, model, source, options, training_options.CLASS_REPORT_RULES)
    (output, label), loader = _class_label(job), await job.loader("evaluate")
    loader.names_unseen = label.name
    async with job.loaded(loader) as group:
        yield group, output, label


async def _confusion(
    group: WorkerGroup, output: int, label: Categories
) -> tuple[_Cells, list[int]]:
    """Returns the confusion matrix, and the workers that have a row of a class the model knows."""
    cells: _Cells = Counter()
    known, having = set(label.values), []
    for worker, reply in (await group.ask(Classify(output))).items():
        cells.update({(actual, label.values[best]): rows for actual, best, rows in reply.cells})
        if any(actual in known for actual, _, _ in reply.cells):
            having.append(worker)
    return cells, having


def _places(cells: _Cells, label: Categories) -> dict[str | None, int]:
    """Gives each class its position in a report.

    The model's classes come first, in their own order, and then the classes that only the rows
    have.
    """
    others = sorted({actual for actual, _ in cells} - set(label.values), key=str)
    return {name: place for place, name in enumerate(dict.fromkeys([*label.values, *others]))}


async def confusion_matrix(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    async with _classifying(session, model, source, options) as (group, output, label):
        cells, _ = await _confusion(group, output, label)
    place = _places(cells, label)
    ordered = sorted(cells, key=lambda cell: (place[cell[0]], place[cell[1]]))
    return [{"actual": a, "predicted": p, "rows": cells[a, p]} for a, p in ordered]


async def class_report(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    async with _classifying(session, model, source, options) as (group, output, label):
        cells, having = await _confusion(group, output, label)

        async def probabilities() -> AsyncIterator[bytes]:
            for worker in having:
                async for piece in group.fetch(State([worker])):
                    yield piece

        ranks = (await group.ask(Rank(output), payload=probabilities())).values()
    wins = dict(zip(label.values, map(sum, zip(*(each.doubled for each in ranks)))))
    actual: Counter[str | None] = Counter()
    predicted: Counter[str | None] = Counter()
    for (true, best), rows in cells.items():
        actual[true] += rows
        predicted[best] += rows
    total, report = sum(cells.values()), []
    for name in _places(cells, label):
        hits, rows, pairs = cells[name, name], actual[name], actual[name] * (total - actual[name])
        if rows or predicted[name]:
            report.append(
                {
                    "class": name,
                    "rows": rows,
                    "precision": hits / max(1, predicted[name]),
                    "recall": hits / max(1, rows),
                    "f1": 2 * hits / (rows + predicted[name]),
                    "auc": wins[name] / (2 * pairs) if pairs and name in wins else None,
                }
            )
    return report


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


async def thresholds(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    job = await open_labelled(session, model, source, options, training_options.THRESHOLDS_RULES)
    (output, label), given = _class_label(job), job.options
    if "positive" in given:
        assembler.choose_positive(
            replace(job.stored.model.encoding, labels=[label]), given["positive"]
        )
    if label.positive is None and len(label.values) != 2:
        raise MadgpuError(
            f"label {quote(label.name)} has {len(label.values)} classes; "
            'choose one with the option "positive"'
        )
    if label.positive is None:
        session.notice(
            f'for the class "{label.values[1]}"; the option "positive" chooses the class'
        )
    positive = 1 if label.positive is None else label.values.index(label.positive)
    cuts = given.get("thresholds", _THRESHOLDS)
    async with job.loaded(await job.loader("evaluate")) as group:
        counted = (await group.ask(CountFlagged(output, positive, cuts))).values()
    positives, *hits = map(sum, zip(*(each.positives for each in counted)))
    negatives, *alarms = map(sum, zip(*(each.negatives for each in counted)))
    return [
        {
            "threshold": cut,
            "precision": _share(right, right + wrong),
            "recall": _share(right, positives),
            "false_positive_rate": _share(wrong, negatives),
            "flagged": right + wrong,
        }
        for cut, right, wrong in zip(cuts, hits, alarms)
        if right + wrong or "thresholds" in given
    ]


async def _loss(group: WorkerGroup, request: Evaluate) -> float:
    loss = (await evaluated(group, request)).loss
    if loss is None:
        raise MadgpuError(
            "the model has no finite loss on these rows; give rows of its classes, with features "
            "like those of training",
            BAD_DATA,
        )
    return loss


async def feature_importance(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    job = await open_job(session, model, source, options, training_options.IMPORTANCE_RULES, {}, ())
    if not isinstance(job, ModelJob):
        raise MadgpuError(
            f"model {job.stored.table.sql} is a pretrained one, so it has no features to compare; "
            "use evaluate or class_report",
            NOT_SUPPORTED,
        )
    seed, repeats = job.options.get("seed", 0), job.options.get("repeats", _REPEATS)
    job.stored.model.compile["metrics"] = []
    loader = await job.loader("evaluate")
    # A column is shuffled only within a segment, where a distribution key might hardly vary. So the
    # rows are mixed across the segments first.
    loader.feed.mixes = True
    columns = job.stored.model.encoding.by_column()
    report: list[Row] = []
    async with job.loaded(loader) as group:
        usual = await _loss(group, Evaluate("evaluate"))
        for name, encoders in columns.items():
            request = Evaluate("evaluate", shuffled=[each.name for each in encoders])
            rises = [
                await _loss(group, replace(request, seed=[seed, n])) - usual for n in range(repeats)
            ]
            report.append(
                {
                    "feature": name,
                    "importance": statistics.fmean(rises),
                    "deviation": statistics.pstdev(rises),
                }
            )
    return sorted(report, key=lambda row: -row["importance"])
