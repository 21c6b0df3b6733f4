"""The shared memory through which rows reach a worker: two counters, the rows, then their text.

The counters are int64: the rows written, and the bytes of text written. A row is `width` words of
four bytes: see `RowLayout`. Each row's text ends with a zero byte.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Sequence
from typing import Any

# The code of a category or class that the model does not have.
UNSEEN_CODE = -1.0

_COUNTERS_BYTES = 16
_ROWS_BYTES = 4 * 2**20
_TEXT_BYTES = 2 * 2**20


class RowLayout:
    """A row has its float64 values, its float32 values, and then a float32 code for each category.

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
        for section, words in (("doubles", 2), ("singles", 1), ("codes", 1)):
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

    def bytes_of(self, wire: str) -> int:
        return 4 * int(self.sections[wire].stop - self.sections[wire].start)


class RowBuffer:
    rows_start = _COUNTERS_BYTES
    text_room = _TEXT_BYTES

    def __init__(self, descriptor: int, width: int) -> None:
        """Maps a file of `RowBuffer.file_size(width)` bytes. The descriptor may then be closed."""
        self.stride = 4 * width
        self.capacity = _capacity(width)
        self.text_start = self.rows_start + self.capacity * self.stride
        self.memory = mmap.mmap(descriptor, 0)
        self.counters = memoryview(self.memory)[:_COUNTERS_BYTES].cast("q")

    @staticmethod
    def file_size(width: int) -> int:
        return _COUNTERS_BYTES + 4 * width * _capacity(width) + _TEXT_BYTES

    def rows(self) -> memoryview:
        return memoryview(self.memory)[self.rows_start :][: self.counters[0] * self.stride]

    def text(self) -> bytes:
        return self.memory[self.text_start : self.text_start + self.counters[1]]

    def fill(self, rows: bytes) -> None:
        """Replaces the content with at most `capacity` whole rows."""
        self.memory[self.rows_start : self.rows_start + len(rows)] = rows
        self.counters[0], self.counters[1] = len(rows) // self.stride, 0

    def clear(self) -> None:
        self.fill(b"")


def _capacity(width: int) -> int:
    return max(1, _ROWS_BYTES // (4 * width))
