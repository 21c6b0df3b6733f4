"""madgpu.export_model, madgpu.import_model and madgpu.import_madlib_model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from madgpu import errors
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.madlib import Summary
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.store import Slot, Stored, display_name
from madgpu.db.coordinator.worker_group import WorkerGroup, running_job
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.model import defaults, limits, names
from madgpu.model.architecture.network import input_shapes, parse_architecture
from madgpu.model.compile.params import loss_family, parse_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.encoding import Encoding, Feature, Label
from madgpu.model.options import parse_options
from madgpu.model.training_options import IMPORT_MADLIB_RULES, IMPORT_RULES
from madgpu.placement.options import Placement
from madgpu.protocol import PIECE_BYTES, requests
from madgpu.protocol.replies import Imported


@contextlib.asynccontextmanager
async def _cpu_worker(session: Session, model: str) -> AsyncIterator[tuple[WorkerGroup, int]]:
    cluster = await cluster_for(session)
    first, *others = (segment.content for segment in cluster.segments)
    async with running_job(cluster, Placement(device="cpu"), model, threads="either") as group:
        await group.start(idle=others)
        yield group, first


async def _pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]


def _check_file_size(size: int) -> None:
    if size > limits.KERAS_FILE_BYTES:
        raise MadgpuError(
            f"a Keras file may have {limits.KERAS_FILE_BYTES // 2**20} MB, and this one has "
            f"{size // 2**20} MB; pg_dump moves a model of any size between databases",
            errors.LIMIT_EXCEEDED,
        )


async def export_model(session: Session, model: str | None) -> bytes:
    stored = await Stored.named(session, model)
    _check_file_size(stored.model.weights_bytes)
    encoding = stored.model.encoding
    notes = {
        "features": [{"name": f.name, "categories": f.values} for f in encoding.features],
        "labels": [{"name": f.name, "classes": f.values} for f in encoding.labels],
    }
    _stand_in_for_unknown_features(stored.model)
    async with _cpu_worker(session, await display_name(session, stored.table)) as (group, worker):
        build = requests.Build(stored.model.recipe())
        await group.ask_one(worker, build, stored.state(weights_only=True))
        first = await group.ask_one(worker, requests.Export(notes))
        return b"".join([piece async for piece in group.download(worker, first)])


def _stand_in_for_unknown_features(model: Model) -> None:
    """An imported model's features get their shapes from a table, and here there is none."""
    encoding = model.encoding
    if any(feature.shape is None for feature in encoding.features):
        divisor = next(f.divisor for f in encoding.features if f.shape is None)
        encoding.features = [
            Feature(f"input {number}", [axis or 1 for axis in shape], divisor=divisor)
            for number, shape in enumerate(input_shapes(model.architecture) or [])
        ]


def _listed(text: str | None, what: str) -> list[str]:
    listed = [names.parse_name(part) or part.strip() for part in names.split(text or "", ",")]
    if not all(listed) or len(set(listed)) < len(listed):
        raise MadgpuError(f"{what} must list distinct column names, with commas between them")
    return listed


def _noted(notes: Any, kind: str, key: str, count: int) -> list[list[str | None] | None]:
    """What a file that madgpu exported says about its categories or classes."""
    with contextlib.suppress(KeyError, TypeError):
        noted = [
            each[key] and [v if v is None else str(v) for v in each[key]] for each in notes[kind]
        ]
        if len(noted) == count:
            return noted
    return [None] * count


async def _store(group: WorkerGroup, worker: int, slot: Slot, model: Model, reply: Imported) -> str:
    encoding = model.encoding
    for shared in {f.name for f in encoding.features} & {f.name for f in encoding.labels}:
        raise MadgpuError(f'"{shared}" is the label; leave it out of features')
    encoding.features_by_input(len(input_shapes(model.architecture) or []))
    for label, shape, loss in zip(encoding.labels, reply.output_shapes, model.compile["loss"]):
        defaults.check_output(label, [axis or 1 for axis in shape], loss_family(loss))
    model.weights_bytes = reply.size
    await slot.write(model, group.download(worker, reply))
    return slot.name


def _label_for(
    name: str, classes: list[str | None] | None, kind: catalog.Type | None, shape: list[int | None]
) -> Label:
    if classes is None:
        array = [axis or 1 for axis in shape] if shape != [1] else []
        return Label(name, array, None, "pg_catalog", "_float4" if array else "float4")
    if len(classes) > limits.CLASSES:
        raise MadgpuError(f"a label may have {limits.CLASSES} classes", errors.LIMIT_EXCEEDED)
    named = [each for each in classes if each is not None]
    if len(set(named)) < len(named):
        raise MadgpuError("classes lists a class twice; give each output's class once, in order")
    return Label(name, [], classes, *((kind.schema, kind.name) if kind else ()))


async def import_model(
    session: Session,
    keras_file: bytes | None = None,
    *,
    model: str | None,
    features: str | None,
    label: str | None,
    classes: list[str | None] | None,
    options: str | None,
) -> str:
    chosen = parse_options(options, IMPORT_RULES)
    feature_names, label_names = _listed(features, "features"), _listed(label, "label")
    if not keras_file:
        raise MadgpuError("keras_file must be the bytes of a .keras file, not NULL or empty")
    _check_file_size(len(keras_file))
    if classes is not None and (len(label_names) > 1 or list in map(type, classes)):
        raise MadgpuError("classes is one flat list, for a model with one output")
    kind = None
    if "label_type" in chosen:
        kind = await catalog.type_called(session, chosen["label_type"])
    slot = await Slot.claim(session, model, chosen.get("replace", False))
    async with _cpu_worker(session, slot.name) as (group, worker):
        reply = await group.ask_one(worker, requests.ImportKeras(), _pieces(keras_file))
        compiled = reply.compile or parse_compile_params(None)
        count = len(label_names)
        heads = defaults.heads_of(reply.architecture, count)
        given = defaults.losses_by_output(compiled, count)
        noted = [classes] if classes else _noted(reply.notes, "labels", "classes", count)
        labels, losses = [], []
        for index, (label_name, shape) in enumerate(zip(label_names, reply.output_shapes)):
            values, label_kind = noted[index], kind
            classifies = heads[index][1] in ("softmax", "sigmoid")
            if given:
                classifies = loss_family(given[index]) != "regression"
            if values is None and classifies and len(shape) == 1:
                values = [str(number) for number in range(max(2, shape[0] or 0))]
                label_kind = kind or await catalog.type_called(session, "integer")
            labels.append(_label_for(label_name, values, label_kind, shape))
            regression = not classifies and values is None
            head = (shape[-1], heads[index][1])
            fits = given and (loss_family(given[index]) == "regression") == regression
            losses.append(
                given[index]
                if given and fits
                else defaults.default_loss(labels[-1], regression, head)
            )
        divisor = [chosen["scale"]] if "scale" in chosen else None
        categories = _noted(reply.notes, "features", "categories", len(feature_names))
        inputs = [
            Feature(each, [], values) if values else Feature(each, divisor=divisor)
            for each, values in zip(feature_names, categories)
        ]
        imported = Model(
            Encoding(inputs, labels),
            reply.architecture,
            {**compiled, "loss": losses},
            fixed={"scale": chosen.get("scale", "none")},
            tag=chosen.get("tag"),
        )
        return await _store(group, worker, slot, imported, reply)


async def _madlib_row(session: Session, table: catalog.Table) -> tuple[bytes, Json]:
    source = await Source.of(session, table)
    if source.column("model_weights").type.name != "bytea" or "model_arch" not in source.columns:
        raise MadgpuError(f"{table.sql} is not a MADlib model table", errors.WRONG_OBJECT)
    rows = await session.scan(f"SELECT model_arch::text FROM {table.sql} LIMIT 2")
    sql = f"SELECT model_weights::pg_catalog.bytea FROM {table.sql} LIMIT 1"
    weights = await session.blobs(sql, settings=session.callers_path()) if len(rows) == 1 else ()
    if not (weights and weights[0] and rows[0]["model_arch"]):
        raise MadgpuError(
            f"{table.sql} must hold exactly one model; of a table with several, copy one row, "
            "and the summary, into tables of their own"
        )
    return weights[0], parse_architecture(rows[0]["model_arch"])


async def import_madlib_model(
    session: Session, model: str | None, madlib_model: str | None, options: str | None
) -> str:
    chosen = parse_options(options, IMPORT_MADLIB_RULES)
    table = await catalog.existing(session, madlib_model, "madlib_model")
    weights, architecture = await _madlib_row(session, table)
    summary = await Summary.of(session, table)
    compiled = parse_compile_params(summary.compile_params)
    losses = defaults.losses_by_output(compiled, len(summary.labels))
    if losses is None or not math.isfinite(summary.normalizing_constant):
        raise MadgpuError(f"the summary of {table.sql} has no loss, or no normalizing constant")
    slot = await Slot.claim(session, model, chosen.get("replace", False))
    async with _cpu_worker(session, slot.name) as (group, worker):
        reply = await group.ask_one(worker, requests.ImportMadlib(architecture), _pieces(weights))
        defaults.heads_of(architecture, len(summary.labels))
        described = summary.labels, summary.classes, summary.label_types
        encoding = Encoding(
            [Feature(each, divisor=[summary.normalizing_constant]) for each in summary.features],
            list(map(_label_for, *described, reply.output_shapes)),
        )
        fixed = {"scale": summary.normalizing_constant}
        compiled["loss"] = losses
        imported = Model(encoding, architecture, compiled, fixed=fixed, tag=chosen.get("tag"))
        return await _store(group, worker, slot, imported, reply)
