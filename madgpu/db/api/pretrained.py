"""The two ends of an import of a pretrained model. Between them the client inserts its pieces."""

from __future__ import annotations

import json

from madgpu.common.options import load_json
from madgpu.db.coordinator.inference.pretrained_job import try_out
from madgpu.db.coordinator.store.model_table import FORMAT, Slot, StoredPretrained
from madgpu.db.runtime.session import Row, Session
from madgpu.model.pretrained.description import Pretrained


async def begin_import(session: Session, model: str | None, size: int, replace: bool) -> list[Row]:
    slot = await Slot.claim(session, model, replace)
    await slot.empty(size)
    return [{"table": slot.name, "format": FORMAT}]


async def end_import(
    session: Session, model: str | None, description: str, revision: str, pieces: int, checksum: int
) -> str:
    """Describes the model only once a worker has run it, so that no unusable model is stored."""
    slot = await Slot.claim(session, model, replace=True)
    described = Pretrained.from_json(load_json(description, "the description"))
    loaded = await try_out(
        session, StoredPretrained(session, slot.table, pieces, checksum, described)
    )
    described.size = loaded.size
    await slot.describe({"pretrained": described.to_json()}, revision, pieces, checksum)
    if described.prompts:
        session.notice(
            f"the model's prompts are {json.dumps(described.prompts, ensure_ascii=False)}"
        )
    return slot.name
