"""The keys by which rows are held out: see `model/training/holdout.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import UNSEEN
from madgpu.model.encoders.dividers import DIVIDER
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import RowLayout
from madgpu.model.training.holdout import FEWEST_DIFFERENT_ROWS, KEY_BITS, are_frequent
from madgpu.worker.workloads.keras.data.shard import Rows, Shard, values_of
from madgpu.worker.workloads.keras.messages.datasets import CountBelow, RepeatedRows, TimeQuantiles

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BITS = np.uint64(KEY_BITS)
_SAMPLE_ROWS, _TIME_QUANTILES = 20_000, 1024
# A numeric column with more distinct values than this is not treated as a category, and its values
# are not expected to repeat by chance.
_FEW_NUMBERS = 128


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
    for rows in shard.chunks_in_any_order(max(1, 2**18 // shard.layout.width)):
        own = _hashes(rows, shard.layout, encoding.columns(True), {})
        found.update(own[wanted.take(wanted.searchsorted(own), mode="clip") == own].tolist())
    return sorted(found)


def times_of(shard: Shard) -> NDArray[np.float64]:
    """Returns each row's time, in the order of the shard's file."""
    whole = shard.select(np.arange(len(shard.rows), dtype=np.uint32))
    chunks = whole.chunks(max(1, 2**18 // shard.layout.width))
    parts = [values_of(rows, shard.layout, DIVIDER)[:, 0].copy() for rows in chunks]
    times = np.concatenate([np.empty(0), *parts])
    return np.where(np.isfinite(times), times, np.nan)


def list_times(shard: Shard) -> TimeQuantiles:
    times = times_of(shard)
    times = np.sort(times[~np.isnan(times)])
    places = np.linspace(0, len(times) - 1, min(len(times), _TIME_QUANTILES)).round().astype(int)
    return TimeQuantiles(len(times), times[places].tolist())


class RowKeys:
    def __init__(self, shard: Shard, encoding: Encoding, rule: CountBelow) -> None:
        self._rule = rule
        count, layout = len(shard.rows), shard.layout
        encoders = _without_classes(encoding) if rule.unit == "features" else encoding.columns(True)
        hashes, classes = np.zeros(count, np.uint64), np.zeros(count, np.uint64)
        are_apart = np.full(count, rule.unit == "copy")
        step = max(1, 2**18 // layout.width)
        for start in range(0, count, step):
            rows = shard.take(np.arange(start, min(start + step, count), dtype=np.uint32))
            own = _hashes(rows, layout, encoders, rule.known)
            if rule.unit == "group":
                # A row without a group is keyed by its own content.
                groups = values_of(rows, layout, DIVIDER)[:, 0]
                own = np.where(np.isnan(groups), own, np.nan_to_num(groups).astype(np.uint64))
            hashes[start : start + step] = own
            if rule.frequent:
                kinds = _hashes(rows, layout, _without_classes(encoding), rule.known)
                are_apart[start : start + step] |= np.isin(kinds, np.array(rule.frequent, "u8"))
            if rule.label:
                classes[start : start + step] = values_of(rows, layout, rule.label)[:, 0]
        order = np.flatnonzero(are_apart)
        order = order[np.argsort(hashes[order])]
        numbers = np.arange(len(order)) - hashes[order].searchsorted(hashes[order])
        hashes[order] += _GOLDEN * numbers.view(np.uint64)
        keys = _mixed(_mixed(hashes) + np.uint64(rule.seed)) >> np.uint64(64 - KEY_BITS)
        # Each element has a row's class in its high bits, and its key in the low bits. They are in
        # the order of the shard's file.
        self._keys: Hashes = classes << _BITS | keys

    def serve(self, rule: CountBelow) -> bool:
        """Whether these keys can be reused for the rule. Its thresholds do not matter."""
        own = self._rule
        return (own.seed, own.label, own.unit) == (rule.seed, rule.label, rule.unit)

    def below(self, thresholds: Sequence[int]) -> NDArray[np.bool_]:
        bounds = (np.arange(len(thresholds), dtype=np.uint64) << _BITS) + np.array(
            thresholds, np.uint64
        )
        return np.asarray(self._keys < bounds[self._keys >> _BITS])

    def count_below(self, thresholds: Sequence[int]) -> list[int]:
        classes = (self._keys[self.below(thresholds)] >> _BITS).astype(np.intp)
        return list(np.bincount(classes, minlength=len(thresholds)).tolist())
