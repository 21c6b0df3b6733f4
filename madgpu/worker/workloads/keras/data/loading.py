"""Takes rows in from the database process, checks them and turns them into shards."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from madgpu.common import limits
from madgpu.common.errors import BAD_DATA, LIMIT_EXCEEDED, MadgpuError
from madgpu.model.encoders.raw import UNREADABLE
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import UNSEEN_CODE, RowLayout
from madgpu.protocol import Header, replies, requests
from madgpu.protocol.replies import Done
from madgpu.worker.job import Job
from madgpu.worker.spill_file import SpillFile
from madgpu.worker.workloads.keras.data import leaks, levels, splitting, statistics
from madgpu.worker.workloads.keras.data.fields import FieldReader
from madgpu.worker.workloads.keras.data.folds import with_folds
from madgpu.worker.workloads.keras.data.ordering import in_order
from madgpu.worker.workloads.keras.data.shard import Rows, Shard, complete_rows, values_of
from madgpu.worker.workloads.keras.data.splitting import RowKeys
from madgpu.worker.workloads.keras.messages.datasets import (
    ClassCounts,
    CountBelow,
    CountRepeats,
    Describe,
    FindLeaks,
    FindRows,
    HashValidation,
    Leaks,
    Levels,
    ListTimes,
    MeasureLevels,
    Open,
    RepeatedRows,
    RowCounts,
    RowHashes,
    Seal,
    Statistics,
    TimeQuantiles,
)
from madgpu.worker.workloads.keras.messages.reading_ahead import TakeOver

# Each row also takes memory for its hash or its key, and for its place in the rows' order.
_BOOKKEEPING_BYTES = 12


class _Scan:
    def __init__(self, job: Job, request: Open) -> None:
        self._cache = cache = job.cache
        self._input = job.input
        self.request = request
        self.encoding = Encoding.from_json(request.encoding)
        self.labelled = request.purpose != "predict"
        self.layout = RowLayout(request.layout)
        self.width = self.layout.width
        if sum(size for _, _, size in request.layout) > limits.ROW_VALUES:
            raise MadgpuError(f"a row may have {limits.ROW_VALUES} values", LIMIT_EXCEEDED)
        self.storage = SpillFile(cache)
        self.text = None if self.labelled else SpillFile(cache)
        self._received = self.incomplete = 0
        self.unseen: Counter[str] = Counter()
        self.far_outside: Counter[str] = Counter()
        features = [] if request.dataset in ("train", "validation") else self.encoding.features
        self._ranged = [each for each in features if each.usual_range]
        # Unlike an array, a file grows without being copied.
        self.fingerprints = cache.in_memory("madgpu-hashes")
        self._multipliers = np.random.default_rng(0).integers(2**64, size=self.width, dtype="u8")
        self.reader = FieldReader(request, self.encoding, self.layout, job.launch.threads)

    def store(self, batch: bytes) -> None:
        for rows, kept in self.reader.read(batch):
            if self._input.is_stopped:
                return
            self._store_rows(rows, kept)

    def _store_rows(self, rows: Rows, kept: list[bytes]) -> None:
        self._received += len(rows)
        if self._received >= 2**32:
            raise MadgpuError(
                "a worker takes at most 4 billion rows; use more workers", LIMIT_EXCEEDED
            )
        usable = self._usable(rows)
        if not usable.all():
            rows, kept = rows[usable], list(itertools.compress(kept, usable))
        for name in self.layout.names("codes"):
            self.unseen[name] += int((values_of(rows, self.layout, name) <= UNSEEN_CODE).sum())
        for each in self._ranged:
            far = each.is_far_outside(values_of(rows, self.layout, each.name))
            self.far_outside[each.name] += int(far.sum())
        if self.text:
            self.text.append(b"\0".join([*kept, b""]))
        if self.labelled:
            self.fingerprints.write(np.einsum("ij,j", rows.view(np.uint32), self._multipliers).data)
        self._cache.room -= _BOOKKEEPING_BYTES * len(rows)
        self.storage.append(rows.reshape(-1).view(np.uint8).data)

    def _usable(self, rows: Rows) -> NDArray[np.bool_]:
        complete = complete_rows(rows, self.layout, self.request.optional)
        self.incomplete += len(rows) - int(complete.sum())
        if self.request.nulls == "keep":
            return np.ones(len(rows), bool)
        # A row that cannot be decoded raises no error here. The coordinator names such a row once
        # it has the scan's counts.
        excused = complete.copy()
        for name in self.layout.names("raw"):
            excused |= values_of(rows, self.layout, name)[:, 0] == UNREADABLE
        if self.request.nulls == "error" and not excused.all():
            raise MadgpuError("a row has a NULL, NaN or infinite value", BAD_DATA)
        return complete


class Datasets:
    """A job's shards by name, and the scan that fills the next one."""

    _scan: _Scan
    _encoding: Encoding
    # All rows of the training source, including those that are held out.
    _source: Shard

    def __init__(self, job: Job) -> None:
        self._job, self._cache = job, job.cache
        self._cache.keep_room_for_chunks()
        self.shards: dict[str, Shard] = {}
        self._keys: RowKeys | None = None
        self._lent_positions: dict[str, int] = {}

    def open(self, request: Open) -> Done:
        self._scan = _Scan(self._job, request)
        self._job.input.open(self._scan.store)
        return Done()

    def _keep(self, dataset: str, shard: Shard, encoding: Encoding) -> None:
        self.shards[dataset], self._encoding = shard, encoding
        if dataset == "train":
            self._source = shard

    def take_over(self, request: TakeOver) -> Done:
        shard = self.shards[request.dataset]
        self._keep(request.dataset, shard, Encoding.from_json(request.encoding))
        in_memory = 0 if shard.storage.spilled else shard.storage.size
        self._cache.room -= in_memory + _BOOKKEEPING_BYTES * len(shard.rows)
        return Done()

    def seal(self, request: Seal) -> RowCounts:
        self._job.input.finish()
        scan = self._scan
        del self._scan
        shard = replace(Shard.over(scan.storage, scan.layout, scan.text), unseen=scan.reader.unseen)
        self._keep(scan.request.dataset, shard, scan.encoding)
        with scan.fingerprints as file:
            if request.shuffle and file.tell():
                # Rows arrive in no fixed order. Sorting them by a hash of their content makes a
                # seed always give the same result.
                file.flush()
                done = 0
                for part in in_order(np.memmap(file, np.uint64, "r")):
                    shard.positions[done : done + len(part)] = part
                    done += len(part)
        decoded = scan.reader.decoded
        return RowCounts(
            len(shard.rows),
            scan.incomplete,
            dict(+scan.unseen),
            scan.storage.spilled,
            {name: each.cut for name, each in decoded.items()},
            {name: each.unreadable for name, each in decoded.items()},
            [example for each in decoded.values() for example in each.examples],
            dict(+scan.far_outside),
        )

    def _keys_for(self, rule: CountBelow) -> RowKeys:
        if self._keys is None or not self._keys.serve(rule):
            self._keys = RowKeys(self._source, self._encoding, rule)
        return self._keys

    def count_below(self, request: CountBelow) -> ClassCounts:
        return ClassCounts(self._keys_for(request).count_below(request.thresholds))

    def count_repeats(self, request: CountRepeats) -> RepeatedRows:
        return splitting.count_repeats(self._source, self._encoding)

    def hash_validation(self, request: HashValidation) -> RowHashes:
        shard = self.shards["validation"]
        return RowHashes(splitting.sample_hashes(shard, self._encoding, request.rows))

    def find_rows(self, request: FindRows) -> RowHashes:
        return RowHashes(splitting.find_rows(self._source, self._encoding, request.hashes))

    def list_times(self, request: ListTimes) -> TimeQuantiles:
        return splitting.list_times(self._source)

    def _held_out_by(self, rule: Header) -> NDArray[np.bool_]:
        if "cutoff" in rule:
            return np.asarray(splitting.times_of(self._source) >= rule["cutoff"])
        return self._keys_for(CountBelow(**rule)).below(rule["thresholds"])

    def describe(self, request: Describe) -> Statistics:
        shard, held_out_columns = self._source, {}
        folds = {name: rule["folds"] for name, rule in request.holdouts.items() if "folds" in rule}
        masks = {n: self._held_out_by(r) for n, r in request.holdouts.items() if n not in folds}
        self._keys = None
        for dataset, mask in masks.items():
            chosen = mask[shard.positions]
            self.shards[dataset] = shard.select(shard.positions[chosen])
            shard = shard.select(shard.positions[~chosen])
        for dataset, rule in folds.items():
            keys = RowKeys(self._source, self._encoding, CountBelow(**rule))
            shard = self.shards[dataset] = with_folds(shard, keys, self._cache)
        held_out = {name: len(self.shards[name].positions) for name in request.holdouts}
        self.shards["train"] = shard
        if "validation" in held_out:
            classes = [each for each in self._encoding.labels if each.has_classes]
            held_out_columns = statistics.describe(self.shards["validation"], classes)
        wanted = set(request.columns)
        columns = [each for each in self._encoding.columns(labelled=True) if each.name in wanted]
        measured = statistics.describe(shard, columns)
        return Statistics(len(shard.positions), held_out, measured, held_out_columns)

    def measure_levels(self, request: MeasureLevels) -> Levels:
        encoding = Encoding.from_json(request.encoding)
        return levels.measure(self.shards["train"], encoding, request.feature)

    def find_leaks(self, request: FindLeaks) -> Leaks:
        return Leaks(leaks.find(self.shards["train"], self._encoding))

    def lend(self, request: requests.Lend) -> replies.LentShard:
        """Hands a shard to another worker on this host, which then reads the same pages."""
        shard = self.shards[request.dataset]
        if request.dataset not in self._lent_positions:
            file = self._cache.in_memory("madgpu-order")
            file.write(shard.positions.data)
            file.flush()
            self._lent_positions[request.dataset] = file.fileno()
        descriptors = [shard.storage.file.fileno(), self._lent_positions[request.dataset]]
        return replies.LentShard(shard.layout.columns, shard.storage.spilled, descriptors)

    def adopt(self, request: requests.Adopt) -> Done:
        rows, order = (
            SpillFile(self._cache, self._cache.adopt(descriptor), request.spilled)
            for descriptor in request.descriptors
        )
        positions = np.frombuffer(order.map() if order.size else b"", np.uint32)
        self.shards[request.dataset] = Shard.over(rows, RowLayout(request.layout)).select(positions)
        return Done()
