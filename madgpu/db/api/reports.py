"""What the stored models say about themselves."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from madgpu.db.coordinator import store
from madgpu.db.coordinator.jobs import timestamp
from madgpu.db.coordinator.store import Stored
from madgpu.db.runtime.names import parse_name, quote
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import MadgpuError

_JSON_COLUMNS = ("metrics", "val_metrics", "params", "placements")
_TIME_COLUMNS = ("started_at", "finished_at")


def as_row(record: Row) -> Row:
    def column(name: str, value: Any) -> Any:
        if value is None:
            return None
        if name in _JSON_COLUMNS:
            return json.dumps(value, ensure_ascii=False)
        return timestamp(value) if name in _TIME_COLUMNS else value

    return {name: column(name, value) for name, value in record.items()}


def history(session: Session, name: str | None) -> list[Row]:
    return [as_row(epoch) for epoch in Stored.named(session, name).model.history]


def devices_used(session: Session, name: str | None) -> list[Row]:
    return Stored.named(session, name).model.devices


def trials(session: Session, name: str | None) -> list[Row]:
    return [as_row(trial) for trial in Stored.named(session, name).model.trials]


def _text(value: object) -> str | None:
    """Anyone can offer a table to all, so no value in one may break the view for its readers."""
    return None if value is None else str(value).replace("\0", "").encode(errors="replace").decode()


def _summary(stored: Stored) -> Row:
    model = stored.model
    labels = [label.name for label in model.encoding.labels]
    classes = model.encoding.labels[0].values if len(labels) == 1 else None
    return {
        "task": model.task,
        "label": _text(", ".join(n if parse_name(n) == n else quote(n) for n in labels))
        if len(labels) > 1
        else _text(labels[0]),
        "features": [_text(feature.name) for feature in model.encoding.features],
        "classes": classes and [_text(value) for value in classes],
        "epochs": len(model.history),
        "created_at": timestamp(model.created_at),
        "tag": _text(model.tag),
    }


def models(session: Session) -> list[Row]:
    rows = []
    for table in store.model_tables(session):
        # A damaged model, or one in a newer format, is listed by its name alone.
        row: Row = dict.fromkeys(
            ["task", "label", "features", "classes", "epochs", "created_at", "tag"]
        )
        with contextlib.suppress(MadgpuError, ArithmeticError, OSError, TypeError, ValueError):
            row = _summary(Stored.read(session, table))
        rows.append({"model": store.display_name(session, table), **row})
    return rows
