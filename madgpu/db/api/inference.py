"""madgpu.predict, madgpu.embed and madgpu.evaluate."""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.db.coordinator import output as output_table
from madgpu.db.coordinator import store
from madgpu.db.coordinator.cpu_worker import cpu_worker
from madgpu.db.coordinator.evaluation import evaluated_exactly
from madgpu.db.coordinator.output import Columns, Output
from madgpu.db.coordinator.row_loader import RowLoader
from madgpu.db.coordinator.scoring import Scoring
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.model import assembly, limits
from madgpu.model.architecture.last_layers import last_layer
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.model.columns import Column
from madgpu.model.compile import metric_rules
from madgpu.model.compile.outputs import by_position, metrics_for
from madgpu.model.description import Model
from madgpu.model.options import parse_options
from madgpu.model.training_options import EMBED_RULES, EVALUATE_RULES, PREDICT_RULES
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
        rows, scores = await evaluated_exactly(group)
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
    loader = await scoring.loader("predict")
    columns = await output_table.columns_for(session, kept, encoding)
    return await _write(scoring, loader, output, kept, columns)


async def _write(
    scoring: Scoring,
    loader: RowLoader,
    output: str | None,
    kept: Sequence[Column],
    columns: Columns,
    embedding: requests.Embed | None = None,
) -> int:
    table = await Output.claim(
        scoring.cluster, output, columns, scoring.options, scoring.source.table
    )
    if loader.survey.empty:
        await table.clear()
        return 0
    async with scoring.job(loader) as group:
        await loader.run(group, "predict", keep=[column.name for column in kept])
        await scoring.load_model(group)
        if embedding:
            await group.ask(embedding)
        await table.clear()
        return await table.fill(group, bool(kept))


async def _vector_type(session: Session, scoring: Scoring, request: requests.Embed) -> str:
    """With its dimensions, which an index needs and only the built network knows."""
    schema = await session.value(
        "SELECT nspname FROM pg_extension AS e JOIN pg_namespace AS n ON n.oid = e.extnamespace"
        " WHERE extname = 'vector'"
    )
    if not (vector := schema and await catalog.named_type(session, schema, "vector")):
        raise MadgpuError(
            'the type "vector" is pgvector\'s, which this database lacks; have a superuser run '
            'CREATE EXTENSION vector, or leave "type" out'
        )
    stored = scoring.stored
    async with cpu_worker(session, await store.display_name(session, stored.table)) as (group, one):
        await group.ask_one(one, requests.Build(stored.model.recipe()))
        size = (await group.ask_one(one, request)).size
    if size > limits.VECTOR_DIMENSIONS:
        raise MadgpuError(
            f"the embedding has {size} values, and a vector may have {limits.VECTOR_DIMENSIONS}; "
            'choose a smaller "layer", or leave "type" out',
            LIMIT_EXCEEDED,
        )
    return f"{vector}({size})"


async def embed(
    session: Session,
    model: str | None,
    source: str | None,
    output: str | None,
    keep: str | None,
    options: str | None,
) -> int:
    given = parse_options(options, {**PLACEMENT_RULES, **EMBED_RULES})
    scoring = await Scoring.open(session, model, source, given)
    request = requests.Embed(given.get("layer"), given.get("type") == "vector")
    stored = scoring.stored.model
    named = with_names(stored.architecture)
    if request.layer is not None:
        require_layer(named, request.layer, "layer")
    elif (
        stored.weights_bytes and stored.encoding.labels[0].shape == [] and not last_layer(named, 0)
    ):
        raise MadgpuError('the network does not end in a Dense layer; choose one with "layer"')
    kept = output_table.kept_columns(scoring.source, stored.encoding, keep)
    loader = await scoring.loader("predict")
    declared = await _vector_type(session, scoring, request) if request.as_vector else "real[]"
    columns = output_table.distinct(
        [*((c.name, c.declared) for c in kept), ("embedding", declared)]
    )
    return await _write(scoring, loader, output, kept, columns, request)
