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
from madgpu.protocol.row_buffer import UNSEEN_CODE, RowBuffer, RowLayout
from madgpu.protocol.typed import Answer, Request

# Takes a row's real[] and float8[] parts as bytes, and its categories, classes and kept text.
Feed = Callable[[Any, Any, Any], None]
Guard = Callable[[], AbstractContextManager[None]]

# By wire: the element type's oid, and its format for struct.
_ELEMENTS = {"singles": (700, "f"), "doubles": (701, "d")}


class _Codes(dict[Any, float]):
    def __missing__(self, value: str | None) -> float:
        return math.nan if value is None else UNSEEN_CODE


def _codes(vocabulary: list[str | None], spellings: dict[str, int]) -> _Codes:
    codes = _Codes({value: code for code, value in enumerate(vocabulary) if value is not None})
    codes.update(spellings)
    # MADlib counts a leading NULL as a class; its trailing ones are padding.
    if vocabulary[:1] == [None]:
        codes[None] = 0
    return codes


class _StoredArray:
    """Takes the values out of an array of one shape, as the server stores it."""

    def __init__(self, wire: str, shape: list[int], guard: Guard) -> None:
        self._oid, code = _ELEMENTS[wire]
        self._shape, self._guard = shape, guard
        self._missing = struct.pack(code, math.nan) * math.prod(shape)
        # A usual array starts with `header`, and has its values from `start` on.
        self.header, self.start = self._header(0) if shape else b"", 12 + 8 * len(shape)

    def _header(self, data_offset: int) -> bytes:
        """The offset is 0 unless it has a bitmap of NULLs."""
        shape = self._shape
        return struct.pack(f"{3 + len(shape)}i", len(shape), data_offset, self._oid, *shape)

    def irregular(self, array: bytes | None) -> bytes:
        if array is None:
            return self._missing
        (offset,) = struct.unpack_from("i", array, 4)
        if not array.startswith(self._header(offset)):
            with self._guard():
                raise MadgpuError("an array's shape differs from the first row's", BAD_DATA)
        # The offset counts the four bytes of length that precede `array`.
        size = len(self._missing)
        return array[-size:] if len(array) + 4 - offset == size else self._missing


def _writer(
    channel: RowChannel, drain: Callable[..., None], shapes: dict[str, list[int]], guard: Guard
) -> Feed:
    layout, has_text = RowLayout(channel.layout), channel.has_text
    shared = RowBuffer(channel.descriptors[0], layout.width)
    os.close(channel.descriptors[0])
    # As local names, because these are used for every row.
    buffer, counters = shared.memory, shared.counters
    capacity, stride, start = shared.capacity, shared.stride, shared.rows_start
    text_start, text_room = shared.text_start, shared.text_room
    vocabularies = [_codes(*vocabulary) for vocabulary in channel.vocabularies]
    narrow, wide = (_StoredArray(wire, shapes[wire], guard) for wire in ("singles", "doubles"))
    header, data_start, wide_header, wide_start = (
        narrow.header,
        narrow.start,
        wide.header,
        wide.start,
    )
    sizes = layout.bytes_of("doubles"), layout.bytes_of("singles"), len(vocabularies)
    pack = struct.Struct("={}s{}s{}f".format(*sizes)).pack_into
    look_up = _Codes.__getitem__

    def write(singles: Any, doubles: Any, texts: Any) -> None:
        row = counters[0]
        usual = singles is not None and singles.startswith(header)
        singles = singles[data_start:] if usual else narrow.irregular(singles)
        usual = doubles is not None and doubles.startswith(wide_header)
        doubles = doubles[wide_start:] if usual else wide.irregular(doubles)
        pack(buffer, start + row * stride, doubles, singles, *map(look_up, vocabularies, texts))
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
        pack(buffer, start + row * stride, doubles, singles[data_start:], classes[texts[0]])
        counters[0] = row = row + 1
        if row == capacity:
            drain()

    if len(vocabularies) == 1 and not shapes["doubles"] and not has_text:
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

        return _writer(ask(requests.Stream()), drain, stream["shapes"], guard)

    own = [content] if session.greenplum else stream["workers"][: limits.WORKERS]
    writers = [writer_for(worker) for worker in own]
    if len(writers) == 1:
        return writers[0]
    turns = destinations({"among": len(writers)})
    return lambda singles, doubles, texts: writers[next(turns)](singles, doubles, texts)
