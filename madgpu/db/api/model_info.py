"""What the stored models say about themselves."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

from madgpu import errors
from madgpu.db.api.results import timestamp
from madgpu.db.coordinator import store
from madgpu.db.coordinator.store import Stored
from madgpu.db.runtime.call import storable
from madgpu.db.runtime.session import Row, Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.errors import MadgpuError
from madgpu.model.description import Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.names import parse_name, quote


async def history(session: Session, model: str | None) -> list[Row]:
    return (await Stored.named(session, model)).model.history


async def devices_used(session: Session, model: str | None) -> list[Row]:
    return (await Stored.named(session, model)).model.devices


async def trials(session: Session, model: str | None) -> list[Row]:
    return (await Stored.named(session, model)).model.trials


async def trial_history(session: Session, model: str | None) -> list[Row]:
    trials = (await Stored.named(session, model)).model.trials
    return [
        {**record, "trial": each["trial"]} for each in trials for record in each.get("history", ())
    ]


def _explained(encoder: Encoder, leaks: list[str]) -> str:
    text = encoder.describe() + "; a flag marks a missing value" * encoder.flag
    text += "; it gives the label away" * (encoder.name in leaks)
    return (
        text if encoder.key is None else f"{json.dumps(encoder.key, ensure_ascii=False)} ({text})"
    )


async def features(session: Session, model: str | None) -> list[Row]:
    stored = (await Stored.named(session, model)).model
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
    """Nothing for a model that was imported, or stored by release 0.1.0."""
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
    """Anyone can offer a table to all, so no value in one may break the view for its readers."""
    return None if value is None else storable(str(value))


def _summary(stored: Stored) -> Row:
    model = stored.model
    labels = [label.name for label in model.encoding.labels]
    first = model.encoding.labels[0]
    classes = first.values if len(labels) == 1 and isinstance(first, Categories) else None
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
        **_kept_epoch(model),
    }


async def models(session: Session) -> list[Row]:
    rows = []
    for table in await store.model_tables(session):
        row: Row = {"model": await store.display_name(session, table)}
        try:
            # A damaged model, or one in a newer format, is listed by its name alone.
            with contextlib.suppress(MadgpuError, ArithmeticError, OSError, TypeError, ValueError):
                row.update(_summary(await Stored.read(session, table, guarded=True)))
        except DatabaseError as error:
            if error.sqlstate != errors.UNDEFINED_TABLE:
                raise
        else:
            rows.append(row)
    return rows
