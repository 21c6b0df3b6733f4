"""How rows reach a worker: as fields of bytes, through memory that it shares with the scan.

Each field follows a marker that is drawn afresh for each scan, so a batch is just rows joined
together. The workload decides what the fields hold.
"""

from __future__ import annotations

import mmap
import secrets
from collections.abc import Iterator

_COUNTER_BYTES = 8
_BATCH_BYTES = 2 * 2**20


def new_marker() -> bytes:
    """A random marker. Only its first byte is 255, so the data before it cannot look like its
    start.
    """
    return bytes([255, *(secrets.randbelow(254) for _ in range(11))])


def batch_tag(marker: bytes) -> bytes:
    """The bytes that start each batch on Greenplum. The worker's id follows them."""
    return bytes([254]) + marker[1:]


def split_rows(batch: bytes, marker: bytes, fields: int) -> Iterator[tuple[bytes, ...]]:
    """The rows of a batch, each of which has this number of fields."""
    each_field = iter(batch.split(marker)[1:])
    return zip(*[each_field] * fields)


class RowBuffer:
    """Shared memory that holds the number of bytes written, as an int64, and then those bytes."""

    FILE_SIZE = _COUNTER_BYTES + _BATCH_BYTES

    def __init__(self, descriptor: int) -> None:
        """Maps a file of `FILE_SIZE` bytes. The descriptor may then be closed."""
        self._memory = mmap.mmap(descriptor, self.FILE_SIZE)
        self._counter = memoryview(self._memory)[:_COUNTER_BYTES].cast("q")

    def add(self, batch: bytes) -> bool:
        """Appends the batch, or returns False if it does not fit."""
        start = _COUNTER_BYTES + self._counter[0]
        if start + len(batch) > self.FILE_SIZE:
            return False
        self._memory[start : start + len(batch)] = batch
        self._counter[0] += len(batch)
        return True

    def take(self) -> bytes:
        size, self._counter[0] = self._counter[0], 0
        return self._memory[_COUNTER_BYTES : _COUNTER_BYTES + size]
