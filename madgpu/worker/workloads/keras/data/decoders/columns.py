"""Decodes one column of a scan, and counts the values that were cut or unreadable."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from madgpu.model.encoders import raw
from madgpu.worker.workloads.keras.data.decoders import decoder_class
from madgpu.worker.workloads.keras.data.shard import Rows

_EXAMPLES = 3
# Each thread may hold a whole picture in memory.
_MOST_THREADS = 8


class DecodedColumn:
    def __init__(self, encoder: raw.Raw, threads: int) -> None:
        self._decoder = decoder_class(encoder)(encoder)
        self._threads = min(threads, _MOST_THREADS) if self._decoder.is_parallel else 1
        # See `RowCounts`.
        self.cut = self.unreadable = 0
        self.examples: list[tuple[str, str, int, str]] = []

    def decode(self, fields: list[bytes]) -> Rows:
        decode, encoder = self._decoder.decode, self._decoder.encoder
        rows = np.empty((len(fields), encoder.wire_size), np.float32)
        if self._threads > 1:
            with ThreadPoolExecutor(self._threads) as pool:
                faults = list(pool.map(decode, fields, rows))
        else:
            faults = list(map(decode, fields, rows))
        self.cut += int((rows[:, 0] == raw.CUT).sum())
        for field, fault in zip(fields, faults):
            self.unreadable += fault is not None
            if fault and len(self.examples) < _EXAMPLES:
                digest = hashlib.md5(field, usedforsecurity=False).hexdigest()
                self.examples.append((encoder.name, fault, len(field), digest))
        return rows
