"""Lets `evaluate` and the reports measure a pretrained model.

Its outputs for the source's rows go into a temporary table. A Keras network without weights then
passes them on, so every metric and report is computed by the same code for both kinds of model.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import replace

from madgpu.common import errors
from madgpu.common.columns import INTEGERS, TEXT, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import literal, quote, some_of
from madgpu.db.coordinator.inference.model_job import ModelJob
from madgpu.db.coordinator.inference.pretrained_job import PretrainedJob
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.runtime import catalog
from madgpu.model.architecture.network import check_architecture
from madgpu.model.compile.outputs import by_position
from madgpu.model.compile.params import check_compile_params
from madgpu.model.description import Model
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoding import Encoding
from madgpu.model.pretrained.description import Pretrained

_OUTPUTS = "madgpu_outputs"


def _passing_on(model: Pretrained, label: str) -> Model:
    activation, loss = "linear", "mse"
    if model.classes:
        activation, loss = "softmax", "sparse_categorical_crossentropy"
    layers = [
        {"class_name": "InputLayer", "config": {"batch_shape": [None, model.size]}},
        {"class_name": "Activation", "config": {"activation": activation}},
    ]
    return Model(
        Encoding([Numbers(_OUTPUTS, [model.size])], [model.label(label)]),
        check_architecture({"class_name": "Sequential", "config": {"layers": layers}}),
        by_position(check_compile_params({"loss": loss}), [[label]]),
    )


def _columns(job: PretrainedJob, weights: Sequence[Column]) -> tuple[list[Column], Column]:
    """Returns the columns that the model reads, and the label."""
    source = job.source
    if "label" in job.options or "label" in source.columns:
        label = source.named(job.options.get("label", "label"))
        return job.inputs(unlikely=[label.name]), label
    read = job.inputs()
    others = [c for c in source.columns.values() if c not in (*read, *weights, *source.key())]
    if len(others) != 1:
        raise MadgpuError(
            f'{source.table.sql} has no column "label"; name the column that has the right '
            'answers with the option "label"',
            errors.UNDEFINED_COLUMN,
        )
    return read, others[0]


async def _as_class(source: Source, label: Column, classes: Sequence[str]) -> str:
    """The SQL of the class that a label means: by its name, in any case, or by its position."""
    text = f'{label.sql}::text COLLATE "C"'
    spellings = {name: name for name in classes}
    lowered = [name.lower() for name in classes]
    if label.type.builtin_name in INTEGERS and not any(map(str.isdigit, classes)):
        spellings = {str(position): name for position, name in enumerate(classes)}
    elif label.type.builtin_name == "bool" and len(classes) == 2 and "true" not in lowered:
        spellings = dict(zip(("false", "true"), classes))
    rows = await source.session.scan(f"SELECT DISTINCT {text} AS value FROM {source.sql}")
    values = sorted(row["value"] for row in rows if row["value"] is not None)
    for value in values:
        if value not in spellings and lowered.count(value.lower()) == 1:
            spellings[value] = classes[lowered.index(value.lower())]
    if not (known := [value for value in values if value in spellings]):
        raise MadgpuError(
            f"column {quote(label.name)} has {some_of(values, 5) or 'no values'}, but the model's "
            f"classes are {some_of(classes, 5)}; use those names, or their positions from 0",
            errors.BAD_DATA,
        )
    if changed := [value for value in known if spellings[value] != value]:
        meanings = ", ".join(f"{value} is {quote(spellings[value])}" for value in changed[:5])
        source.session.notice(f"in column {quote(label.name)}, {meanings}")
    cases = " ".join(f"WHEN {literal(v)} THEN {literal(spellings[v])}" for v in known)
    return f"CASE {text} {cases} ELSE {text} END"


async def as_keras_job(job: PretrainedJob) -> ModelJob:
    model, session = job.stored.model, job.cluster.session
    if model.embeds or model.multi_label:
        does = "gives embeddings" if model.embeds else "can give a row several classes"
        raise MadgpuError(
            f"model {job.stored.table.sql} {does}, so madgpu cannot measure it against a label; "
            f"store its answers with {'embed' if model.embeds else 'predict'}, and compare in SQL",
            errors.WRONG_OBJECT,
        )
    weights = [job.source.named(job.options["weight"])] if "weight" in job.options else []
    read, label = _columns(job, weights)
    if not await job.source.count_up_to(1):
        raise MadgpuError(f"{job.source.table.sql} has no rows", errors.BAD_DATA)
    if not model.classes and not label.type.is_numeric:
        raise MadgpuError(
            f"the model gives a number, but column {quote(label.name)} has the type "
            f'{label.declared}; choose another with the option "label"',
            errors.WRONG_TYPE,
        )
    kept = label
    if model.classes:
        kept = label.derived(await _as_class(job.source, label, model.classes), TEXT)
        kept = replace(kept, declared="text")
    name = f"pg_temp.madgpu_outputs_{secrets.token_hex(8)}"
    copied = [kept, *weights]
    listed = "".join(f"{quote(each.name)} {each.declared}, " for each in copied)
    await session.change(
        f"CREATE TABLE {name} ({listed}{_OUTPUTS} real[]) ON COMMIT DROP{job.cluster.distribution}"
    )
    await session.new_snapshot()
    await replace(job, options={**job.options, "append": True}).write(
        name, read, copied, [(_OUTPUTS, "real[]")], "logarithms" if model.classes else "array"
    )
    await session.new_snapshot()
    outputs = await Source.of(session, await catalog.existing(session, name, "source"))
    stored = Stored(
        session, job.stored.table, pieces=0, checksum=0, model=_passing_on(model, label.name)
    )
    options = {"nulls": "skip", **job.options, "device": "cpu", "label": label.name}
    return ModelJob(job.cluster, stored, replace(outputs, table=job.source.table), options)
