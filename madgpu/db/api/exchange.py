"""madgpu.export_model, madgpu.import_model and madgpu.import_madlib_model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from madgpu import errors
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.madlib import Summary
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.store import Slot, Stored, display_name
from madgpu.db.coordinator.worker_group import Crew, running_job
from madgpu.db.runtime import catalog, names
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.model import defaults, limits
from madgpu.model.architecture.network import input_shapes, parse_architecture
from madgpu.model.compile.params import loss_family, parse_compile_params
from madgpu.model.description import Json, Model
from madgpu.model.encoders.encoding import Encoding, Feature, Label
from madgpu.model.options import parse_options
from madgpu.model.training_options import IMPORT_MADLIB_RULES, IMPORT_RULES
from madgpu.placement.options import Placement
from madgpu.protocol import PIECE_BYTES, Message


@contextlib.contextmanager
def _cpu_worker(session: Session, model: str) -> Iterator[tuple[Crew, int]]:
    cluster = cluster_for(session)
    first, *others = (segment.content for segment in cluster.segments)
    with running_job(cluster, Placement(device="cpu"), model, threads="either") as crew:
        crew.start(idle=others)
        yield crew, first


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


def _check_file_size(size: int) -> None:
    if size > limits.KERAS_FILE_BYTES:
        raise MadgpuError(
            f"a Keras file may have {limits.KERAS_FILE_BYTES // 2**20} MB, and this one has "
            f"{size // 2**20} MB; pg_dump moves a model of any size between databases",
            errors.LIMIT_EXCEEDED,
        )


def export_model(session: Session, name: str | None) -> bytes:
    stored = Stored.named(session, name)
    model = stored.model
    _check_file_size(model.weights_bytes)
    notes = {
        "features": [{"name": f.name, "categories": f.values} for f in model.encoding.features],
        "labels": [{"name": f.name, "classes": f.values} for f in model.encoding.labels],
    }
    _stand_in_for_unknown_features(model)
    with _cpu_worker(session, display_name(session, stored.table)) as (crew, worker):
        crew.ask_one(worker, "build", stored.state(weights_only=True), recipe=model.recipe())
        return b"".join(crew.download(worker, crew.ask_one(worker, "export", notes=notes)))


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


def _store(crew: Crew, worker: int, slot: Slot, model: Model, reply: Message) -> str:
    encoding = model.encoding
    for shared in {f.name for f in encoding.features} & {f.name for f in encoding.labels}:
        raise MadgpuError(f'"{shared}" is the label; leave it out of features')
    encoding.features_by_input(len(input_shapes(model.architecture) or []))
    for label, shape, loss in zip(
        encoding.labels, reply.header["output_shapes"], model.compile["loss"]
    ):
        defaults.check_output(label, [axis or 1 for axis in shape], loss_family(loss))
    model.weights_bytes = reply.header["size"]
    slot.write(model, crew.download(worker, reply))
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


def import_model(
    session: Session,
    name: str | None,
    keras_file: bytes | None,
    features: str | None,
    label: str | None,
    classes: list[str | None] | None,
    options_json: str | None,
) -> str:
    options = parse_options(options_json, IMPORT_RULES)
    feature_names, label_names = _listed(features, "features"), _listed(label, "label")
    if not keras_file:
        raise MadgpuError("keras_file must be the bytes of a .keras file, not NULL or empty")
    _check_file_size(len(keras_file))
    if classes is not None and (len(label_names) > 1 or list in map(type, classes)):
        raise MadgpuError("classes is one flat list, for a model with one output")
    kind = catalog.type_called(session, options["label_type"]) if "label_type" in options else None
    slot = Slot(session, name, options.get("replace", False))
    with _cpu_worker(session, slot.name) as (crew, worker):
        reply = crew.ask_one(worker, "import_keras", _pieces(keras_file))
        found = reply.header
        compiled = found["compile"] or parse_compile_params(None)
        count = len(label_names)
        heads = defaults.heads_of(found["architecture"], count)
        given = defaults.losses_by_output(compiled, count)
        noted = [classes] if classes else _noted(found["notes"], "labels", "classes", count)
        labels, losses = [], []
        for index, (label_name, shape) in enumerate(zip(label_names, found["output_shapes"])):
            values, label_kind = noted[index], kind
            classifies = heads[index][1] in ("softmax", "sigmoid")
            if given:
                classifies = loss_family(given[index]) != "regression"
            if values is None and classifies and len(shape) == 1:
                values = [str(number) for number in range(max(2, shape[0]))]
                label_kind = kind or catalog.type_called(session, "integer")
            labels.append(_label_for(label_name, values, label_kind, shape))
            regression = not classifies and values is None
            head = (shape[-1], heads[index][1])
            fits = given and (loss_family(given[index]) == "regression") == regression
            losses.append(
                given[index]
                if given and fits
                else defaults.default_loss(labels[-1], regression, head)
            )
        divisor = [options["scale"]] if "scale" in options else None
        categories = _noted(found["notes"], "features", "categories", len(feature_names))
        inputs = [
            Feature(each, [], values) if values else Feature(each, divisor=divisor)
            for each, values in zip(feature_names, categories)
        ]
        model = Model(
            Encoding(inputs, labels),
            found["architecture"],
            {**compiled, "loss": losses},
            fixed={"scale": options.get("scale", "none")},
            tag=options.get("tag"),
        )
        return _store(crew, worker, slot, model, reply)


def _madlib_row(session: Session, table: catalog.Table) -> tuple[bytes, Json]:
    source = Source.of(session, table)
    if source.column("model_weights").type.name != "bytea" or "model_arch" not in source.columns:
        raise MadgpuError(f"{table.sql} is not a MADlib model table", errors.WRONG_OBJECT)
    rows = session.scan(f"SELECT model_weights, model_arch::text FROM {table.sql} LIMIT 2")
    if len(rows) != 1 or not all(rows[0].values()):
        raise MadgpuError(
            f"{table.sql} must hold exactly one model; of a table with several, copy one row, "
            "and the summary, into tables of their own"
        )
    return rows[0]["model_weights"], parse_architecture(rows[0]["model_arch"])


def import_madlib_model(
    session: Session, name: str | None, madlib_name: str | None, options_json: str | None
) -> str:
    options = parse_options(options_json, IMPORT_MADLIB_RULES)
    table = catalog.existing(session, madlib_name, "madlib_model")
    weights, architecture = _madlib_row(session, table)
    summary = Summary.of(session, table)
    compiled = parse_compile_params(summary.compile_params)
    losses = defaults.losses_by_output(compiled, len(summary.labels))
    if losses is None or not math.isfinite(summary.normalizing_constant):
        raise MadgpuError(f"the summary of {table.sql} has no loss, or no normalizing constant")
    slot = Slot(session, name, options.get("replace", False))
    with _cpu_worker(session, slot.name) as (crew, worker):
        reply = crew.ask_one(worker, "import_madlib", _pieces(weights), architecture=architecture)
        defaults.heads_of(architecture, len(summary.labels))
        described = summary.labels, summary.classes, summary.label_types
        encoding = Encoding(
            [Feature(each, divisor=[summary.normalizing_constant]) for each in summary.features],
            list(map(_label_for, *described, reply.header["output_shapes"])),
        )
        fixed = {"scale": summary.normalizing_constant}
        compiled["loss"] = losses
        model = Model(encoding, architecture, compiled, fixed=fixed, tag=options.get("tag"))
        return _store(crew, worker, slot, model, reply)
