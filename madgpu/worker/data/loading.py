"""Takes rows in from the database process, checks them and turns them into shards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.errors import BAD_DATA, LIMIT_EXCEEDED, MadgpuError
from madgpu.model import limits
from madgpu.model.encoders.encoding import Encoding, Field
from madgpu.protocol import Header, replies, requests
from madgpu.protocol.replies import Done
from madgpu.protocol.row_buffer import UNSEEN_CODE, RowBuffer
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.data.spill_file import Cache, SpillFile

# Larger arrays, and those of several axes, are images or signals. Scaling their elements apart
# would blow up the ones that hardly vary, so they share one mean and deviation.
_LARGEST_SCALED_BY_ELEMENT = 256


class _Scan:
    def __init__(self, cache: Cache, request: requests.Open) -> None:
        self.request = request
        self.encoding = Encoding.from_json(request.encoding)
        self.labelled = request.purpose != "predict"
        self.width = self.encoding.row_width(self.labelled)
        if self.width > limits.ROW_VALUES:
            raise MadgpuError(f"a row may have {limits.ROW_VALUES} values", LIMIT_EXCEEDED)
        self.slices = self.encoding.row_slices(self.labelled)
        self.storage = SpillFile(cache)
        self.text = None if self.labelled else SpillFile(cache)
        self._received = self.incomplete = self.unseen = 0
        self.fingerprints = bytearray()
        self._multipliers = np.random.default_rng(0).integers(2**64, size=self.width, dtype="u8")
        self.buffer_file = cache.in_memory()
        self.buffer_file.truncate(RowBuffer.file_size(self.width))
        self._buffer = RowBuffer(self.buffer_file.fileno(), self.width)

    def drain(self, more_text: bytes) -> None:
        rows: Rows = np.frombuffer(self._buffer.rows(), np.float32).reshape(-1, self.width)
        self._received += len(rows)
        if self._received >= 2**32:
            raise MadgpuError("a worker can take 4 billion rows; use more", LIMIT_EXCEEDED)
        usable = self._usable(rows)
        text = self._buffer.text() + more_text
        if not usable.all():
            rows = rows[usable]
            text = b"".join(line + b"\0" for line in itertools.compress(text.split(b"\0"), usable))
        if self.text:
            self.text.append(text)
        if self.request.purpose == "train":
            self.fingerprints += np.einsum("ij,j", rows.view(np.uint32), self._multipliers).data
        self.storage.append(rows.reshape(-1).view(np.uint8).data)
        self._buffer.clear()

    def _usable(self, rows: Rows) -> NDArray[np.bool_]:
        complete = np.asarray(np.isfinite(rows).all(axis=1))
        self.incomplete += len(rows) - int(complete.sum())
        if self.request.nulls == "keep":
            return np.ones(len(rows), bool)
        if self.request.nulls == "error" and not complete.all():
            raise MadgpuError("a row has a NULL, NaN or infinite value", BAD_DATA)
        usable = complete.copy()
        for label in self.encoding.labels if self.labelled else ():
            if label.values is not None:
                usable &= rows[:, self.slices[label.name].start] != UNSEEN_CODE
        self.unseen += int(complete.sum() - usable.sum())
        return usable


class Datasets:
    """A job's shards by name, and the scan that fills the next one."""

    _scan: _Scan

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.shards: dict[str, Shard] = {}
        self._lent_positions: dict[str, int] = {}

    def open(self, request: requests.Open) -> Done:
        self._scan = _Scan(self._cache, request)
        return Done()

    def stream(self, request: requests.Stream) -> replies.RowChannel:
        scan = self._scan
        fields = scan.encoding.row_fields(scan.labelled)
        vocabularies = [field.values for field in fields if field.values is not None]
        descriptors = [scan.buffer_file.fileno()]
        return replies.RowChannel(scan.width, vocabularies, not scan.labelled, descriptors)

    def drain(self, request: requests.Drain) -> Done:
        self._scan.drain(request.payload)
        return Done()

    def seal(self, request: requests.Seal) -> replies.RowCounts:
        scan = self._scan
        del self._scan
        scan.drain(b"")
        scan.buffer_file.close()
        shard = Shard.over(scan.storage, scan.width, scan.text)
        held_out, columns = 0, {}
        if scan.request.purpose == "train":
            if request.shuffle:
                # Rows arrive in no fixed order. Ordered by their content, a seed gives one result.
                order = np.argsort(np.frombuffer(scan.fingerprints, np.uint64))
                scan.fingerprints.clear()
                shard.positions[:] = order
                del order
            if request.validation_split:
                shard, self.shards["validation"] = _split(shard, request)
                held_out = len(self.shards["validation"].positions)
            columns = _describe(shard, scan, request.measure)
        self.shards[scan.request.dataset] = shard
        rows, spilled = len(shard.positions), scan.storage.spilled
        return replies.RowCounts(rows, held_out, scan.incomplete, scan.unseen, spilled, columns)

    def lend(self, request: requests.Lend) -> replies.LentShard:
        """Hands a shard to another worker on this host, which then reads the same pages."""
        shard = self.shards[request.dataset]
        if request.dataset not in self._lent_positions:
            file = self._cache.in_memory()
            file.write(shard.positions.data)
            file.flush()
            self._lent_positions[request.dataset] = file.fileno()
        descriptors = [shard.storage.file.fileno(), self._lent_positions[request.dataset]]
        return replies.LentShard(shard.rows.shape[1], shard.storage.spilled, descriptors)

    def adopt(self, request: requests.Adopt) -> Done:
        rows, order = (
            SpillFile(self._cache, self._cache.adopt(descriptor), request.spilled)
            for descriptor in request.descriptors
        )
        positions = np.frombuffer(order.map() if order.size else b"", np.uint32)
        self.shards[request.dataset] = Shard.over(rows, request.width).select(positions)
        return Done()


def _split(shard: Shard, request: requests.Seal) -> tuple[Shard, Shard]:
    count = len(shard.positions)
    held_out = min(max(1, round(count * request.validation_split)), max(0, count - 1))
    chosen = np.random.default_rng(request.seed).permutation(count) < held_out
    return shard.select(shard.positions[~chosen]), shard.select(shard.positions[chosen])


def _describe(shard: Shard, scan: _Scan, names: Sequence[str]) -> dict[str, Header]:
    """The named columns' class counts, or their mean and variance."""
    fields = [field for field in scan.encoding.row_fields(True) if field.name in names]
    if not fields or not len(shard.positions):
        return {}
    counts = {f.name: np.zeros(len(f.values), np.int64) for f in fields if f.values is not None}
    # Sums are taken around the first row, so that a large mean does not swallow the variance.
    origin = shard.take(shard.positions[:1])[0].astype(np.float64)
    total, squares = np.zeros(scan.width), np.zeros(scan.width)
    for rows in shard.select(np.sort(shard.positions)).chunks(max(1, 2**17 // scan.width)):
        for name, tally in counts.items():
            codes = rows[:, scan.slices[name].start].astype(np.int64)
            tally += np.bincount(codes, minlength=len(tally))
        centred = rows - origin
        total += centred.sum(axis=0)
        squares += np.einsum("ij,ij->j", centred, centred)
    shift = total / len(shard.positions)
    mean, variance = origin + shift, np.maximum(squares / len(shard.positions) - shift**2, 0)
    columns: Header = {name: {"counts": tally.tolist()} for name, tally in counts.items()}
    for field in fields:
        if field.values is None:
            where = scan.slices[field.name]
            columns[field.name] = _moments(field, mean[where], variance[where])
    return columns


def _moments(field: Field, mean: NDArray[Any], variance: NDArray[Any]) -> Header:
    if len(field.shape or []) > 1 or field.size > _LARGEST_SCALED_BY_ELEMENT:
        return {"mean": [mean.mean()], "variance": [variance.mean() + mean.var()]}
    return {"mean": mean.tolist(), "variance": variance.tolist()}
