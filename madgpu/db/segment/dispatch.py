"""Packs requests for Greenplum, which gives every segment the same text and the same payload."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from madgpu import protocol
from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.version import VERSION
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import USER_ERRORS, Owner, blaming
from madgpu.db.segment.service import Loans, SegmentService, require_allowed
from madgpu.protocol import Message
from madgpu.protocol.requests import Device, Loan
from madgpu.protocol.typed import Reply, Request, class_named, parse


def pack(
    secret: str, requests: Mapping[int, Request[Reply]], hostnames: Mapping[int, str], loans: Loans
) -> tuple[str, bytes]:
    """Packs a request for each of some workers. They must have one class and the same payload."""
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
        "version": VERSION,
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
        if envelope["version"] != VERSION:
            raise MadgpuError(
                f"the coordinator has madgpu {envelope['version']} but this host has "
                f"{VERSION}; run madgpu install on every host, and reconnect",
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
        # An error that is raised stops the other segments at once, but Greenplum adds the segment's
        # address to its message, so a user's error is returned instead. So is the error of a worker
        # that crashed while it opened its GPU, because the job replaces it and goes on.
        is_returned = error.sqlstate in USER_ERRORS or isinstance(request, Device)
        if not is_returned or "hostnames" not in envelope:
            raise
        message = Message.of_error(error)
    message.header["worker"] = worker
    return protocol.encode(message)


def unpack(blobs: Sequence[bytes | None]) -> dict[int, Reply]:
    messages = [protocol.decode(blob) for blob in blobs if blob]
    return {message.header["worker"]: parse(message, Reply) for message in messages}
