"""A worker's part in the row-weighted mean of all the workers' states, in float64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Header, requests
from madgpu.protocol.replies import Outbox, Parcel
from madgpu.worker.buffers import Buffers, outbox

# Small enough for the processor's cache.
_PIECE_BYTES = 2**17
_HOST_MEAN, _OWN_SLICE = "host's mean", "own slice"


class WeightedMean:
    """Positions count four-byte words.

    `layout["exact"]` lists the ranges that hold no floats; they come from the largest shard.
    `layout["moments"]` lists where each batch normalization keeps its mean and its variance.
    """

    def __init__(
        self, size: int, rows: Sequence[float], layout: Header, into: memoryview | None = None
    ) -> None:
        self.state = bytearray(size) if into is None else into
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

    def finish(self) -> bytearray | memoryview:
        # The variance over all shards is their mean variance plus the variance of their means.
        for first, spread in self._spreads:
            self._values[first : first + len(spread)] += spread
        return self.state


def cuts(size: int, slices: int, layout: Header) -> list[int]:
    """The offsets that bound the slices. A variance needs its mean, so no cut parts the two."""
    words = [size // 4 * number // slices for number in range(slices + 1)]
    for mean, variance, count in layout["moments"]:
        first, end = min(mean, variance), max(mean, variance) + count
        words = [first if first < word < end else word for word in words]
    return [4 * word for word in words]


def _from(offset: int, layout: Header) -> Header:
    """The layout of the slice that starts there."""
    words = offset // 4
    return {
        "exact": [[first - words, count] for first, count in layout["exact"]],
        "moments": [[mean - words, var - words, count] for mean, var, count in layout["moments"]],
    }


def _slice_from(merger: int) -> str:
    return f"slice from {merger}"


class Merger:
    """See `db/coordinator/transfers.py`."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def _mean(
        self, name: str, states: list[memoryview], rows: Sequence[float], layout: Header
    ) -> None:
        size = len(states[0])
        mean = WeightedMean(size, rows, layout, self._buffers.create(name, size))
        for offset in range(0, size, _PIECE_BYTES):
            mean.add(offset, b"".join(state[offset : offset + _PIECE_BYTES] for state in states))
        mean.finish()

    def scatter(self, request: requests.Scatter) -> Outbox:
        buffers, mergers, own = self._buffers, request.mergers, request.own
        buffers.drop(requests.MERGED)
        if not request.rows:
            return outbox([])
        result = requests.MERGED if mergers == [own] else _HOST_MEAN
        if len(request.rows) == 1:
            buffers.rename(requests.lent_state(0), result)
        else:
            states = [buffers.take(requests.lent_state(n)) for n in range(len(request.rows))]
            self._mean(result, states, request.rows, request.layout)
        bounds = cuts(request.size, len(mergers), request.layout)
        return outbox(
            [
                Parcel(to, result, start, stop - start, _slice_from(own), 0, stop - start)
                for to, start, stop in zip(mergers, bounds, bounds[1:])
                if to != own
            ]
        )

    def reduce(self, request: requests.Reduce) -> Outbox:
        buffers, mergers, own, size = self._buffers, request.mergers, request.own, request.size
        start, stop = cuts(size, len(mergers), request.layout)[mergers.index(own) :][:2]
        if start == stop:
            return outbox([])
        rows = {merger: count for merger, count in zip(mergers, request.rows) if count}
        states = [
            buffers.take(_HOST_MEAN)[start:stop]
            if merger == own
            else buffers.take(_slice_from(merger))
            for merger in rows
        ]
        self._mean(_OWN_SLICE, states, list(rows.values()), _from(start, request.layout))
        if own in request.to:
            buffers.fill(requests.MERGED, size, start, buffers.view(_OWN_SLICE))
        others = (to for to in request.to if to != own)
        return outbox(
            [Parcel(to, _OWN_SLICE, 0, stop - start, requests.MERGED, start, size) for to in others]
        )
