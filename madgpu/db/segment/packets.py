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
from madgpu.devices.placement.cluster import segment_of
from madgpu.protocol import requests
from madgpu.protocol.replies import Outbox, Packet
from madgpu.protocol.typed import Answer, Request, parse


async def _ask(session: Session, secret: str, worker: int, request: Request[Answer]) -> Answer:
    address = (await Owner.of(session, secret)).address(worker)
    with blaming(worker):
        return await workers.ask(address, request, session.pause)


async def fill_outbox(session: Session, envelope_json: str) -> str:
    """Serves a request, and gives the packets that the replies list, as JSON.

    Each is the key of the segment that it goes to, the worker that has it, and its own fields.
    """
    envelope = json.loads(envelope_json)
    replies = await dispatch.replies_of_segment(session, envelope, b"")
    return json.dumps(
        [
            [envelope["keys"][str(segment_of(packet[0]))], sender, *packet]
            for sender, reply in replies.items()
            for packet in parse(reply, Outbox).packets
        ]
    )


async def take(session: Session, secret: str, packet_json: str) -> bytes:
    _, sender, *fields = json.loads(packet_json)
    packet = Packet(*fields)
    get = requests.Get(packet.start, packet.buffer, packet.length)
    piece = await _ask(session, secret, sender, get)
    deliver = requests.Deliver(packet.to, packet.into, packet.size, packet.at, piece.payload)
    return protocol.encode(deliver.to_message())


async def deliver(session: Session, secret: str, data: bytes) -> None:
    request = parse(protocol.decode(data), requests.Deliver)
    if segment_of(request.to) != session.process.content:
        raise MadgpuError(
            f"the query plan sent segment {segment_of(request.to)}'s data to segment "
            f"{session.process.content}; reset the planner's settings",
            errors.NOT_SUPPORTED,
        )
    await _ask(session, secret, request.to, request)
