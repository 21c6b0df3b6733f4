"""How rows reach a worker: as fields, through memory that it shares with the scan.

A row's fields are its array of float64 and its array of float32, as the server stores them, if it
has such values; the text of each category, or the JSON of an array of them; the bytes of each
picture, text or sequence; and, for predict, its kept columns. Each field follows a marker that is
drawn afresh for each scan, so that a batch is just rows joined together.
"""

from __future__ import annotations

import mmap
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

# The code of a category or class that the model does not have.
UNSEEN_CODE = -1.0

# The field of a text or of bytes that are NULL. That of an array is empty.
NULL_TEXT = b"\0"
ARRAY_WIRES = ("doubles", "singles")

_COUNTER_BYTES = 8
_BATCH_BYTES = 2 * 2**20


def new_marker() -> bytes:
    """Only its first byte is 255, so no data beside it can make it match early."""
    return bytes([255, *(secrets.randbelow(254) for _ in range(11))])


def batch_tag(marker: bytes) -> bytes:
    """With a segment's number, it starts that segment's batches."""
    return bytes([254]) + marker[1:]


class RowLayout:
    """In a worker, a row has its float64 and float32 values, its codes, and what was decoded.

    NULL is NaN.
    """

    def __init__(self, columns: Iterable[Sequence[Any]]) -> None:
        """Each column is its name, its wire and its number of values. `columns` is its JSON."""
        self.columns = [tuple(column) for column in columns]
        self.wires: dict[str, str] = {name: wire for name, wire, _ in self.columns}
        # In words: each column's place, and each wire's.
        self.slices: dict[str, slice] = {}
        self.sections: dict[str, slice] = {}
        end = 0
        for section, words in (("doubles", 2), ("singles", 1), ("codes", 1), ("raw", 1)):
            start = end
            for name, wire, size in self.columns:
                if wire == section:
                    self.slices[name] = slice(end, end + words * size)
                    end += words * size
            self.sections[section] = slice(start, end)
        # Doubles stay aligned.
        self.width = end + end % 2 * bool(self.sections["doubles"].stop)

    def names(self, wire: str) -> list[str]:
        return [name for name in self.slices if self.wires[name] == wire]


class RowBuffer:
    """The number of bytes written, as an int64, and then those bytes."""

    FILE_SIZE = _COUNTER_BYTES + _BATCH_BYTES

    def __init__(self, descriptor: int) -> None:
        """Maps a file of `FILE_SIZE` bytes. The descriptor may then be closed."""
        self._memory = mmap.mmap(descriptor, self.FILE_SIZE)
        self._counter = memoryview(self._memory)[:_COUNTER_BYTES].cast("q")

    def add(self, batch: bytes) -> bool:
        """False if it does not fit."""
        start = _COUNTER_BYTES + self._counter[0]
        if start + len(batch) > self.FILE_SIZE:
            return False
        self._memory[start : start + len(batch)] = batch
        self._counter[0] += len(batch)
        return True

    def take(self) -> bytes:
        size, self._counter[0] = self._counter[0], 0
        return self._memory[_COUNTER_BYTES : _COUNTER_BYTES + size]
