"""Copies a shard's rows to the device: once if they all fit, and otherwise one chunk ahead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.worker.prefetching import prefetched
from madgpu.worker.spill_file import Cache
from madgpu.worker.workloads.keras.data.batches import Batcher, Chunk, Examples, Truths
from madgpu.worker.workloads.keras.data.shard import Positions, Rows, Shard
from madgpu.worker.workloads.keras.framework.steps import Order, Steps


class Staged(NamedTuple):
    examples: Examples
    # The indexes of the examples to use, and their truths in that order.
    order: Order
    truths: Truths


class _Resident(NamedTuple):
    shard: Shard
    identity: str
    chunk: Chunk
    device_bytes: int
    host_bytes: int


class Stager:
    def __init__(self, cache: Cache, device_bytes: int = 0, shares_memory: bool = False) -> None:
        """Rows may take up to `device_bytes` of the device's memory.

        `shares_memory` says that this memory is part of the host's.
        """
        self._cache, self._device_bytes, self._shares_memory = cache, device_bytes, shares_memory
        self._residents: list[_Resident] = []

    @property
    def keeps_rows(self) -> bool:
        return self._device_bytes > 0

    def forget(self) -> None:
        """Removes from the device the rows that an earlier model trained on."""
        self._residents = []

    def give_up(self) -> bool:
        """Stops keeping rows on the device. Returns whether any rows were there."""
        had_rows = bool(self._residents)
        self._residents, self._device_bytes = [], 0
        return had_rows

    def feed(
        self,
        shard: Shard,
        order: NDArray[np.uint32],
        batch_size: int,
        batcher: Batcher,
        steps: Steps,
        class_weights: Rows | None = None,
    ) -> Iterator[Staged]:
        """Yields the rows on the device, in chunks. `order` has indexes into `shard.positions`."""

        def prepared(positions: Positions) -> Chunk:
            examples, truths = batcher.chunk(shard.take(positions), shard.layout, class_weights)
            # A view would keep the raw rows in memory while the framework makes its own copy.
            return Chunk(examples.map(np.ascontiguousarray), truths)

        def staged(positions: Positions) -> Chunk:
            examples, truths = prepared(positions)
            return Chunk(examples.map(steps.stage), truths)

        def streamed() -> Iterator[Staged]:
            for part in _cut(
                order, batcher.chunk_rows(batch_size, most_bytes=self._cache.chunk_bytes)
            ):
                examples, truths = staged(shard.positions[part])
                yield Staged(examples, np.arange(len(part), dtype=np.int32), truths)

        if not (self.keeps_rows and len(order)) or shard.shuffled:
            return prefetched(streamed())
        weights = None if class_weights is None else class_weights.tolist()
        identity = f"{batcher.identity} {weights}"
        whole = self._resident(
            shard, identity, batcher, map(staged, _cut(shard.positions, batcher.chunk_rows(1)))
        )
        if whole is None:
            return prefetched(streamed())
        return (
            Staged(whole.examples, part.astype(np.int32), whole.truths.select(part))
            for part in _cut(order, batcher.chunk_rows(batch_size, batcher.output_bytes))
        )

    def _resident(
        self, shard: Shard, identity: str, batcher: Batcher, chunks: Iterator[Chunk]
    ) -> Chunk | None:
        for each in self._residents:
            if each.shard is shard and each.identity == identity:
                return each.chunk
        self._residents = [each for each in self._residents if each.shard is not shard]
        rows = len(shard.positions)
        device_bytes = rows * batcher.row_bytes
        # The truths stay on the host, in float64 at worst.
        host_bytes = rows * 8 * (1 + sum(label.size for label in batcher.encoding.labels))
        host_bytes += device_bytes * self._shares_memory
        device_room = self._device_bytes - sum(each.device_bytes for each in self._residents)
        host_room = self._cache.room - sum(each.host_bytes for each in self._residents)
        if device_bytes > device_room or host_bytes > host_room or rows >= 2**31:
            return None
        whole = _joined(list(prefetched(chunks)))
        self._residents.append(_Resident(shard, identity, whole, device_bytes, host_bytes))
        return whole


def _cut(order: NDArray[np.uint32], rows: int) -> Iterator[NDArray[np.uint32]]:
    return (order[start : start + rows] for start in range(0, len(order), rows))


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    columns = zip(*(chunk.examples.arrays for chunk in chunks))
    examples = chunks[0].examples.like([keras.ops.concatenate(list(each)) for each in columns])
    labels = [np.concatenate(each) for each in zip(*(chunk.truths.labels for chunk in chunks))]
    known, weights = (np.concatenate(each) for each in zip(*(c.truths[1:] for c in chunks)))
    return Chunk(examples, Truths(labels, known, weights))
