"""Both ends of a Greenplum motion that carries a buffer, in packets, to another host."""

from __future__ import annotations

import json

from madgpu import protocol
from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.runtime.session import Session
from madgpu.db.segment import dispatch
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.devices.host import workers
from madgpu.protocol import requests
from madgpu.protocol.replies import Outbox, Packet
from madgpu.protocol.typed import Answer, Request, parse


async def _ask(session: Session, secret: str, request: Request[Answer]) -> Answer:
    worker = session.process.content
    address = (await Owner.of(session, secret)).address(worker)
    with blaming(worker):
        return await workers.ask(address, request, session.pause)


async def fill_outbox(session: Session, envelope: str) -> str:
    """Serves a request, and gives the packets that its reply lists, as JSON."""
    reply = await dispatch.serve(session, envelope, b"")
    return json.dumps(parse(protocol.decode(reply), Outbox).packets if reply else [])


async def take(session: Session, secret: str, packet_json: str) -> bytes:
    packet = Packet(*json.loads(packet_json))
    piece = await _ask(session, secret, requests.Get(packet.start, packet.buffer, packet.length))
    deliver = requests.Deliver(packet.to, packet.into, packet.size, packet.at, piece.payload)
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
