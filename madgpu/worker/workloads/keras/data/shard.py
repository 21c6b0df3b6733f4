"""A worker's share of a table's rows."""

from __future__ import annotations

import mmap
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.base import LARGEST
from madgpu.protocol.row_buffer import RowLayout
from madgpu.worker.data.spill_file import SpillFile

Rows = NDArray[np.float32]
Positions = NDArray[np.uint32]

_WINDOW_BYTES = 16 * 2**20
_SAMPLE_VALUES = 2**22


def values_of(rows: Rows, layout: RowLayout, first: str, last: str | None = None) -> NDArray[Any]:
    """A view of one column, or of a run of neighbours on one wire."""
    words = rows[:, layout.slices[first].start : layout.slices[last or first].stop]
    return words.view(np.float64) if layout.wires[first] == "doubles" else words


def complete_rows(
    rows: Rows, layout: RowLayout, optional: Collection[str] = ()
) -> NDArray[np.bool_]:
    """Those without a NULL, a NaN or a number that float32 could not hold, but in `optional`."""
    if optional or layout.names("raw"):
        whole = np.ones(len(rows), bool)
        for name in layout.slices.keys() - set(optional):
            values = values_of(rows, layout, name)
            # Of what was decoded, the state alone.
            values = values[:, :1] if layout.wires[name] == "raw" else values
            whole &= (np.abs(values) < LARGEST).all(axis=1)
        return whole
    split = layout.sections["doubles"].stop
    finite = np.isfinite(rows[:, split:])
    # Reducing short rows one by one is slow, and most tables have no gaps.
    complete = np.ones(len(rows), bool) if finite.all() else finite.all(axis=1)
    if split:
        complete &= (np.abs(rows[:, :split].view(np.float64)) < LARGEST).all(axis=1)
    return np.asarray(complete)


@dataclass(frozen=True)
class Shard:
    storage: SpillFile
    layout: RowLayout
    mapping: mmap.mmap | None
    rows: Rows
    # Which of the file's rows belong to this shard, in order.
    positions: Positions
    # For predict: each row's kept columns, ended by a zero byte.
    text: SpillFile | None = None
    # The classes with the codes -2, -3 and so on: see `requests.Open`.
    unseen: Sequence[str] = ()
    # Columns whose values come from other rows, and that other row for each of the file's.
    shuffled: Sequence[str] = ()
    donors: Positions | None = None

    @classmethod
    def over(cls, storage: SpillFile, layout: RowLayout, text: SpillFile | None = None) -> Shard:
        mapping = storage.map() if storage.size else None
        rows = np.frombuffer(mapping or b"", np.float32).reshape(-1, layout.width)
        return cls(storage, layout, mapping, rows, np.arange(len(rows), dtype=np.uint32), text)

    def select(self, positions: Positions) -> Shard:
        return replace(self, positions=positions)

    def shuffling(self, names: Sequence[str], seed: Sequence[int]) -> Shard:
        donors = np.zeros(len(self.rows), np.uint32)
        donors[self.positions] = np.random.default_rng(seed).permutation(self.positions)
        return replace(self, shuffled=names, donors=donors)

    def take(self, positions: Positions) -> Rows:
        rows = self._take(positions)
        if self.donors is not None:
            others = self._take(self.donors[positions])
            for name in self.shuffled:
                rows[:, self.layout.slices[name]] = others[:, self.layout.slices[name]]
        return rows

    def _take(self, positions: Positions) -> Rows:
        if not self.storage.spilled or self.mapping is None:
            return self.rows.take(positions, axis=0)
        # Front to back, a window at a time: the disk reads in order, and few pages stay mapped.
        taken = np.empty((len(positions), self.rows.shape[1]), np.float32)
        order = np.argsort(positions)
        windows = positions[order] // max(1, _WINDOW_BYTES // self.rows.strides[0])
        for part in np.split(order, np.flatnonzero(np.diff(windows)) + 1):
            taken[part] = self.rows[positions[part]]
            self.mapping.madvise(mmap.MADV_DONTNEED)
        return taken

    def sample(self, most: int) -> Rows:
        """Up to this many rows, in random order, and fewer if they are wide."""
        count = min(len(self.positions), most, max(1, _SAMPLE_VALUES // self.layout.width))
        return self.take(np.random.default_rng(0).choice(self.positions, count, replace=False))

    def chunks(self, rows: int) -> Iterator[Rows]:
        for start in range(0, len(self.positions), rows):
            yield self.take(self.positions[start : start + rows])

    def chunks_in_any_order(self, rows: int) -> Iterator[Rows]:
        """They must not be changed."""
        if self.storage.spilled or len(self.positions) < len(self.rows):
            return self.select(np.sort(self.positions)).chunks(rows)
        return (self.rows[start : start + rows] for start in range(0, len(self.rows), rows))

    def lines(self) -> Iterator[bytes]:
        assert self.text is not None
        unfinished = b""
        for offset in range(0, self.text.size, 2**20):
            block = os.pread(self.text.file.fileno(), 2**20, offset)
            *lines, unfinished = (unfinished + block).split(b"\0")
            yield from lines
