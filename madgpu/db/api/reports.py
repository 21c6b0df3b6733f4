"""What the stored models say about themselves."""

from __future__ import annotations

import contextlib

from madgpu import errors
from madgpu.db.api.results import timestamp
from madgpu.db.coordinator import store
from madgpu.db.coordinator.store import Stored
from madgpu.db.runtime.call import storable
from madgpu.db.runtime.session import Row, Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.errors import MadgpuError
from madgpu.model.encoders.categories import Categories
from madgpu.model.names import parse_name, quote


async def history(session: Session, model: str | None) -> list[Row]:
    return (await Stored.named(session, model)).model.history


async def devices_used(session: Session, model: str | None) -> list[Row]:
    return (await Stored.named(session, model)).model.devices


async def trials(session: Session, model: str | None) -> list[Row]:
    return (await Stored.named(session, model)).model.trials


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
        "features": [_text(feature.name) for feature in model.encoding.features],
        "classes": classes and [_text(value) for value in classes],
        "epochs": len(model.history),
        "created_at": timestamp(model.created_at),
        "tag": _text(model.tag),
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
