"""Keeps a scan's rows, and turns them into the literals of the output table's rows."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from madgpu.common import limits
from madgpu.protocol.row_buffer import split_rows
from madgpu.worker.spill_file import Cache, SpillFile
from madgpu.worker.workloads.pretrained.batching import Batcher
from madgpu.worker.workloads.pretrained.chunking import Chunker
from madgpu.worker.workloads.pretrained.messages import AnswerInputs, InputProblems

if TYPE_CHECKING:
    from madgpu.worker.workloads.pretrained.networks import Network, Numbers

# Rows are sorted by length within a window of at most this size.
_WINDOW_ROWS, _WINDOW_BYTES = 8192, 32 * 2**20
_LENGTH = struct.Struct("Q")
# PostgreSQL 9.4 refuses to read a real that is smaller than this.
_SMALLEST_REAL = 1.2e-38


class Inputs:
    """The scanned rows. They are in memory up to cache_mb, and on disk beyond that."""

    def __init__(self, cache: Cache, marker: bytes, fields: int) -> None:
        self._spill, self._marker, self._fields = SpillFile(cache), marker, fields

    def add(self, batch: bytes) -> None:
        self._spill.append(_LENGTH.pack(len(batch)))
        self._spill.append(batch)

    def __iter__(self) -> Iterator[tuple[bytes, ...]]:
        file = self._spill.file
        file.seek(0)
        while header := file.read(_LENGTH.size):
            yield from split_rows(file.read(*_LENGTH.unpack(header)), self._marker, self._fields)


def _quoted(text: str) -> bytes:
    return b'"%b"' % text.replace("\\", "\\\\").replace('"', '""').encode()


class Results:
    def __init__(self, network: Network, request: AnswerInputs) -> None:
        self._model, self._request = network.model, request
        self._batcher = Batcher(network, request.prefix)
        self._chunker = None
        if request.chunks is not None:
            self._chunker = Chunker(network, request.prefix, **request.chunks)
        # Nine significant digits are enough to read a float32 back exactly.
        listed = b",".join([b"%.9g"] * network.size)
        self._array = b'"[%b]"' % listed if request.form == "vector" else b'"{%b}"' % listed
        self._classes = list(map(_quoted, self._model.classes))
        self._missing = self._unreadable = self._too_long = 0

    def problems(self) -> InputProblems:
        cut, example = self._batcher.cut + self._too_long, self._batcher.failure
        return InputProblems(cut, self._missing, self._unreadable, example)

    def _items(self, inputs: Inputs) -> Iterator[tuple[bytes, list[Any] | None]]:
        """Yields the start of each result's literal, and the model's inputs unless one is NULL."""
        for kept, *fields in inputs:
            start = kept[:-1] + b"," if self._request.keeps else b"("
            if not all(fields):
                self._missing += 1
                yield start + (b"0,," if self._chunker else b""), None
            elif self._model.reads_pictures:
                yield start, [fields[0][1:]]
            elif not self._chunker:
                yield start, [field[1:].decode() for field in fields]
            else:
                text = fields[0][1:].decode()
                self._too_long += len(text) >= limits.CHUNKED_CHARACTERS
                for index, chunk in enumerate(self._chunker.split(text)):
                    yield b"%b%d,%b," % (start, index, _quoted(chunk)), [chunk]

    def _fields(self, numbers: Numbers | None) -> bytes:
        form = self._request.form
        if numbers is None:
            return b",," if form == "prediction" and self._classes else b""
        if form == "logarithms":
            numbers = np.log(numbers.clip(_SMALLEST_REAL))
        values = tuple(np.where(np.abs(numbers) < _SMALLEST_REAL, 0, numbers).tolist())
        if form != "prediction":
            return self._array % values
        if not self._classes:
            return b"%.9g" % values[0]
        best = int(numbers.argmax())
        return b"%b,%.9g,%b" % (self._classes[best], values[best], self._array % values)

    def _answered(self, window: list[tuple[bytes, list[Any] | None]]) -> Iterator[bytes]:
        found = self._batcher.answers([item for _, item in window if item])
        finite = [np.isfinite(numbers).all() for numbers in found]
        self._unreadable += finite.count(False)
        answers = (numbers if is_finite else None for numbers, is_finite in zip(found, finite))
        for start, item in window:
            yield start + self._fields(next(answers) if item else None) + b")"

    def literals(self, inputs: Inputs) -> Iterator[bytes]:
        window, size = [], 0
        for start, item in self._items(inputs):
            window.append((start, item))
            size += len(start) + sum(map(len, item or ()))
            if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
                yield from self._answered(window)
                window, size = [], 0
        yield from self._answered(window)
