"""A request as Greenplum delivers it: one text and one payload for all segments, meant for some."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import madgpu
from madgpu import errors, protocol
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import USER_ERRORS, Owner, blaming
from madgpu.db.segment.service import Loans, SegmentService, require_allowed
from madgpu.errors import MadgpuError
from madgpu.protocol import Message
from madgpu.protocol.requests import Device, Loan
from madgpu.protocol.typed import Reply, Request, class_named, parse


def pack(
    secret: str, requests: Mapping[int, Request[Reply]], hostnames: Mapping[int, str], loans: Loans
) -> tuple[str, bytes]:
    """The requests must be of one class, and have the same payload."""
    first = next(iter(requests.values())).to_message()
    shared = first.header
    own = {
        worker: {
            key: value
            for key, value in request.to_message().header.items()
            if value is not shared[key] and value != shared[key]
        }
        for worker, request in requests.items()
    }
    envelope = {
        "version": madgpu.__version__,
        "secret": secret,
        "op": shared["op"],
        "arguments": shared,
        "to": own,
        "loans": loans,
        "hostnames": {worker: hostnames[worker] for worker in requests},
    }
    return json.dumps(envelope), first.payload


async def serve(session: Session, envelope_json: str, payload: bytes) -> bytes | None:
    envelope, worker = json.loads(envelope_json), session.process.content
    own = envelope["to"].get(str(worker))
    if own is None:
        return None
    hostname = envelope.get("hostnames", {}).get(str(worker))
    with blaming(worker, hostname):
        if envelope["version"] != madgpu.__version__:
            raise MadgpuError(
                f"the coordinator has madgpu {envelope['version']} but this host has "
                f"{madgpu.__version__}; run madgpu install on every host, and reconnect",
                errors.NOT_READY,
            )
    require_allowed(class_named(envelope["op"]))
    header = {**envelope["arguments"], **own, "op": envelope["op"]}
    request = parse(Message(header, payload), Request)
    loans = [Loan(*each) for each in envelope.get("loans", {}).get(str(worker), ())]
    owner = await Owner.of(session, envelope["secret"])
    try:
        service = SegmentService(session, owner, {worker: hostname})
        replies = await service.serve({worker: request}, {worker: loans})
        message = replies[worker].to_message()
    except MadgpuError as error:
        # Raised, an error stops the other segments at once, but Greenplum adds an address to it.
        # A worker that has crashed on its GPU is replaced, so the statement must go on.
        is_returned = error.sqlstate in USER_ERRORS or isinstance(request, Device)
        if not is_returned or "hostnames" not in envelope:
            raise
        message = Message.of_error(error)
    message.header["worker"] = worker
    return protocol.encode(message)


def unpack(blobs: Sequence[bytes | None]) -> dict[int, Reply]:
    messages = [protocol.decode(blob) for blob in blobs if blob]
    return {message.header["worker"]: parse(message, Reply) for message in messages}
