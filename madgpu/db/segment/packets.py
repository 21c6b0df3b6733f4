"""Both ends of a motion that carries weights from one worker to another."""

from __future__ import annotations

import json

from madgpu import errors, protocol
from madgpu.db.runtime.session import Session
from madgpu.db.segment import dispatch
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.errors import MadgpuError
from madgpu.host import workers
from madgpu.protocol import requests
from madgpu.protocol.replies import Outbox, Parcel
from madgpu.protocol.typed import Answer, Request, parse


async def _ask(session: Session, secret: str, request: Request[Answer]) -> Answer:
    worker = session.process.content
    address = (await Owner.of(session, secret)).address(worker)
    with blaming(worker):
        return await workers.ask(address, request, session.pause)


async def fill_outbox(session: Session, envelope: str) -> str:
    """Serves a request, and gives the parcels that its reply lists, as JSON."""
    reply = await dispatch.serve(session, envelope, b"")
    return json.dumps(parse(protocol.decode(reply), Outbox).parcels if reply else [])


async def take(session: Session, secret: str, parcel_json: str) -> bytes:
    parcel = Parcel(*json.loads(parcel_json))
    piece = await _ask(session, secret, requests.Get(parcel.start, parcel.buffer, parcel.length))
    deliver = requests.Deliver(parcel.to, parcel.into, parcel.size, parcel.at, piece.payload)
    return protocol.encode(deliver.to_message())


async def deliver(session: Session, secret: str, data: bytes) -> None:
    request = parse(protocol.decode(data), requests.Deliver)
    if request.to != session.process.content:
        raise MadgpuError(
            f"the query plan sent segment {request.to}'s weights to segment "
            f"{session.process.content}; reset the planner's settings",
            errors.NOT_SUPPORTED,
        )
    await _ask(session, secret, request)
