"""A worker's part in averaging all the workers' states, weighted by rows, in float64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Header
from madgpu.protocol.replies import Outbox, Packet
from madgpu.worker.buffers import Buffers, outbox
from madgpu.worker.workloads.keras.messages.training import MERGED, Reduce, Scatter, lent_state

# States are averaged in pieces that are small enough for the processor's cache.
_PIECE_BYTES = 2**17
_HOST_MEAN, _OWN_SLICE = "host's mean", "own slice"


class WeightedMean:
    """Averages several states, a piece at a time. Positions are counted in slots of four bytes.

    `layout["exact"]` lists the ranges that hold no floats. These are not averaged, but copied from
    the state with the most rows. `layout["moments"]` lists where each batch normalization keeps its
    mean and its variance.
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
        slots = np.frombuffer(pieces, np.float32).reshape(len(self._shares), -1)
        start = offset // 4
        stop = start + slots.shape[1]
        with np.errstate(all="ignore"):
            mean = np.einsum("i,ij", self._shares, slots)
            self._values[start:stop] = mean
        largest = slots[self._shares.argmax()].view(np.uint32)
        for first, count in self._layout["exact"]:
            low, high = max(first, start), min(first + count, stop)
            if low < high:
                self._values.view(np.uint32)[low:high] = largest[low - start : high - start]
        for first, variance_first, count in self._layout["moments"]:
            low, high = max(first, start) - start, min(first + count, stop) - start
            if low < high:
                spread = self._shares @ (slots[:, low:high] - mean[low:high]) ** 2
                self._spreads.append((variance_first + start + low - first, spread))

    def finish(self) -> bytearray | memoryview:
        # The variance over all shards is their mean variance plus the variance of their means.
        for first, spread in self._spreads:
            self._values[first : first + len(spread)] += spread
        return self.state


def cuts(size: int, slices: int, layout: Header) -> list[int]:
    """Returns the byte offsets at which a state is cut into slices.

    Merging a variance needs its mean, so no cut separates the two.
    """
    slots = [size // 4 * number // slices for number in range(slices + 1)]
    for mean, variance, count in layout["moments"]:
        first, end = min(mean, variance), max(mean, variance) + count
        slots = [first if first < slot < end else slot for slot in slots]
    return [4 * slot for slot in slots]


def _from(offset: int, layout: Header) -> Header:
    """Returns the layout of the slice that starts at this byte offset."""
    slots = offset // 4
    return {
        "exact": [[first - slots, count] for first, count in layout["exact"]],
        "moments": [[mean - slots, var - slots, count] for mean, var, count in layout["moments"]],
    }


def _slice_from(merger: int) -> str:
    return f"slice from {merger}"


class Merger:
    """Answers `Scatter` and `Reduce`, which `db/coordinator/training/merging.py` sends."""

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

    def scatter(self, request: Scatter) -> Outbox:
        buffers, mergers, own = self._buffers, request.mergers, request.own
        buffers.drop(MERGED)
        if not request.rows:
            return outbox([])
        result = MERGED if mergers == [own] else _HOST_MEAN
        if len(request.rows) == 1:
            buffers.rename(lent_state(0), result)
        else:
            states = [buffers.take(lent_state(n)) for n in range(len(request.rows))]
            self._mean(result, states, request.rows, request.layout)
        bounds = cuts(request.size, len(mergers), request.layout)
        return outbox(
            [
                Packet(to, result, start, stop - start, _slice_from(own), 0, stop - start)
                for to, start, stop in zip(mergers, bounds, bounds[1:])
                if to != own
            ]
        )

    def reduce(self, request: Reduce) -> Outbox:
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
            buffers.fill(MERGED, size, start, buffers.view(_OWN_SLICE))
        others = (to for to in request.to if to != own)
        return outbox(
            [Packet(to, _OWN_SLICE, 0, stop - start, MERGED, start, size) for to in others]
        )
