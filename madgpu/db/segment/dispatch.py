"""Packs requests into an envelope for Greenplum's segments, and serves an envelope there."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from madgpu import protocol
from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.version import VERSION
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import USER_ERRORS, Owner, blaming
from madgpu.db.segment.service import Loans, SegmentService, require_allowed
from madgpu.devices.placement.cluster import segment_of
from madgpu.protocol import Header, Message
from madgpu.protocol.requests import Device, Loan, WorkerRequest
from madgpu.protocol.typed import Reply, Request, class_named, parse

# Sending each segment only its own request costs a motion. That pays once one envelope for all
# would put this much on the coordinator's link.
_BROADCAST_BYTES = 2**18


def pack(
    secret: str,
    requests: Mapping[int, Request[Reply]],
    hostnames: Mapping[int, str],
    loans: Loans,
    keys: Mapping[int, int] | None = None,
) -> str:
    """Packs a request for each of some workers. They must have one class.

    Their payload travels beside the envelope. `keys` has the key in `madgpu._routes` of each
    segment that the replies may send packets to.
    """
    shared = next(iter(requests.values())).to_message().header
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
        "loans": {worker: loans[worker] for worker in requests if worker in loans},
        "hostnames": {worker: hostnames[worker] for worker in requests},
        "keys": keys,
    }
    return json.dumps(envelope, separators=(",", ":"))


def envelopes(
    secret: str,
    requests: Mapping[int, Request[Reply]],
    hostnames: Mapping[int, str],
    loans: Loans,
    keys: Mapping[int, int] | None,
    segments: int,
) -> str | dict[int, str]:
    """Returns one envelope for all the segments, or its own for each that has a request."""
    first, by_segment = next(iter(requests.values())), defaultdict[int, dict[int, Any]](dict)
    for worker, request in requests.items():
        by_segment[segment_of(worker)][worker] = request
    # Any of a segment's processes can pass a request on to a worker. Other requests must reach the
    # one that starts the workers, and are not a part of a round.
    is_passed_on = isinstance(first, WorkerRequest)
    is_for_one = len(by_segment) == 1 and (is_passed_on or first.to_message().payload)
    joint = pack(secret, requests, hostnames, loans, keys)
    if is_for_one or (is_passed_on and len(joint) * segments > _BROADCAST_BYTES):
        return {n: pack(secret, own, hostnames, loans, keys) for n, own in by_segment.items()}
    return joint


async def replies_of_segment(
    session: Session, envelope: Header, payload: bytes
) -> dict[int, Message]:
    """Serves those of the requests that are for this segment's workers."""
    segment = session.process.content
    own = {int(key): key for key in envelope["to"] if segment_of(int(key)) == segment}
    if not own:
        return {}
    hostnames = {worker: envelope.get("hostnames", {}).get(key) for worker, key in own.items()}
    with blaming(segment, hostnames[min(own)]):
        if envelope["version"] != VERSION:
            raise MadgpuError(
                f"the coordinator has madgpu {envelope['version']} but this host has "
                f"{VERSION}; run madgpu install on every host, and reconnect",
                errors.NOT_READY,
            )
    require_allowed(kind := class_named(envelope["op"]))
    asked, loans = {}, {}
    for worker, key in own.items():
        header = {**envelope["arguments"], **envelope["to"][key], "op": envelope["op"]}
        asked[worker] = parse(Message(header, payload), Request)
        loans[worker] = [Loan(*each) for each in envelope.get("loans", {}).get(key, ())]
    service = SegmentService(session, await Owner.of(session, envelope["secret"]), hostnames)
    try:
        replies = await service.serve(asked, loans)
    except MadgpuError as error:
        # An error that is raised stops the other segments at once, but Greenplum adds the segment's
        # address to its message, so a user's error is returned instead. So is the error of a worker
        # that crashed while it opened its GPU, because the job replaces it and goes on.
        is_returned = error.sqlstate in USER_ERRORS or kind is Device
        if not is_returned or "hostnames" not in envelope:
            raise
        return {min(own): Message.of_error(error)}
    return {worker: reply.to_message() for worker, reply in replies.items()}


async def serve(session: Session, envelope_json: str, payload: bytes) -> bytes | None:
    """Returns the replies of this segment's workers, one after the other."""
    replies = await replies_of_segment(session, json.loads(envelope_json), payload)
    for worker, message in replies.items():
        message.header["worker"] = worker
    return b"".join(map(protocol.encode, replies.values())) or None


def unpack(blobs: Sequence[bytes | None]) -> dict[int, Reply]:
    messages = [message for blob in blobs if blob for message in protocol.decode_each(blob)]
    return {message.header["worker"]: parse(message, Reply) for message in messages}
