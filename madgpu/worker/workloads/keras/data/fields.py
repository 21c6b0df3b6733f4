"""Turns a batch of fields into rows of numbers: see `protocol/row_buffer.py`."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from madgpu.common import limits
from madgpu.common.errors import BAD_DATA, LIMIT_EXCEEDED, WORKER_FAILED, MadgpuError
from madgpu.model.encoders.categories import Categories, categories_among
from madgpu.model.encoders.raw import decoded_among
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import ARRAY_WIRES, NULL_TEXT, UNSEEN_CODE, RowLayout
from madgpu.worker.workloads.keras.data.decoders.columns import DecodedColumn
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.messages.datasets import Open

# For each wire, the oid of its element type and its format code for `struct`.
_ELEMENTS = {"singles": (700, "f"), "doubles": (701, "d")}
# A batch is decoded in parts, because small files may decode to far more than their size.
_PART_BYTES = 16 * 2**20


def _windows(data: bytes, dtype: str) -> NDArray[Any]:
    """Returns a view of overlapping elements, in which element i starts at byte i."""
    count = max(0, len(data) - np.dtype(dtype).itemsize + 1)
    return np.ndarray([count], dtype, data, strides=[1])


def _find_all(marker: bytes, batch: bytes) -> NDArray[np.intp]:
    """Returns the offset of each marker in the batch.

    This is five times as fast as `bytes.split`, which makes an object of every field.
    """
    first = np.frombuffer(batch, np.uint8)[: max(0, len(batch) - len(marker) + 1)]
    found, windows = np.flatnonzero(first == marker[0]), _windows(batch, "u8")
    for offset in (0, len(marker) - 8):
        found = found[windows[found + offset] == _windows(marker, "u8")[offset]]
    return found


class _Column(NamedTuple):
    """The start and end offsets of one field, for each row of a batch."""

    batch: bytes
    starts: NDArray[np.intp]
    ends: NDArray[np.intp]

    def values(self) -> list[bytes]:
        batch = self.batch
        return [batch[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist())]


class _Codes(dict[bytes, float]):
    def __init__(
        self,
        encoder: Categories,
        is_feature: bool,
        spellings: dict[str, int],
        unseen: list[str] | None,
    ) -> None:
        """If `unseen` is a list, it collects the texts that the model lacks. See `Open`."""
        self._unseen, values = unseen, encoder.values
        self._code_of = encoder.code_of if is_feature else lambda text: UNSEEN_CODE
        texts = {value: code for code, value in enumerate(values) if value is not None}
        texts.update(spellings)
        super().__init__({text.encode(errors="surrogatepass"): n for text, n in texts.items()})
        # In a MADlib model, a NULL that is not the first value is only padding.
        self[NULL_TEXT] = 0 if encoder.null_is_a_value else math.nan

    def __missing__(self, text: bytes) -> float:
        if self._unseen is None:
            return self._code_of(text.decode(errors="replace"))
        if len(self._unseen) == limits.CLASSES:
            raise MadgpuError(
                f"the label has over {limits.CLASSES} classes that the model does not; check that "
                "this is the right column",
                LIMIT_EXCEEDED,
            )
        self._unseen.append(text.decode())
        self[text] = UNSEEN_CODE - len(self._unseen)
        return self[text]

    def slots(self, column: _Column) -> NDArray[np.uint32]:
        lengths, spread = column.ends - column.starts, None
        if lengths.max() < 8:
            # A short text and its length fit in one integer, so NumPy can find the distinct texts,
            # and each of them is looked up only once.
            last_bytes = _windows(column.batch, "<u8")[column.ends - 8]
            sizes = lengths.astype(np.uint64)
            distinct = np.unique(keys := last_bytes >> 8 * (7 - sizes) >> 8 << 8 | sizes)
            spread = distinct.searchsorted(keys)
            texts = [key.to_bytes(8, "little")[1:][: key & 255] for key in distinct.tolist()]
        else:
            texts = column.values()
        codes = np.fromiter(map(self.__getitem__, texts), np.float32, len(texts))
        return (codes if spread is None else codes[spread]).view(np.uint32)[:, None]


class _Marks:
    """Turns a JSON array of categories into a 0 or 1 for each, and its length. See `Tags`."""

    def __init__(self, encoder: Categories) -> None:
        self._encoder = encoder

    def slots(self, column: _Column) -> NDArray[np.uint32]:
        code_of = self._encoder.code_of
        marks = np.zeros((len(column.starts), self._encoder.size), np.float32)
        for row, text in zip(marks, column.values()):
            if text == NULL_TEXT:
                row[:] = math.nan
                continue
            elements = json.loads(text)
            # An unseen element's code is -1, the last slot, which the length then overwrites.
            row[[code_of(each) for each in elements if each is not None]] = 1
            row[-1] = len(elements)
        return marks.view(np.uint32)


class _StoredArrays:
    """Extracts the values from arrays of one shape, in the server's storage format."""

    def __init__(self, wire: str, shape: list[int]) -> None:
        self._oid, code = _ELEMENTS[wire]
        self._shape = shape
        self._missing = struct.pack(code, math.nan) * math.prod(shape)
        # In an array without NULLs, the values start at this offset.
        self._start = 12 + 8 * len(shape)

    def _header(self, data_offset: int) -> bytes:
        """Returns the expected header. `data_offset` is 0 unless the array has a NULL bitmap."""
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

    def slots(self, column: _Column) -> NDArray[np.uint32]:
        size, rows = self._start + len(self._missing), len(column.starts)
        if (column.ends - column.starts == size).all():
            arrays = _windows(column.batch, f"V{size}")[column.starts]
            slots = arrays.view(np.uint32).reshape(rows, -1)
            header = np.frombuffer(self._header(0), np.uint32)
            if all((slots[:, number] == slot).all() for number, slot in enumerate(header)):
                return slots[:, self._start // 4 :]
        values = b"".join(map(self._values, column.values()))
        return np.frombuffer(values, np.uint32).reshape(rows, -1)


class _Decoded(DecodedColumn):
    def slots(self, column: _Column) -> NDArray[np.uint32]:
        return self.decode(column.values()).view(np.uint32)


class FieldReader:
    def __init__(
        self, request: Open, encoding: Encoding, layout: RowLayout, threads: int = 1
    ) -> None:
        self._marker, self._width = bytes.fromhex(request.marker), layout.width
        self._keeps = request.purpose == "predict"
        # Each field except the kept text has its place in the row, and an object that reads it.
        self._readers: list[tuple[slice, Any]] = [
            (layout.sections[wire], _StoredArrays(wire, request.shapes[wire]))
            for wire in ARRAY_WIRES
            if layout.names(wire)
        ]
        self.unseen: list[str] = []
        encoders = encoding.columns(labelled=not self._keeps)
        for each in categories_among(encoders):
            if not each.gives_one_code:
                self._readers.append((layout.slices[each.name], _Marks(each)))
            else:
                unseen = self.unseen if each.name == request.names_unseen else None
                is_feature = any(each is feature for feature in encoding.features)
                codes = _Codes(each, is_feature, request.spellings.get(each.name, {}), unseen)
                self._readers.append((layout.slices[each.name], codes))
        self.decoded = {each.name: _Decoded(each, threads) for each in decoded_among(encoders)}
        self._readers += [(layout.slices[name], each) for name, each in self.decoded.items()]

    def read(self, batch: bytes) -> Iterator[tuple[Rows, list[bytes]]]:
        """Yields the rows a part at a time, each with the text of its kept columns, if any."""
        marks, count = _find_all(self._marker, batch), len(self._readers) + self._keeps
        if len(marks) % count or (batch and not batch.startswith(self._marker)):
            raise MadgpuError("rows reached the worker damaged; run this again", WORKER_FAILED)
        starts, ends = marks + len(self._marker), np.append(marks[1:], len(batch))
        step = count * max(1, _PART_BYTES // (4 * self._width))
        for first in range(0, len(marks), step):
            fields = (slice(first + n, first + step, count) for n in range(count))
            columns = [_Column(batch, starts[own], ends[own]) for own in fields]
            slots = np.zeros((len(columns[0].starts), self._width), np.uint32)
            for column, (place, reader) in zip(columns, self._readers):
                slots[:, place] = reader.slots(column)
            yield slots.view(np.float32), columns[-1].values() if self._keeps else []
