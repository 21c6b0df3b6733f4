"""The row-weighted mean of the workers' states, a piece at a time, in float64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Header, requests
from madgpu.protocol.replies import Piece
from madgpu.worker.buffers import Buffers


class WeightedMean:
    """Positions count four-byte words.

    `layout["exact"]` lists the ranges that hold no floats; they come from the largest shard.
    `layout["moments"]` lists where each batch normalization keeps its mean and its variance.
    """

    def __init__(self, size: int, rows: Sequence[float], layout: Header) -> None:
        self.state = bytearray(size)
        self._values = np.frombuffer(self.state, np.float32)
        self._shares = np.array(rows, np.float64) / sum(rows)
        self._layout = layout
        self._spreads: list[tuple[int, NDArray[np.float64]]] = []

    def add(self, offset: int, pieces: bytes) -> None:
        words = np.frombuffer(pieces, np.float32).reshape(len(self._shares), -1)
        start = offset // 4
        stop = start + words.shape[1]
        with np.errstate(all="ignore"):
            mean = np.einsum("i,ij", self._shares, words)
            self._values[start:stop] = mean
        largest = words[self._shares.argmax()].view(np.uint32)
        for first, count in self._layout["exact"]:
            low, high = max(first, start), min(first + count, stop)
            if low < high:
                self._values.view(np.uint32)[low:high] = largest[low - start : high - start]
        for first, variance_first, count in self._layout["moments"]:
            low, high = max(first, start) - start, min(first + count, stop) - start
            if low < high:
                spread = self._shares @ (words[:, low:high] - mean[low:high]) ** 2
                self._spreads.append((variance_first + start + low - first, spread))

    def finish(self) -> bytearray:
        # The variance over all shards is their mean variance plus the variance of their means.
        for first, spread in self._spreads:
            self._values[first : first + len(spread)] += spread
        return self.state


class Merger:
    _mean: WeightedMean

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def merge(self, request: requests.Merge) -> Piece:
        if request.offset == 0:
            self._mean = WeightedMean(request.size, request.rows, request.layout)
        self._mean.add(request.offset, request.payload)
        if request.offset + len(request.payload) // len(request.rows) < request.size:
            return Piece(request.size, b"")
        return self._buffers.outgoing(self._mean.finish())
