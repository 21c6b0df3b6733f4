"""A message on the wire: a JSON header, raw bytes and, on a socket, open files."""

from __future__ import annotations

import array
import json
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from madgpu.common.errors import WORKER_FAILED, MadgpuError

Header = dict[str, Any]

_MAGIC = b"MGPU"
_VERSION = 2
_PREFIX = struct.Struct("<4sHII")
_LARGEST_PART = 2**29
_MOST_DESCRIPTORS = 3

# Large values travel in pieces of this size, so that no database process holds a whole model.
PIECE_BYTES = 8 * 2**20


@dataclass
class Message:
    header: Header
    payload: bytes = b""
    descriptors: Sequence[int] = field(default_factory=tuple)

    @classmethod
    def of_error(cls, error: MadgpuError) -> Message:
        return cls({"error": str(error), "sqlstate": error.sqlstate})

    def raise_if_error(self) -> Message:
        if "error" in self.header:
            raise MadgpuError(self.header["error"], self.header["sqlstate"])
        return self


def _head(message: Message) -> bytes:
    header = json.dumps(message.header).encode()
    return _PREFIX.pack(_MAGIC, _VERSION, len(header), len(message.payload)) + header


def _malformed(cause: str) -> MadgpuError:
    return MadgpuError(
        f"a message between the database and a worker {cause}; run madgpu.doctor() to check that "
        "every host has the same version of madgpu",
        WORKER_FAILED,
    )


def _sizes(prefix: bytes) -> tuple[int, int]:
    if len(prefix) < _PREFIX.size:
        raise _malformed("is cut short")
    magic, version, header_size, payload_size = _PREFIX.unpack(prefix)
    if magic != _MAGIC or version != _VERSION:
        raise _malformed(f"is not in format {_VERSION}")
    if max(header_size, payload_size) > _LARGEST_PART:
        raise _malformed("is too large")
    return header_size, payload_size


def _parse_header(data: bytes) -> Header:
    try:
        header = json.loads(data)
    except (ValueError, RecursionError):
        raise _malformed("has a header that is not JSON") from None
    if not isinstance(header, dict):
        raise _malformed("has a header that is not an object")
    return header


def encode(message: Message) -> bytes:
    return _head(message) + message.payload


def decode(data: bytes) -> Message:
    header_size, payload_size = _sizes(data[: _PREFIX.size])
    payload_start = _PREFIX.size + header_size
    if len(data) != payload_start + payload_size:
        raise _malformed("has the wrong length")
    return Message(_parse_header(data[_PREFIX.size : payload_start]), data[payload_start:])


def decode_each(data: bytes) -> Iterator[Message]:
    """Decodes messages that have been joined."""
    while data:
        size = _PREFIX.size + sum(_sizes(data[: _PREFIX.size]))
        yield decode(data[:size])
        data = data[size:]


def send(connection: socket.socket, message: Message) -> None:
    head = _head(message)
    rights = array.array("i", message.descriptors)
    extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
    sent = connection.sendmsg([head], extra, socket.MSG_NOSIGNAL)
    for rest in (head[sent:], message.payload):
        if rest:
            connection.sendall(rest, socket.MSG_NOSIGNAL)


def _read(connection: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        part = connection.recv(size, socket.MSG_WAITALL)
        if not part:
            raise ConnectionResetError("the other side closed the connection")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def receive(connection: socket.socket) -> Message:
    start, descriptors, _, _ = socket.recv_fds(connection, _PREFIX.size, _MOST_DESCRIPTORS)
    header_size, payload_size = _sizes(start + _read(connection, _PREFIX.size - len(start)))
    header = _parse_header(_read(connection, header_size))
    return Message(header, _read(connection, payload_size), descriptors)


def same_user(connection: socket.socket) -> bool:
    """Whether the other end belongs to this user.

    Abstract sockets have no file permissions, so both ends must check this.
    """
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
