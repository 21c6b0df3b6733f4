"""Turns a batch of fields into rows of numbers: see `protocol/row_buffer.py`."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.errors import BAD_DATA, WORKER_FAILED, MadgpuError
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.protocol import requests
from madgpu.protocol.row_buffer import ARRAY_WIRES, NULL_TEXT, UNSEEN_CODE, RowLayout
from madgpu.worker.data.shard import Rows

# By wire: the element type's oid, and its format for struct.
_ELEMENTS = {"singles": (700, "f"), "doubles": (701, "d")}


class _Codes(dict[bytes, float]):
    def __init__(self, values: list[str | None], spellings: dict[str, int]) -> None:
        texts = {value: code for code, value in enumerate(values) if value is not None}
        texts.update(spellings)
        super().__init__({text.encode(errors="surrogatepass"): n for text, n in texts.items()})
        # MADlib counts a leading NULL as a class; its trailing ones are padding.
        self[NULL_TEXT] = 0 if values[:1] == [None] else math.nan

    def __missing__(self, text: bytes) -> float:
        return UNSEEN_CODE

    def words(self, texts: list[bytes]) -> NDArray[np.uint32]:
        codes = np.fromiter(map(self.__getitem__, texts), np.float32, len(texts))
        return codes.view(np.uint32)[:, None]


class _StoredArrays:
    """Takes the values out of arrays of one shape, as the server stores them."""

    def __init__(self, wire: str, shape: list[int]) -> None:
        self._oid, code = _ELEMENTS[wire]
        self._shape = shape
        self._missing = struct.pack(code, math.nan) * math.prod(shape)
        # Without NULLs, the values start here.
        self._start = 12 + 8 * len(shape)

    def _header(self, data_offset: int) -> bytes:
        """The offset is 0 unless it has a bitmap of NULLs."""
        shape = self._shape
        return struct.pack(f"{3 + len(shape)}i", len(shape), data_offset, self._oid, *shape)

    def _values(self, array: bytes) -> bytes:
        if not array:
            return self._missing
        (offset,) = struct.unpack_from("i", array, 4)
        if not array.startswith(self._header(offset)):
            raise MadgpuError("an array's shape differs from the first row's", BAD_DATA)
        # The offset counts the four bytes of length that precede `array`.
        start = offset - 4 if offset else self._start
        return array[start:] if len(array) - start == len(self._missing) else self._missing

    def words(self, arrays: list[bytes]) -> NDArray[np.uint32]:
        joined, header = b"".join(arrays), np.frombuffer(self._header(0), np.uint32)
        if len(joined) == len(arrays) * (self._start + len(self._missing)):
            words = np.frombuffer(joined, np.uint32).reshape(len(arrays), -1)
            if (words[:, : len(header)] == header).all():
                return words[:, self._start // 4 :]
        values = b"".join(map(self._values, arrays))
        return np.frombuffer(values, np.uint32).reshape(len(arrays), -1)


class FieldReader:
    def __init__(self, request: requests.Open, encoding: Encoding, layout: RowLayout) -> None:
        self._marker, self._width = bytes.fromhex(request.marker), layout.width
        self._keeps = request.purpose == "predict"
        # For each field but the kept text: where its words go.
        self._readers: list[tuple[slice, Any]] = [
            (layout.sections[wire], _StoredArrays(wire, request.shapes[wire]))
            for wire in ARRAY_WIRES
            if layout.names(wire)
        ]
        self._readers += [
            (layout.slices[each.name], _Codes(each.values, request.spellings.get(each.name, {})))
            for each in encoding.columns(labelled=not self._keeps)
            if isinstance(each, Categories)
        ]

    def read(self, batch: bytes) -> tuple[Rows, list[bytes]]:
        """The rows, and their kept texts if they have any."""
        before, *fields = batch.split(self._marker)
        in_a_row = len(self._readers) + self._keeps
        if before or len(fields) % in_a_row:
            raise MadgpuError("rows reached the worker damaged; run this again", WORKER_FAILED)
        words = np.zeros((len(fields) // in_a_row, self._width), np.uint32)
        for number, (place, reader) in enumerate(self._readers if fields else ()):
            words[:, place] = reader.words(fields[number::in_a_row])
        return words.view(np.float32), fields[in_a_row - 1 :: in_a_row] if self._keeps else []
