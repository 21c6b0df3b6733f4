"""The SQL functions and views that show the descriptions of stored models."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import parse_name, quote
from madgpu.db.api.results import timestamp
from madgpu.db.coordinator.store import model_table
from madgpu.db.runtime.call import storable
from madgpu.db.runtime.session import Row, Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.model.description import Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.pretrained.description import Pretrained


async def _model(session: Session, name: str | None) -> Model | Pretrained:
    return (await model_table.read_any(session, await model_table.lock_model(session, name))).model


async def _records(session: Session, name: str | None, field: str) -> list[Row]:
    """A pretrained model was not trained here, so it has no records of that."""
    model = await _model(session, name)
    return list(getattr(model, field)) if isinstance(model, Model) else []


async def history(session: Session, model: str | None) -> list[Row]:
    return await _records(session, model, "history")


async def devices_used(session: Session, model: str | None) -> list[Row]:
    return await _records(session, model, "devices")


async def trials(session: Session, model: str | None) -> list[Row]:
    return await _records(session, model, "trials")


async def trial_history(session: Session, model: str | None) -> list[Row]:
    return [
        {**record, "trial": each["trial"]}
        for each in await trials(session, model)
        for record in each.get("history", ())
    ]


def _pretrained_inputs(model: Pretrained) -> list[Row]:
    kind, encoding, reader = "text", "text", "tokenizer"
    if model.reads_pictures:
        kind, encoding, reader = "bytea", "image", "image processor"
    detail = f"read by the model's own {reader}"
    if model.prompts:
        detail += f", with the prompts {json.dumps(model.prompts, ensure_ascii=False)}"
    return [
        {"feature": name, "type": kind, "encoding": encoding, "detail": detail}
        for name in model.inputs
    ]


def _explained(encoder: Encoder, leaks: list[str]) -> str:
    text = encoder.describe() + ("; a flag marks a missing value" if encoder.flag else "")
    if encoder.notation:
        text += f"; written like {encoder.notation}"
    if encoder.name in leaks:
        text += "; it gives the label away"
    path = json.dumps(".".join(encoder.path), ensure_ascii=False)
    return f"{path} ({text})" if encoder.path else text


async def features(session: Session, model: str | None) -> list[Row]:
    stored = await _model(session, model)
    if isinstance(stored, Pretrained):
        return _pretrained_inputs(stored)
    used = [
        {
            "feature": name,
            "type": own[0].declared or own[0].family,
            "encoding": own[0].choice if own[0].key is None else "keys",
            "detail": ", ".join(_explained(each, stored.leaks) for each in own),
        }
        for name, own in stored.encoding.by_column().items()
    ]
    return [*used, *({**each, "encoding": "left out"} for each in stored.left_out)]


def _kept_epoch(model: Model) -> Row:
    """Returns the number and the validation scores of the epoch whose weights were kept.

    The result is empty for a model that was imported, or stored by release 0.1.0.
    """
    epoch = model.best_epoch
    if type(epoch) is not int or not 0 < epoch <= len(model.history):
        return {}
    record = dict(model.history[epoch - 1])

    def number(value: Any) -> float | None:
        return float(value) if value is not None and math.isfinite(value) else None

    metrics = record.get("val_metrics")
    return {
        "best_epoch": epoch,
        "val_loss": number(record.get("val_loss")),
        "val_metrics": None
        if metrics is None
        else {_text(k): number(v) for k, v in dict(metrics).items()},
    }


def _text(value: object) -> str | None:
    """Turns any value into text that the database can store.

    Anyone can make a model's table readable by all, so no value in such a table may break the view
    of models for other users.
    """
    return None if value is None else storable(str(value))


def _validation_by(model: Model) -> str | None:
    by = model.validation_by if isinstance(model.holdout, dict) else None
    if isinstance(by, dict):
        return json.dumps({_text(k): _text(name) for k, name in by.items()}, ensure_ascii=False)
    return '"random"' if by else None


def _pretrained_summary(model: Pretrained) -> Row:
    return {
        "task": model.task,
        "label": None if model.embeds else "label",
        "features": model.inputs,
        "classes": model.classes or None,
        "epochs": 0,
        "created_at": timestamp(model.created_at),
        "tag": _text(model.tag),
        "source": f"{model.origin}@{model.revision}",
        "packages": [],
    }


def _summary(model: Model | Pretrained) -> Row:
    if isinstance(model, Pretrained):
        return _pretrained_summary(model)
    labels = [label.name for label in model.encoding.labels]
    first = model.encoding.labels[0]
    classes = first.classes if len(labels) == 1 and first.has_classes else None
    return {
        "task": model.task,
        "label": _text(", ".join(n if parse_name(n) == n else quote(n) for n in labels))
        if len(labels) > 1
        else _text(labels[0]),
        "features": list(map(_text, model.encoding.by_column())),
        "classes": classes and [_text(value) for value in classes],
        "epochs": len(model.history),
        "created_at": timestamp(model.created_at),
        "tag": _text(model.tag),
        "source": _text(model.source),
        "packages": model.packages,
        "validation_by": _validation_by(model),
        "trained_at": None if model.trained_at is None else timestamp(model.trained_at),
        **_kept_epoch(model),
    }


async def models(session: Session) -> list[Row]:
    rows = []
    for table in await model_table.model_tables(session):
        row: Row = {"model": await model_table.display_name(session, table)}
        try:
            # A damaged model, or one in a newer format, is listed by its name alone.
            with contextlib.suppress(MadgpuError, ArithmeticError, OSError, TypeError, ValueError):
                stored = await model_table.read_any(session, table, guarded=True)
                row.update(_summary(stored.model))
        except DatabaseError as error:
            if error.sqlstate != errors.UNDEFINED_TABLE:
                raise
        else:
            rows.append(row)
    return rows
