"""A worker's rows, by group. They are in memory up to `cache_mb`, and on disk beyond that."""

from __future__ import annotations

import os
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from madgpu.worker.spill_file import Cache, SpillFile
from madgpu.worker.workloads.function import column_types
from madgpu.worker.workloads.function.fields import Field
from madgpu.worker.workloads.function.records import Positions, Records, stored_type

# Groups go to another worker in parts of about this size.
_PART_BYTES = 16 * 2**20
# In such a part, each batch follows the sizes of its key and of itself, its rows, and its key.
_FRAME = struct.Struct("<III")


class Stored(NamedTuple):
    """Where one batch lies in the file."""

    offset: int
    size: int
    rows: int


class Group(NamedTuple):
    # A record of the values that the group's rows share. It is empty without `group_by`.
    key: bytes
    batches: list[Stored]


class RowStore:
    def __init__(
        self, cache: Cache, marker: bytes, columns: Sequence[Field], keys: Sequence[Field]
    ) -> None:
        self.columns, self.keys = columns, keys
        self.extents = [column_types.declared_extent(field) for field in columns]
        self.rows = 0
        self._marker = marker
        self._schema = pa.schema([(field.name, stored_type(field)) for field in columns])
        self._file = SpillFile(cache)
        # Groups may arrive while the function reads, and may move the rows from memory to disk.
        self._file_lock = threading.Lock()
        self._arriving: dict[bytes, list[Stored]] = {}
        self._leaving: deque[tuple[bytes, Stored]] = deque()

    def add_scanned(self, data: bytes) -> None:
        """Takes a batch of rows in the format of `protocol/row_buffer.py`."""
        lengths = np.fromiter(map(len, data.split(self._marker)), np.int64)
        starts, lengths = np.cumsum(lengths + len(self._marker))[:-1], lengths[1:]
        if not len(starts):
            return
        records = Records(data)
        if not self.keys:
            return self._add(b"", self._decoded(records, starts))
        keys = records.binary(starts[::2], lengths[::2]).dictionary_encode()
        numbers = keys.indices.to_numpy()
        batch, first = self._decoded(records, starts[1::2]), 0
        batch = batch.take(np.argsort(numbers, kind="stable"))
        for key, count in zip(keys.dictionary.to_pylist(), np.bincount(numbers).tolist()):
            self._add(key, batch.slice(first, count))
            first += count

    def _decoded(self, records: Records, starts: Positions) -> pa.RecordBatch:
        arrays = records.columns(starts, self.columns)
        self.extents = [
            extent.merged(column_types.extent_of(field, array))
            for extent, field, array in zip(self.extents, self.columns, arrays)
        ]
        self.rows += len(starts)
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def _add(self, key: bytes, batch: pa.RecordBatch) -> None:
        self._append(key, memoryview(batch.serialize()), batch.num_rows)

    def _append(self, key: bytes, data: memoryview, rows: int) -> None:
        self._arriving.setdefault(key, []).append(Stored(self._file.size, len(data), rows))
        with self._file_lock:
            self._file.append(data)

    def arrived(self) -> list[Group]:
        """The groups that were added since the last call. They must be complete."""
        groups, self._arriving = self._arriving, {}
        return [Group(*each) for each in groups.items()]

    def _bytes(self, stored: Stored) -> bytes:
        with self._file_lock:
            return os.pread(self._file.file.fileno(), stored.size, stored.offset)

    def read(self, group: Group) -> Iterator[pa.RecordBatch]:
        for stored in group.batches:
            yield pa.ipc.read_record_batch(pa.py_buffer(self._bytes(stored)), self._schema)

    def empty_batch(self) -> pa.RecordBatch:
        return pa.RecordBatch.from_pylist([], self._schema)

    def give(self, groups: Sequence[Group]) -> tuple[bytes, bool]:
        """The next part of these groups and of those given before, and whether it is the last."""
        self._leaving.extend((group.key, stored) for group in groups for stored in group.batches)
        part = bytearray()
        while self._leaving and len(part) < _PART_BYTES:
            key, stored = self._leaving.popleft()
            part += _FRAME.pack(len(key), stored.size, stored.rows) + key + self._bytes(stored)
        return bytes(part), not self._leaving

    def take(self, part: memoryview) -> None:
        while part:
            key_size, size, rows = _FRAME.unpack_from(part)
            key, part = part[_FRAME.size :][:key_size], part[_FRAME.size + key_size :]
            # Any user can send a part by hand, so Arrow must not trust the offsets in it.
            batch = pa.ipc.read_record_batch(pa.py_buffer(bytes(part[:size])), self._schema)
            batch.validate(full=True)
            self._append(bytes(key), part[:size], rows)
            part = part[size:]
