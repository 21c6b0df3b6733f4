"""Takes rows in from the database process, checks them and turns them into shards."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from madgpu.errors import BAD_DATA, LIMIT_EXCEEDED, MadgpuError
from madgpu.model import limits
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.raw import UNREADABLE
from madgpu.protocol import replies, requests
from madgpu.protocol.replies import Done
from madgpu.protocol.row_buffer import UNSEEN_CODE, RowBuffer, RowLayout
from madgpu.worker.data import leaks, statistics
from madgpu.worker.data.fields import FieldReader
from madgpu.worker.data.shard import Rows, Shard, complete_rows, values_of
from madgpu.worker.data.spill_file import Cache, SpillFile
from madgpu.worker.data.splitting import RowKeys

# While the main thread traces the model, this one gets little of the interpreter.
_BACKLOG_BYTES = 64 * 2**20


class _Scan:
    def __init__(self, cache: Cache, request: requests.Open, threads: int) -> None:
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
        self.fingerprints = bytearray()
        self._multipliers = np.random.default_rng(0).integers(2**64, size=self.width, dtype="u8")
        self.buffer_file = cache.in_memory()
        self.buffer_file.truncate(RowBuffer.FILE_SIZE)
        self._buffer = RowBuffer(self.buffer_file.fileno())
        self.reader = FieldReader(request, self.encoding, self.layout, threads)
        self._thread = ThreadPoolExecutor(1)
        self._cache, self._stopped = cache, False
        # Each batch that is not yet stored, with its size.
        self._backlog: deque[tuple[Future[None], int]] = deque()

    def drain(self, more: bytes) -> None:
        """The scan goes on while these rows are stored. Their error is that of a later call."""
        batch = self._buffer.take() + more
        self.wait(min(_BACKLOG_BYTES, self._cache.room // 16))
        self._backlog.append((self._thread.submit(self._store, batch), len(batch)))

    def wait(self, allowed_bytes: int = -1) -> None:
        backlog = self._backlog
        while backlog and (backlog[0][0].done() or sum(n for _, n in backlog) > allowed_bytes):
            backlog[0][0].result()
            backlog.popleft()

    def stop(self) -> None:
        self._stopped = True
        self._thread.shutdown(cancel_futures=True)

    def _store(self, batch: bytes) -> None:
        for rows, kept in self.reader.read(batch):
            if self._stopped:
                return
            self._store_rows(rows, kept)

    def _store_rows(self, rows: Rows, kept: list[bytes]) -> None:
        self._received += len(rows)
        if self._received >= 2**32:
            raise MadgpuError("a worker can take 4 billion rows; use more", LIMIT_EXCEEDED)
        usable = self._usable(rows)
        if not usable.all():
            rows, kept = rows[usable], list(itertools.compress(kept, usable))
        for name in self.layout.names("codes"):
            self.unseen[name] += int((values_of(rows, self.layout, name) <= UNSEEN_CODE).sum())
        if self.text:
            self.text.append(b"\0".join([*kept, b""]))
        if self.labelled:
            self.fingerprints += np.einsum("ij,j", rows.view(np.uint32), self._multipliers).data
        self.storage.append(rows.reshape(-1).view(np.uint8).data)

    def _usable(self, rows: Rows) -> NDArray[np.bool_]:
        complete = complete_rows(rows, self.layout, self.request.optional)
        self.incomplete += len(rows) - int(complete.sum())
        if self.request.nulls == "keep":
            return np.ones(len(rows), bool)
        # The coordinator names a row that cannot be decoded once it has the scan's counts.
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

    def __init__(self, cache: Cache, threads: int) -> None:
        self._cache, self._threads = cache, threads
        self.shards: dict[str, Shard] = {}
        self._keys: RowKeys | None = None
        self._lent_positions: dict[str, int] = {}

    def close(self) -> None:
        if hasattr(self, "_scan"):
            self._scan.stop()

    def open(self, request: requests.Open) -> Done:
        self._scan = _Scan(self._cache, request, self._threads)
        return Done()

    def stream(self, request: requests.Stream) -> replies.RowChannel:
        return replies.RowChannel([self._scan.buffer_file.fileno()])

    def drain(self, request: requests.Drain) -> Done:
        self._scan.drain(request.payload)
        return Done()

    def seal(self, request: requests.Seal) -> replies.RowCounts:
        scan = self._scan
        scan.drain(b"")
        scan.wait()
        scan.stop()
        del self._scan
        scan.buffer_file.close()
        shard = replace(Shard.over(scan.storage, scan.layout, scan.text), unseen=scan.reader.unseen)
        self.shards[scan.request.dataset] = shard
        self._encoding = scan.encoding
        if request.shuffle:
            # Rows arrive in no fixed order. Ordered by their content, a seed gives one result.
            shard.positions[:] = np.argsort(np.frombuffer(scan.fingerprints, np.uint64))
        decoded = scan.reader.decoded
        return replies.RowCounts(
            len(shard.rows),
            scan.incomplete,
            dict(+scan.unseen),
            scan.storage.spilled,
            {name: each.cut for name, each in decoded.items()},
            {name: each.unreadable for name, each in decoded.items()},
            [example for each in decoded.values() for example in each.examples],
        )

    def _keys_for(self, request: requests.CountBelow) -> RowKeys:
        if self._keys is None or self._keys.label != request.label:
            self._keys = RowKeys(self.shards["train"], self._encoding, request.seed, request.label)
        return self._keys

    def count_below(self, request: requests.CountBelow) -> replies.ClassCounts:
        return replies.ClassCounts(self._keys_for(request).count_below(request.thresholds))

    def describe(self, request: requests.Describe) -> replies.Statistics:
        shard = self.shards["train"]
        rows = len(shard.positions)
        if request.holdout:
            holdout = requests.CountBelow(**request.holdout)
            chosen = self._keys_for(holdout).below(holdout.thresholds)[shard.positions]
            self._keys = None
            self.shards["validation"] = shard.select(shard.positions[chosen])
            self.shards["train"] = shard = shard.select(shard.positions[~chosen])
        wanted = set(request.columns)
        columns = [each for each in self._encoding.columns(labelled=True) if each.name in wanted]
        left, held_out = len(shard.positions), {}
        if request.holdout:
            classes = [each for each in self._encoding.labels if isinstance(each, Categories)]
            held_out = statistics.describe(self.shards["validation"], classes)
        return replies.Statistics(left, rows - left, statistics.describe(shard, columns), held_out)

    def find_leaks(self, request: requests.FindLeaks) -> replies.Leaks:
        return replies.Leaks(leaks.find(self.shards["train"], self._encoding))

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
