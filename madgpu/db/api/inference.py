"""madgpu.predict, madgpu.embed and madgpu.evaluate."""

from __future__ import annotations

from dataclasses import replace

from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, WRONG_OBJECT, MadgpuError
from madgpu.common.options import column_names
from madgpu.db.coordinator.features.row_loader import RowLoader
from madgpu.db.coordinator.inference import output as output_table
from madgpu.db.coordinator.inference import pretrained_job
from madgpu.db.coordinator.inference.destination import (
    Added,
    Computation,
    Destination,
    refreshed_vector_type,
)
from madgpu.db.coordinator.inference.evaluation import evaluated_exactly
from madgpu.db.coordinator.inference.model_job import ModelJob
from madgpu.db.coordinator.inference.opening import open_job, open_labelled
from madgpu.db.coordinator.inference.pretrained_job import PretrainedJob
from madgpu.db.coordinator.keras_jobs import cpu_worker
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Row, Session
from madgpu.model.architecture.last_layers import last_layer
from madgpu.model.architecture.naming import require_layer, with_names
from madgpu.model.assembly import assembler
from madgpu.model.compile import metric_rules
from madgpu.model.compile.outputs import by_position, metrics_for
from madgpu.model.description import Model
from madgpu.model.training.training_options import EMBED_RULES, EVALUATE_RULES, PREDICT_RULES
from madgpu.worker.workloads.keras.messages.inference import Embed, Predict
from madgpu.worker.workloads.keras.messages.training import Build
from madgpu.worker.workloads.pretrained.messages import Form

_KEY_RULE = {"key": column_names}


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
    job = await open_labelled(session, model, source, options, EVALUATE_RULES)
    given = job.options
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
    rules = {**PREDICT_RULES, **_KEY_RULE}
    job = await open_job(session, model, source, options, rules, pretrained_job.PREDICT_RULES)
    if isinstance(job, ModelJob):
        added = await output_table.prediction_columns(session, job.stored.model.encoding.labels)
        return await _write(job, output, keep, added)
    if job.stored.model.embeds:
        raise MadgpuError(
            f"model {job.stored.table.sql} gives embeddings, and predicts nothing; use embed",
            WRONG_OBJECT,
        )
    added = await output_table.prediction_columns(session, [job.stored.model.label()])
    return await _write_pretrained(job, output, keep, added, "prediction")


async def _write_pretrained(
    job: PretrainedJob, output: str | None, keep: str | None, added: Added, form: Form
) -> int:
    read = job.inputs()
    kept = output_table.kept_columns(job.source, [each.name for each in read], keep)
    return await job.write(output, read, kept, added, form)


async def _write(
    job: ModelJob,
    output: str | None,
    keep: str | None,
    added: Added,
    embedding: Embed | None = None,
    loader: RowLoader | None = None,
) -> int:
    """`loader` is given if the caller has already made one for the whole source."""
    features = job.stored.model.encoding.by_column()
    kept = output_table.kept_columns(job.source, features, keep)
    settings = [job.version, job.options.get("nulls"), embedding and [embedding.layer]]
    computation = Computation(list(map(job.source.column, features)), settings)
    destination = await Destination.claim(
        job.cluster, job.source, output, kept, added, job.options, computation
    )
    if destination.is_current:
        await destination.clear()
        return 0
    if destination.refresh:
        await job.stored.require_unchanged()
    if loader is None or destination.refresh:
        loader = await replace(job, source=destination.source).loader("predict")
    if loader.feed.is_empty:
        await destination.clear()
        return 0
    async with job.running(loader) as group:
        await loader.run(group, "predict", keep=[column.name for column in destination.kept])
        await job.load_model(group)
        if embedding:
            await group.ask(embedding)
        await group.ask(Predict(keeps=bool(destination.kept)))
        await destination.clear()
        rows = await destination.table.fill(group)
        await output_table.report_unanswered(group)
        return rows


async def _pgvector(session: Session) -> str:
    schema = await session.value(
        "SELECT nspname FROM pg_extension AS e JOIN pg_namespace AS n ON n.oid = e.extnamespace"
        " WHERE extname = 'vector'"
    )
    if not (vector := schema and await catalog.named_type(session, schema, "vector")):
        raise MadgpuError(
            'the type "vector" is pgvector\'s, which this database lacks; have a superuser run '
            'CREATE EXTENSION vector, or leave "type" out'
        )
    return str(vector)


def _sized(vector: str, size: int) -> str:
    """An index needs the number of dimensions in the column's type."""
    if size > limits.VECTOR_DIMENSIONS:
        raise MadgpuError(
            f"the embedding has {size} values, and a vector may have {limits.VECTOR_DIMENSIONS}; "
            'choose a smaller "layer", or leave "type" out',
            LIMIT_EXCEEDED,
        )
    return f"{vector}({size})"


async def _embedding_size(session: Session, stored: Stored, request: Embed) -> int:
    """Only the built network knows the size, so a worker builds the network here."""
    async with cpu_worker(session, await model_table.display_name(session, stored.table)) as (
        group,
        one,
    ):
        await group.ask_one(one, Build(stored.model.recipe()))
        return (await group.ask_one(one, request)).size


async def embed(
    session: Session,
    model: str | None,
    source: str | None,
    output: str | None,
    keep: str | None,
    options: str | None,
) -> int:
    rules = {**EMBED_RULES, **_KEY_RULE}
    job = await open_job(session, model, source, options, rules, pretrained_job.EMBED_RULES)
    declared = await refreshed_vector_type(session, output, job.options)
    as_vector = bool(declared) or job.options.get("type") == "vector"
    if isinstance(job, PretrainedJob):
        if not job.stored.model.embeds:
            raise MadgpuError(
                f"model {job.stored.table.sql} was imported to predict; use predict, or import it "
                'again with the option {"task": "embedding"}',
                WRONG_OBJECT,
            )
        if as_vector:
            vector = declared.partition("(")[0] if declared else await _pgvector(session)
            # A column of no fixed size takes any model's vectors.
            declared = vector if vector == declared else _sized(vector, job.stored.model.size)
        added = [("embedding", declared or "real[]")]
        return await _write_pretrained(job, output, keep, added, "vector" if as_vector else "array")
    request, stored, loader = Embed(job.options.get("layer"), as_vector), job.stored.model, None
    named = with_names(stored.architecture)
    if request.layer is not None:
        require_layer(named, request.layer, "layer")
    elif (
        stored.weights_bytes and stored.encoding.labels[0].shape == [] and not last_layer(named, 0)
    ):
        raise MadgpuError('the network does not end in a Dense layer; choose one with "layer"')
    if as_vector and not declared:
        # The loader gives an imported model the shapes of its features.
        loader, vector = await job.loader("predict"), await _pgvector(session)
        declared = _sized(vector, await _embedding_size(session, job.stored, request))
    return await _write(job, output, keep, [("embedding", declared or "real[]")], request, loader)
