"""The aggregate's transition function: packs each row into memory that its worker shares.

Nothing is buffered in this process. Greenplum runs an aggregate's final function on the
coordinator, so a segment would never learn that it should flush its last rows.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from madgpu import protocol
from madgpu.db.segment import addresses, blaming
from madgpu.db.session import Session
from madgpu.errors import BAD_DATA, NOT_SUPPORTED, MadgpuError
from madgpu.host import workers
from madgpu.placement.routing import dealer
from madgpu.protocol import Message
from madgpu.spec import limits

# Takes a row's real[] part, its float8[] part, and its categories, classes and kept columns.
Feed = Callable[[Any, Any, Any], None]
Guard = Callable[[], AbstractContextManager[None]]


class _Codes(dict[Any, float]):
    def __missing__(self, value: str | None) -> float:
        return math.nan if value is None else protocol.UNSEEN_CODE


def _codes(vocabulary: list[str | None]) -> _Codes:
    codes = _Codes({value: code for code, value in enumerate(vocabulary) if value is not None})
    # MADlib counts a leading NULL as a class; its trailing ones are padding.
    if vocabulary[:1] == [None]:
        codes[None] = 0
    return codes


def _with_nans(values: list[Any] | None, size: int) -> list[float]:
    if values is None:
        return [math.nan] * size
    if len(values) != size or list in map(type, values):
        raise MadgpuError("an array's shape differs from the first row's", BAD_DATA)
    return [math.nan if v is None else v if abs(v) < 3.4e38 else math.inf for v in values]


def _writer(session: Session, address: str, worker: int, singles_size: int, guard: Guard) -> Feed:
    def ask(op: str, payload: bytes = b"") -> Message:
        with guard(), blaming(worker):
            return workers.ask(address, Message({"op": op}, payload), session.pause)

    stream = ask("stream")
    buffer = mmap.mmap(stream.descriptors[0], 0)
    os.close(stream.descriptors[0])
    counters = memoryview(buffer)[: protocol.COUNTERS_BYTES].cast("q")
    width, has_text = stream.header["width"], stream.header["has_text"]
    vocabularies = [_codes(vocabulary) for vocabulary in stream.header["vocabularies"]]
    doubles_size = width - singles_size - len(vocabularies)
    capacity, stride, start = protocol.rows_per_buffer(width), 4 * width, protocol.COUNTERS_BYTES
    text_start, text_room = start + capacity * stride, protocol.TEXT_BYTES
    pack, look_up = struct.Struct(f"{width}f").pack_into, _Codes.__getitem__

    def write(singles: Any, doubles: Any, texts: Any) -> None:
        row = counters[0]
        try:
            if len(singles) != singles_size:
                raise TypeError
            pack(
                buffer, start + row * stride, *singles, *doubles, *map(look_up, vocabularies, texts)
            )
        except (TypeError, OverflowError, struct.error):
            with guard():
                numbers = _with_nans(singles, singles_size) + _with_nans(
                    doubles or [], doubles_size
                )
                pack(buffer, start + row * stride, *numbers, *map(look_up, vocabularies, texts))
        counters[0] = row + 1
        if has_text:
            text = texts[-1].encode() + b"\0"
            used = counters[1]
            end = used + len(text)
            if end > text_room:
                ask("drain", text)
                return
            buffer[text_start + used : text_start + end] = text
            counters[1] = end
        if row + 1 == capacity:
            ask("drain")

    return write


def open_feed(session: Session, stream_json: str, guard: Guard) -> Feed:
    stream = json.loads(stream_json)
    if session.greenplum and session.content not in stream["workers"]:
        raise MadgpuError(
            f"the query plan sent rows to segment {session.content}, which has no worker; copy "
            "the rows into a table with CREATE TABLE AS, and use that",
            NOT_SUPPORTED,
        )
    own = [session.content] if session.greenplum else stream["workers"][: limits.WORKERS]
    address = addresses(session, stream["crew"])
    writers = [_writer(session, address(each), each, stream["singles"], guard) for each in own]
    if len(writers) == 1:
        return writers[0]
    turns = dealer({"among": len(writers)})
    return lambda singles, doubles, texts: writers[next(turns)](singles, doubles, texts)
