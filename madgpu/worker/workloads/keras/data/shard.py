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
from madgpu.model.row_layout import RowLayout
from madgpu.worker.spill_file import SpillFile

Rows = NDArray[np.float32]
Positions = NDArray[np.uint32]

_WINDOW_BYTES = 4 * 2**20
_SAMPLE_VALUES = 2**22


def values_of(rows: Rows, layout: RowLayout, first: str, last: str | None = None) -> NDArray[Any]:
    """Returns a view of one column, or of the adjacent columns `first` to `last` on one wire."""
    values = rows[:, layout.slices[first].start : layout.slices[last or first].stop]
    return values.view(np.float64) if layout.wires[first] == "doubles" else values


def complete_rows(
    rows: Rows, layout: RowLayout, optional: Collection[str] = ()
) -> NDArray[np.bool_]:
    """Returns a mask of the rows without a NULL, a NaN or a number too large for float32.

    The columns in `optional` are not checked.
    """
    if optional or layout.names("raw"):
        whole = np.ones(len(rows), bool)
        for name in layout.slices.keys() - set(optional):
            values = values_of(rows, layout, name)
            # For a decoded column, check only the first slot, which has the value's state.
            values = values[:, :1] if layout.wires[name] == "raw" else values
            whole &= (np.abs(values) < LARGEST).all(axis=1)
        return whole
    split = layout.sections["doubles"].stop
    finite = np.isfinite(rows[:, split:])
    # Reducing short rows one by one is slow, and most tables have no missing values.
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
    # For predict, this has each row's kept columns as a text that ends in a zero byte.
    text: SpillFile | None = None
    # The names of the unseen classes that have the codes -2, -3 and so on. See `Open`.
    unseen: Sequence[str] = ()
    # The columns whose values are taken from other rows, and for each row of the file, the row that
    # it takes them from.
    shuffled: Sequence[str] = ()
    shuffled_from: Positions | None = None

    @classmethod
    def over(cls, storage: SpillFile, layout: RowLayout, text: SpillFile | None = None) -> Shard:
        mapping = storage.map() if storage.size else None
        rows = np.frombuffer(mapping or b"", np.float32).reshape(-1, layout.width)
        return cls(storage, layout, mapping, rows, np.arange(len(rows), dtype=np.uint32), text)

    def select(self, positions: Positions) -> Shard:
        return replace(self, positions=positions)

    def shuffling(self, names: Sequence[str], seed: Sequence[int]) -> Shard:
        shuffled_from = np.zeros(len(self.rows), np.uint32)
        shuffled_from[self.positions] = np.random.default_rng(seed).permutation(self.positions)
        return replace(self, shuffled=names, shuffled_from=shuffled_from)

    def take(self, positions: Positions) -> Rows:
        rows = self._take(positions)
        if self.shuffled_from is not None:
            others = self._take(self.shuffled_from[positions])
            for name in self.shuffled:
                rows[:, self.layout.slices[name]] = others[:, self.layout.slices[name]]
        return rows

    def _take(self, positions: Positions) -> Rows:
        if not self.storage.spilled or self.mapping is None:
            return self.rows.take(positions, axis=0)
        # Read the file from front to back, a window at a time, so that the disk reads sequentially
        # and few pages stay mapped.
        taken = np.empty((len(positions), self.rows.shape[1]), np.float32)
        order = np.argsort(positions)
        windows = positions[order] // max(1, _WINDOW_BYTES // self.rows.strides[0])
        for part in np.split(order, np.flatnonzero(np.diff(windows)) + 1):
            taken[part] = self.rows[positions[part]]
            self.mapping.madvise(mmap.MADV_DONTNEED)
        return taken

    def sample(self, most: int) -> Rows:
        """Returns up to `most` rows in random order, and fewer if the rows are wide."""
        count = min(len(self.positions), most, max(1, _SAMPLE_VALUES // self.layout.width))
        return self.take(np.random.default_rng(0).choice(self.positions, count, replace=False))

    def chunks(self, rows: int) -> Iterator[Rows]:
        for start in range(0, len(self.positions), rows):
            yield self.take(self.positions[start : start + rows])

    def chunks_in_any_order(self, rows: int) -> Iterator[Rows]:
        """The chunks may be views of the shard's file, so the caller must not change them."""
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
