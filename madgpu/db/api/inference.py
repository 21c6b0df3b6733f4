"""madgpu.predict, madgpu.embed and madgpu.evaluate."""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.common import limits
from madgpu.common.columns import Column
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.common.options import parse_options
from madgpu.db.coordinator.features.row_loader import RowLoader
from madgpu.db.coordinator.inference import output as output_table
from madgpu.db.coordinator.inference.evaluation import evaluated_exactly
from madgpu.db.coordinator.inference.model_job import ModelJob
from madgpu.db.coordinator.jobs.result_table import Columns, ResultTable, distinct
from madgpu.db.coordinator.keras_jobs import cpu_worker
from madgpu.db.coordinator.store import model_table
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Row, Session
from madgpu.model.architecture.last_layers import last_layer
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.model.assembly import assembler
from madgpu.model.compile import metric_rules
from madgpu.model.compile.outputs import by_position, metrics_for
from madgpu.model.description import Model
from madgpu.model.training.training_options import EMBED_RULES, EVALUATE_RULES, PREDICT_RULES
from madgpu.worker.workloads.keras import JOB_RULES
from madgpu.worker.workloads.keras.messages.inference import Embed, Predict
from madgpu.worker.workloads.keras.messages.training import Build


def _measure_by(model: Model, metrics: object) -> None:
    labels = model.encoding.labels
    names = assembler.output_names(model.architecture, [label.name for label in labels])
    model.compile = by_position({**model.compile, "metrics": metrics}, names)
    for index, (label, loss) in enumerate(zip(labels, model.compile["loss"])):
        for metric in metrics_for(model.compile, index):
            metric_rules.check_metric(metric, label, loss)


async def evaluate(
    session: Session, model: str | None, source: str | None, options: str | None
) -> list[Row]:
    given = parse_options(options, {**JOB_RULES, **EVALUATE_RULES})
    job = await ModelJob.open(session, model, source, given)
    if "positive" in given:
        assembler.choose_positive(job.stored.model.encoding, given["positive"])
    if "metrics" in given:
        _measure_by(job.stored.model, given["metrics"])
    for text in assembler.explain_metrics(job.stored.model):
        session.notice(text)
    async with job.loaded(await job.loader("evaluate")) as group:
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
    given = parse_options(options, {**JOB_RULES, **PREDICT_RULES})
    job = await ModelJob.open(session, model, source, given)
    encoding = job.stored.model.encoding
    kept = output_table.kept_columns(job.source, encoding, keep)
    loader = await job.loader("predict")
    columns = await output_table.columns_for(session, kept, encoding)
    return await _write(job, loader, output, kept, columns)


async def _write(
    job: ModelJob,
    loader: RowLoader,
    output: str | None,
    kept: Sequence[Column],
    columns: Columns,
    embedding: Embed | None = None,
) -> int:
    table = await ResultTable.claim(job.cluster, output, columns, job.options, job.source.table)
    if loader.feed.is_empty:
        await table.clear()
        return 0
    async with job.running(loader) as group:
        await loader.run(group, "predict", keep=[column.name for column in kept])
        await job.load_model(group)
        if embedding:
            await group.ask(embedding)
        await group.ask(Predict(keeps=bool(kept)))
        await table.clear()
        rows = await table.fill(group)
        await output_table.report_unanswered(group)
        return rows


async def _vector_type(session: Session, job: ModelJob, request: Embed) -> str:
    """Returns the embedding's type as pgvector's `vector(n)`.

    An index needs the number of dimensions. Only the built network knows that number, so a worker
    builds the network here.
    """
    schema = await session.value(
        "SELECT nspname FROM pg_extension AS e JOIN pg_namespace AS n ON n.oid = e.extnamespace"
        " WHERE extname = 'vector'"
    )
    if not (vector := schema and await catalog.named_type(session, schema, "vector")):
        raise MadgpuError(
            'the type "vector" is pgvector\'s, which this database lacks; have a superuser run '
            'CREATE EXTENSION vector, or leave "type" out'
        )
    stored = job.stored
    async with cpu_worker(session, await model_table.display_name(session, stored.table)) as (
        group,
        one,
    ):
        await group.ask_one(one, Build(stored.model.recipe()))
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
    given = parse_options(options, {**JOB_RULES, **EMBED_RULES})
    job = await ModelJob.open(session, model, source, given)
    request = Embed(given.get("layer"), given.get("type") == "vector")
    stored = job.stored.model
    named = with_names(stored.architecture)
    if request.layer is not None:
        require_layer(named, request.layer, "layer")
    elif (
        stored.weights_bytes and stored.encoding.labels[0].shape == [] and not last_layer(named, 0)
    ):
        raise MadgpuError('the network does not end in a Dense layer; choose one with "layer"')
    kept = output_table.kept_columns(job.source, stored.encoding, keep)
    loader = await job.loader("predict")
    declared = await _vector_type(session, job, request) if request.as_vector else "real[]"
    columns = distinct([*((c.name, c.declared) for c in kept), ("embedding", declared)])
    return await _write(job, loader, output, kept, columns, request)
