"""The aggregate's transition function: packs each row into memory that its worker shares.

Nothing is buffered in this process. Greenplum runs an aggregate's final function on the
coordinator, so a segment would never learn that it should flush its last rows.
"""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from madgpu.db.runtime.direct import DirectDriver
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.errors import BAD_DATA, NOT_SUPPORTED, MadgpuError
from madgpu.host import workers
from madgpu.model import limits
from madgpu.placement.routing import destinations
from madgpu.protocol import requests
from madgpu.protocol.replies import RowChannel
from madgpu.protocol.row_buffer import UNSEEN_CODE, RowBuffer
from madgpu.protocol.typed import Answer, Request

# Takes a row's real[] part as bytes, its float8[] part, and its categories, classes and kept text.
Feed = Callable[[Any, Any, Any], None]
Guard = Callable[[], AbstractContextManager[None]]

_REAL_OID = 700


class _Codes(dict[Any, float]):
    def __missing__(self, value: str | None) -> float:
        return math.nan if value is None else UNSEEN_CODE


def _codes(vocabulary: list[str | None]) -> _Codes:
    codes = _Codes({value: code for code, value in enumerate(vocabulary) if value is not None})
    # MADlib counts a leading NULL as a class; its trailing ones are padding.
    if vocabulary[:1] == [None]:
        codes[None] = 0
    return codes


def _ragged() -> MadgpuError:
    return MadgpuError("an array's shape differs from the first row's", BAD_DATA)


def _array_header(shape: list[int], data_offset: int = 0) -> bytes:
    """How a stored real[] begins. The offset is 0 unless it has a bitmap of NULLs."""
    return struct.pack(f"{3 + len(shape)}i", len(shape), data_offset, _REAL_OID, *shape)


def _irregular_singles(array: bytes | None, shape: list[int]) -> bytes:
    size = 4 * math.prod(shape)
    if array is not None:
        (offset,) = struct.unpack_from("i", array, 4)
        if not array.startswith(_array_header(shape, offset)):
            raise _ragged()
        # The offset counts the four bytes of length that precede `array`.
        if len(array) + 4 - offset == size:
            return array[-size:]
    return struct.pack("f", math.nan) * (size // 4)


def _irregular_doubles(values: list[Any] | None, size: int) -> list[float]:
    if len(values or []) != size:
        raise _ragged()
    return [math.nan if v is None or not abs(v) < 3.4e38 else v for v in values or []]


def _writer(
    channel: RowChannel, drain: Callable[..., None], shape: list[int], guard: Guard
) -> Feed:
    width, has_text = channel.width, channel.has_text
    shared = RowBuffer(channel.descriptors[0], width)
    os.close(channel.descriptors[0])
    # As local names, because these are used for every row.
    buffer, counters = shared.memory, shared.counters
    capacity, stride, start = shared.capacity, shared.stride, shared.rows_start
    text_start, text_room = shared.text_start, shared.text_room
    vocabularies = [_codes(vocabulary) for vocabulary in channel.vocabularies]
    singles_size = math.prod(shape) if shape else 0
    header, data_start = _array_header(shape) if shape else b"", 12 + 8 * len(shape)
    pack = struct.Struct(f"{4 * singles_size}s{width - singles_size}f").pack_into
    look_up = _Codes.__getitem__

    def write(singles: Any, doubles: Any, texts: Any) -> None:
        row = counters[0]
        codes = map(look_up, vocabularies, texts)
        if singles is not None and singles.startswith(header):
            singles = singles[data_start:]
        else:
            with guard():
                singles = _irregular_singles(singles, shape)
        try:
            pack(buffer, start + row * stride, singles, *doubles, *codes)
        except (TypeError, OverflowError, struct.error):
            with guard():
                doubles = _irregular_doubles(doubles, width - singles_size - len(vocabularies))
            pack(
                buffer, start + row * stride, singles, *doubles, *map(look_up, vocabularies, texts)
            )
        counters[0] = row + 1
        if has_text:
            text = texts[-1].encode() + b"\0"
            used = counters[1]
            end = used + len(text)
            if end > text_room:
                drain(text)
                return
            buffer[text_start + used : text_start + end] = text
            counters[1] = end
        if row + 1 == capacity:
            drain()

    def write_usual(singles: Any, doubles: Any, texts: Any) -> None:
        """`write` without its generality, for a regular row of reals and one class."""
        if singles is None or not singles.startswith(header):
            return write(singles, doubles, texts)
        row = counters[0]
        pack(buffer, start + row * stride, singles[data_start:], classes[texts[0]])
        counters[0] = row = row + 1
        if row == capacity:
            drain()

    if len(vocabularies) == 1 and width == singles_size + 1 and not has_text:
        (classes,) = vocabularies
        return write_usual
    return write


def open_feed(session: Session, driver: DirectDriver, stream_json: str, guard: Guard) -> Feed:
    stream, content = json.loads(stream_json), session.process.content
    if session.greenplum and content not in stream["workers"]:
        raise MadgpuError(
            f"the query plan sent rows to segment {content}, which has no worker; copy the rows "
            "into a table with CREATE TABLE AS, and use that",
            NOT_SUPPORTED,
        )
    owner = driver.run(Owner.of(session, stream["secret"]))

    def writer_for(worker: int) -> Feed:
        def ask(request: Request[Answer]) -> Answer:
            with blaming(worker):
                return driver.run(workers.ask(owner.address(worker), request, session.pause))

        def drain(text: bytes = b"") -> None:
            with guard():
                ask(requests.Drain(text))

        return _writer(ask(requests.Stream()), drain, stream["singles"], guard)

    own = [content] if session.greenplum else stream["workers"][: limits.WORKERS]
    writers = [writer_for(worker) for worker in own]
    if len(writers) == 1:
        return writers[0]
    turns = destinations({"among": len(writers)})
    return lambda singles, doubles, texts: writers[next(turns)](singles, doubles, texts)
