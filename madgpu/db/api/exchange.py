"""madgpu.export_model, madgpu.export_onnx, madgpu.import_model and madgpu.import_madlib_model."""

from __future__ import annotations

import math

from madgpu.common import errors, limits, sql_names
from madgpu.common.columns import Column, Type
from madgpu.common.errors import MadgpuError
from madgpu.common.options import choice, parse_options
from madgpu.db.coordinator.jobs.transfers import in_pieces
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.keras_jobs import cpu_worker
from madgpu.db.coordinator.sources.madlib import Summary
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store.model_table import Slot, Stored, display_name
from madgpu.db.expressions import input_types
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.model.architecture.network import input_shapes, parse_architecture
from madgpu.model.assembly import assembler, pairing
from madgpu.model.compile.params import parse_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories, categories_among
from madgpu.model.encoders.conventions import OF_MADLIB
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoding import Encoding
from madgpu.model.exchange import column_inputs, importing
from madgpu.model.exchange.file_metadata import noted_features, notes_for
from madgpu.model.training.training_options import IMPORT_MADLIB_RULES, IMPORT_RULES
from madgpu.protocol.replies import Piece
from madgpu.protocol.requests import WorkerRequest
from madgpu.worker.workloads.keras.messages.exchange import (
    Export,
    ExportOnnx,
    ExportOnnxOfColumns,
    Imported,
    ImportKeras,
    ImportMadlib,
)
from madgpu.worker.workloads.keras.messages.training import Build

# If a column's mean is more than this many standard deviations from zero, rounding to float32 moves
# a value by about a thousandth of a standard deviation or more.
_LARGEST_OFFSET = 2**14
# An input's axis of unspecified length is given this length while a file is written. It is long
# enough for convolutions.
_SOME_LENGTH = 32


def _check_file_size(size: int) -> None:
    if size > limits.KERAS_FILE_BYTES:
        raise MadgpuError(
            f"a model's file may have {limits.KERAS_FILE_BYTES // 2**20} MB, and this one has "
            f"{size // 2**20} MB; pg_dump moves a model of any size between databases",
            errors.LIMIT_EXCEEDED,
        )


async def _written(session: Session, stored: Stored, request: WorkerRequest[Piece]) -> bytes:
    async with cpu_worker(session, await display_name(session, stored.table)) as (group, worker):
        build = Build(stored.model.recipe())
        built = await group.ask_one(worker, build, stored.state(weights_only=True))
        stored.require_weights_for(built)
        first = await group.ask_one(worker, request)
        return b"".join([piece async for piece in group.download(worker, first)])


async def _to_export(session: Session, model: str | None) -> Stored:
    stored = await Stored.named(session, model)
    _check_file_size(stored.model.weights_bytes)
    return stored


async def _export(session: Session, stored: Stored, kind: type[Export | ExportOnnx]) -> bytes:
    notes = notes_for(stored.model.encoding)
    _explain_differences(session, stored.model)
    has_met_no_table = any(each.shape is None for each in stored.model.encoding.features)
    request = kind(notes, stored.model.architecture if has_met_no_table else None)
    _stand_in_for_unknown_features(stored.model)
    return await _written(session, stored, request)


async def _export_with_encoders(session: Session, stored: Stored) -> bytes:
    encoding = stored.model.encoding
    column_inputs.take_shapes_from(stored.model.architecture, encoding)
    types = column_inputs.types_of(await input_types.of_training(session, encoding))
    # This refuses a column before a worker is started.
    column_inputs.inputs_for(encoding, types)
    for text in column_inputs.notices_for(encoding):
        session.notice(text)
    return await _written(session, stored, ExportOnnxOfColumns(notes_for(encoding), types))


async def export_model(session: Session, model: str | None) -> bytes:
    return await _export(session, await _to_export(session, model), Export)


async def export_onnx(session: Session, model: str | None, options: str | None = None) -> bytes:
    chosen = parse_options(options, {"inputs": choice("tensors", "columns")})
    stored = await _to_export(session, model)
    if chosen.get("inputs") == "columns":
        return await _export_with_encoders(session, stored)
    return await _export(session, stored, ExportOnnx)


def _explain_differences(session: Session, model: Model) -> None:
    """Tells the user how the exported file's inputs and answers will differ from predict's."""
    labels = model.encoding.labels
    for each in model.encoding.columns(labelled=True):
        offsets = zip(*each.scaling) if each.scaling and not each.rounded else ()
        if any(abs(mean) > _LARGEST_OFFSET * divisor > 0 for mean, divisor in offsets):
            session.warning(
                f"the file will not agree with predict: it computes in float32, which cannot hold "
                f'the digits in which column "{each.name}" varies; subtract a constant from that '
                "column in a view, and train on the view"
            )
    if encoded := [
        each.name for each in model.encoding.features if each.learns and each.choice != "image"
    ]:
        session.notice(
            f"the file takes {sql_names.some_of(encoded)} encoded, as its member madgpu.json "
            'describes; see docs/tables.md, or use export_onnx with {"inputs": "columns"}'
        )
    heads = pairing.heads_of(model.architecture, len(labels))
    for label, head, loss in zip(labels, heads, model.compile["loss"]):
        if pairing.puts_out_scores(head, loss):
            session.notice(
                f'the file puts out scores for label "{label.name}"; predict turns them into '
                "probabilities with a sigmoid or, for several classes, a softmax"
            )


def _stand_in_for_unknown_features(model: Model) -> None:
    """Gives a placeholder shape to features whose shape is not known yet.

    An imported model's features get their shapes from a table, and an export reads no table.
    """
    encoding = model.encoding
    groups = encoding.features_by_input(model.architecture)
    for group, declared in zip(groups, input_shapes(model.architecture) or []):
        if unknown := next((each for each in group if each.shape is None), None):
            # One feature takes the place of all the features that share this input.
            unknown.shape = [axis or _SOME_LENGTH for axis in declared]
            others = {each.name for each in group} - {unknown.name}
            encoding.features = [each for each in encoding.features if each.name not in others]


def _listed(text: str | None, what: str) -> list[str]:
    listed = [
        sql_names.parse_name(part) or part.strip() for part in sql_names.split(text or "", ",")
    ]
    if not all(listed) or len(set(listed)) < len(listed):
        raise MadgpuError(f"{what} must list distinct column names, with commas between them")
    return listed


async def _as_the_type_writes(session: Session, label: Categories, kind: Type) -> None:
    """Respells each class as a column of the label's type would give it.

    It is an error if a class cannot be cast to that type.
    """
    text = label.sql(Column("class", kind, ""))
    cast = f"given::{sql_names.quote(kind.schema, kind.name)}"
    try:
        rows = await session.rows(
            f"SELECT {text} AS class FROM (SELECT {cast}, n FROM unnest($1::text[])"
            " WITH ORDINALITY AS t(given, n)) AS s(class, n) ORDER BY n",
            label.values,
            guarded=True,
        )
    except DatabaseError as error:
        raise MadgpuError(
            f"the classes do not suit label_type ({error}); correct one of them"
        ) from None
    label.values = [row["class"] for row in rows]
    importing.require_distinct(label.values)


async def _store(group: WorkerGroup, worker: int, slot: Slot, model: Model, reply: Imported) -> str:
    model.weights_bytes = reply.size
    await slot.write(model, group.download(worker, reply))
    return slot.name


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
    async with cpu_worker(session, slot.name) as (group, worker):
        reply = await group.ask_one(worker, ImportKeras(), in_pieces(keras_file))
        architecture = reply.architecture
        for text in assembler.explain_ends(architecture, feature_names, label_names):
            session.notice(text)
        for text in reply.dropped:
            session.notice(f"not kept from the file: {text}")
        label_names = [label_names[i] for i in assembler.label_order(architecture, label_names)]
        compiled = importing.compile_params(reply.compile, architecture, label_names)
        noted = importing.noted(reply.notes, "labels", "classes", len(label_names))
        labels = importing.labels_for(
            label_names,
            [classes] if classes else noted,
            kind,
            architecture,
            compiled,
            reply.output_shapes,
        )
        if kind:
            for each in categories_among(labels):
                await _as_the_type_writes(session, each, kind)
        divisor = [chosen["scale"]] if "scale" in chosen else None
        categories = importing.noted(reply.notes, "features", "categories", len(feature_names))
        inputs: list[Encoder] = noted_features(reply.notes, feature_names) or [
            Categories(each, [], values=values) if values else Numbers(each, divisor=divisor)
            for each, values in zip(feature_names, categories)
        ]
        imported = Model(Encoding(inputs, labels), architecture, compiled, tag=chosen.get("tag"))
        imported.fixed = {"scale": chosen.get("scale", "none")}
        imported.fixed.update({k: chosen[k] for k in ("encode", "image_size") if k in chosen})
        if "image_size" in chosen:
            importing.size_pictures(imported, chosen["image_size"])
        importing.encode_as(imported, chosen.get("encode", {}))
        importing.reconcile(imported, reply.output_shapes, session.notice)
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
    given = parse_compile_params(summary.compile_params)
    compiled = importing.compile_params(given, architecture, summary.labels)
    if compiled["loss"] is None or not math.isfinite(summary.normalizing_constant):
        raise MadgpuError(f"the summary of {table.sql} has no loss, or no normalizing constant")
    slot = await Slot.claim(session, model, chosen.get("replace", False))
    async with cpu_worker(session, slot.name) as (group, worker):
        reply = await group.ask_one(worker, ImportMadlib(architecture), in_pieces(weights))
        described = summary.labels, summary.classes, summary.label_types, reply.output_shapes
        divisor = [summary.normalizing_constant]
        encoding = Encoding(
            [Numbers(each, divisor=divisor) for each in summary.features],
            list(map(importing.label_for, *described, compiled["loss"])),
            OF_MADLIB,
        )
        imported = Model(encoding, architecture, compiled, tag=chosen.get("tag"))
        imported.fixed = {"scale": summary.normalizing_constant}
        importing.reconcile(imported, reply.output_shapes, session.notice)
        return await _store(group, worker, slot, imported, reply)
