"""The keys by which rows are held out: see `model/holdout.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.encoding import Encoding
from madgpu.model.holdout import KEY_BITS
from madgpu.protocol.row_buffer import RowLayout
from madgpu.worker.data.shard import Rows, Shard, values_of

Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BITS = np.uint64(KEY_BITS)


def _mixed(words: Words) -> Words:
    """SplitMix64's finalizer. Stored models depend on these keys, so they must never change."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def _numbers(rows: Rows, layout: RowLayout, name: str) -> NDArray[Any]:
    values = values_of(rows, layout, name)
    return values.view(np.uint32) if layout.wires[name] == "raw" else values


class RowKeys:
    def __init__(self, shard: Shard, encoding: Encoding, seed: int, label: str | None) -> None:
        self.label = label
        count, layout = len(shard.rows), shard.layout
        hashes, classes = np.zeros(count, np.uint64), np.zeros(count, np.uint64)
        step = max(1, 2**18 // layout.width)
        for start in range(0, count, step):
            rows = shard.take(np.arange(start, min(start + step, count), dtype=np.uint32))
            # As float64 and in the model's order, so that a wider type does not change a key.
            columns = [_numbers(rows, layout, each.name) for each in encoding.columns(True)]
            words = np.concatenate(columns, axis=1, dtype=np.float64).view(np.uint64)
            words += _GOLDEN * np.arange(1, words.shape[1] + 1, dtype=np.uint64)
            hashes[start : start + step] = _mixed(words).sum(axis=1)
            if label:
                classes[start : start + step] = values_of(rows, layout, label)[:, 0]
        # Copies of a row are numbered, or a table of few distinct rows could not be split.
        order = np.argsort(hashes)
        ordered = hashes[order]
        hashes[order] += _GOLDEN * (np.arange(count) - ordered.searchsorted(ordered)).view(
            np.uint64
        )
        keys = _mixed(_mixed(hashes) + np.uint64(seed)) >> np.uint64(64 - KEY_BITS)
        # In the order of the shard's file: each row's class, and then its key.
        self._keys: Words = classes << _BITS | keys

    def below(self, thresholds: Sequence[int]) -> NDArray[np.bool_]:
        bounds = (np.arange(len(thresholds), dtype=np.uint64) << _BITS) + np.array(
            thresholds, np.uint64
        )
        return np.asarray(self._keys < bounds[self._keys >> _BITS])

    def count_below(self, thresholds: Sequence[int]) -> list[int]:
        classes = (self._keys[self.below(thresholds)] >> _BITS).astype(np.intp)
        return list(np.bincount(classes, minlength=len(thresholds)).tolist())
