"""The keys by which rows are held out: see `model/training/holdout.py`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import UNSEEN
from madgpu.model.encoders.dividers import DIVIDER
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import RowLayout
from madgpu.model.training.holdout import FEWEST_DIFFERENT_ROWS, KEY_BITS, are_frequent
from madgpu.worker.workloads.keras.data.ordering import Hashes, in_order
from madgpu.worker.workloads.keras.data.shard import Positions, Rows, Shard, values_of
from madgpu.worker.workloads.keras.messages.datasets import CountBelow, RepeatedRows, TimeQuantiles

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BITS = np.uint64(KEY_BITS)
_SAMPLE_ROWS, _TIME_QUANTILES = 20_000, 1024
# A numeric column with more distinct values than this is not treated as a category, and its values
# are not expected to repeat by chance.
_FEW_NUMBERS = 128
_BLOCK_VALUES = 2**18


def _mixed(bits: Hashes) -> Hashes:
    """SplitMix64's finalizer. Stored models depend on these keys, so they must never change."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def _numbers(rows: Rows, layout: RowLayout, encoder: Encoder, known: int | None) -> NDArray[Any]:
    values = values_of(rows, layout, encoder.name)
    if known is None:
        return values.view(np.uint32) if layout.wires[encoder.name] == "raw" else values
    if encoder.statistic == "marks":
        return np.hstack([values[:, :known], values[:, -1:]])
    return np.where(values >= known, UNSEEN, values)


def _hashes(
    rows: Rows, layout: RowLayout, encoders: Sequence[Encoder], known: Mapping[str, int]
) -> Hashes:
    # Values are hashed as float64 and in the model's order, so a wider type changes no key.
    columns = [_numbers(rows, layout, each, known.get(each.name)) for each in encoders]
    bits = np.concatenate(columns, axis=1, dtype=np.float64).view(np.uint64)
    bits += _GOLDEN * np.arange(1, bits.shape[1] + 1, dtype=np.uint64)
    return np.asarray(_mixed(bits).sum(axis=1))


def _without_classes(encoding: Encoding) -> list[Encoder]:
    return [*encoding.features, *(e for e in encoding.labels if not e.has_classes)]


def count_repeats(shard: Shard, encoding: Encoding) -> RepeatedRows:
    rows, layout, encoders = shard.sample(_SAMPLE_ROWS), shard.layout, _without_classes(encoding)
    alike, whole = (_hashes(rows, layout, own, {}) for own in (encoders, encoding.columns(True)))
    different, counts = np.unique(alike, return_counts=True)
    _, classes = np.unique(alike[np.unique(whole, return_index=True)[1]], return_counts=True)
    frequent = are_frequent(counts, classes > 1, len(rows))
    possible = 1.0
    for each in encoders:
        values = values_of(rows, layout, each.name)
        count = len(np.unique(values)) if each.wire_size == 1 else math.inf
        possible *= count if count <= _FEW_NUMBERS or layout.wires[each.name] == "codes" else 1e9
        possible = min(possible, 1e9)
    repeats = {"rows": len(rows), "different": len(different), "possible": possible}
    repeats["mixed"] = int(counts[(classes > 1) & ~frequent].sum())
    repeats["frequent"] = different[frequent].tolist()
    return RepeatedRows(repeats, different[:FEWEST_DIFFERENT_ROWS].tolist())


def sample_hashes(shard: Shard, encoding: Encoding, rows: int) -> list[int]:
    return list(_hashes(shard.sample(rows), shard.layout, encoding.columns(True), {}).tolist())


def find_rows(shard: Shard, encoding: Encoding, hashes: Sequence[int]) -> list[int]:
    wanted, found = np.unique(np.array(hashes, np.uint64)), set()
    for rows in shard.chunks_in_any_order(max(1, _BLOCK_VALUES // shard.layout.width)):
        own = _hashes(rows, shard.layout, encoding.columns(True), {})
        found.update(own[wanted.take(wanted.searchsorted(own), mode="clip") == own].tolist())
    return sorted(found)


def _blocks(count: int, size: int = _BLOCK_VALUES) -> Iterator[slice]:
    """Work is done a block at a time, so that no temporary array has an element for every row."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _in_file_order(shard: Shard) -> Iterator[tuple[slice, Rows]]:
    for block in _blocks(len(shard.rows), max(1, _BLOCK_VALUES // shard.layout.width)):
        yield block, shard.take(np.arange(block.start, block.stop, dtype=np.uint32))


def times_of(shard: Shard) -> NDArray[np.float64]:
    """Returns each row's time, in the order of the shard's file."""
    times = np.empty(len(shard.rows))
    for block, rows in _in_file_order(shard):
        own = values_of(rows, shard.layout, DIVIDER)[:, 0]
        times[block] = np.where(np.isfinite(own), own, np.nan)
    return times


def list_times(shard: Shard) -> TimeQuantiles:
    times = times_of(shard)
    # Sorting puts the NaNs last.
    times.sort()
    times = times[: times.searchsorted(np.nan)]
    places = np.linspace(0, len(times) - 1, min(len(times), _TIME_QUANTILES)).round().astype(int)
    return TimeQuantiles(len(times), times[places].tolist())


class RowKeys:
    def __init__(self, shard: Shard, encoding: Encoding, rule: CountBelow) -> None:
        self._rule = rule
        count, layout = len(shard.rows), shard.layout
        encoders = _without_classes(encoding) if rule.unit == "features" else encoding.columns(True)
        hashes, classes = np.zeros(count, np.uint64), np.zeros(count, np.uint16)
        are_apart = np.full(count, rule.unit == "copy")
        for block, rows in _in_file_order(shard):
            own = _hashes(rows, layout, encoders, rule.known)
            if rule.unit == "group":
                # A row without a group is keyed by its own content.
                groups = values_of(rows, layout, DIVIDER)[:, 0]
                own = np.where(np.isnan(groups), own, np.nan_to_num(groups).astype(np.uint64))
            hashes[block] = own
            if rule.frequent:
                kinds = _hashes(rows, layout, _without_classes(encoding), rule.known)
                are_apart[block] |= np.isin(kinds, np.array(rule.frequent, "u8"))
            if rule.label:
                classes[block] = values_of(rows, layout, rule.label)[:, 0]
        for order in in_order(hashes, are_apart):
            own = hashes[order]
            numbers = np.arange(len(order)) - own.searchsorted(own)
            hashes[order] = own + _GOLDEN * numbers.view(np.uint64)
        for block in _blocks(count):
            keys = _mixed(_mixed(hashes[block]) + np.uint64(rule.seed)) >> np.uint64(64 - KEY_BITS)
            hashes[block] = classes[block].astype(np.uint64) << _BITS | keys
        # Each element has a row's class in its high bits, and its key in the low bits. They are in
        # the order of the shard's file.
        self._keys: Hashes = hashes

    def serve(self, rule: CountBelow) -> bool:
        """Whether these keys can be reused for the rule. Its thresholds do not matter."""
        own = self._rule
        return (own.seed, own.label, own.unit) == (rule.seed, rule.label, rule.unit)

    def below(self, thresholds: Sequence[int]) -> NDArray[np.bool_]:
        bounds = (np.arange(len(thresholds), dtype=np.uint64) << _BITS) + np.array(
            thresholds, np.uint64
        )
        below = np.empty(len(self._keys), bool)
        for block in _blocks(len(below)):
            below[block] = self._keys[block] < bounds[self._keys[block] >> _BITS]
        return below

    def folds(self, positions: Positions, count: int) -> Hashes:
        return self._keys[positions] % np.uint64(count)

    def count_below(self, thresholds: Sequence[int]) -> list[int]:
        below, counts = self.below(thresholds), np.zeros(len(thresholds), np.intp)
        for block in _blocks(len(below)):
            classes = (self._keys[block][below[block]] >> _BITS).astype(np.intp)
            counts += np.bincount(classes, minlength=len(thresholds))
        return list(counts.tolist())
