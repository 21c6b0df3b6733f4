"""madgpu.predict and madgpu.evaluate."""

from __future__ import annotations

from madgpu.db.coordinator import output as output_table
from madgpu.db.coordinator.output import Output
from madgpu.db.coordinator.scoring import Scoring, evaluated
from madgpu.db.runtime.session import Row, Session
from madgpu.model import assembly
from madgpu.model.compile import metric_rules
from madgpu.model.compile.outputs import by_position, metrics_for
from madgpu.model.description import Model
from madgpu.model.options import parse_options
from madgpu.model.training_options import EVALUATE_RULES, PREDICT_RULES
from madgpu.placement.options import PLACEMENT_RULES
from madgpu.protocol import requests


def _measure_by(model: Model, metrics: object) -> None:
    labels = model.encoding.labels
    names = assembly.output_names(model.architecture, [label.name for label in labels])
    model.compile = by_position({**model.compile, "metrics": metrics}, names)
    for index, (label, loss) in enumerate(zip(labels, model.compile["loss"])):
        for metric in metrics_for(model.compile, index):
            metric_rules.check_metric(metric, label, loss)


async def evaluate(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    given = parse_options(options, {**PLACEMENT_RULES, **EVALUATE_RULES})
    scoring = await Scoring.open(session, model, source, given)
    if "positive" in given:
        assembly.choose_positive(scoring.stored.model.encoding, given["positive"])
    if "metrics" in given:
        _measure_by(scoring.stored.model, given["metrics"])
    for text in assembly.explain_metrics(scoring.stored.model):
        session.notice(text)
    async with scoring.loaded(await scoring.loader("evaluate")) as group:
        rows, scores = await evaluated(group, requests.Evaluate("evaluate"))
    return [{"rows": rows, "loss": scores.loss, "metrics": scores.metrics}]


async def predict(
    session: Session,
    model: str | None,
    source: str | None,
    output: str | None,
    keep: str | None,
    options: str | None,
) -> int:
    given = parse_options(options, {**PLACEMENT_RULES, **PREDICT_RULES})
    scoring = await Scoring.open(session, model, source, given)
    encoding = scoring.stored.model.encoding
    kept = output_table.kept_columns(scoring.source, encoding, keep)
    await output_table.require_exact(session, kept)
    loader = await scoring.loader("predict")
    columns = await output_table.columns_for(session, kept, encoding)
    table = await Output.claim(scoring.cluster, output, columns, given, scoring.source.table)
    if loader.survey.empty:
        await table.clear()
        return 0
    async with scoring.job(loader) as group:
        await loader.run(group, "predict", keep=[column.name for column in kept])
        await scoring.load_model(group)
        await table.clear()
        return await table.fill(group, bool(kept))
