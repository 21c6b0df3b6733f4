"""Decides when rows must move between segments for a job, and how they are split."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A round lasts as long as its largest shard.
_LARGEST_OVER_MEAN = 1.25
# The largest share of a shard's labels that may differ from the whole table's mix of classes.
_LABEL_DISTANCE = 0.1
# How far a shard's mean label may lie from the whole table's, in standard deviations.
_MEAN_DISTANCE = 0.25
_GOLDEN = (math.sqrt(5) - 1) / 2

# A split is either {"among": n}, which spreads the rows evenly over n workers, or {"to": [the
# workers' positions], "shares": [their weights]}.
Split = dict[str, Any]


def sizes_skewed(rows: Sequence[int]) -> bool:
    """The three tests of skew allow for chance, so that a small table is not moved needlessly."""
    mean = sum(rows) / len(rows)
    return max(rows) > _LARGEST_OVER_MEAN * mean + 2 * math.sqrt(mean)


def classes_skewed(shards: Sequence[Counter[int]]) -> bool:
    whole: Counter[int] = sum(shards, Counter())
    total = sum(whole.values())
    for shard in shards:
        rows = sum(shard.values())
        distance = sum(abs(shard[key] / rows - count / total) for key, count in whole.items()) / 2
        if distance > _LABEL_DISTANCE + 0.6 * math.sqrt(len(whole) / rows):
            return True
    return False


def means_skewed(shards: Sequence[tuple[int, float, float]]) -> bool:
    """Each shard is given as its number of rows, and the mean and variance of its labels."""
    total = sum(rows for rows, _, _ in shards)
    whole = sum(rows * mean for rows, mean, _ in shards) / total
    variance = sum(rows * (var + (mean - whole) * (mean - whole)) for rows, mean, var in shards)
    deviation = math.sqrt(variance / total)
    return any(
        abs(mean - whole) > (_MEAN_DISTANCE + 3 / math.sqrt(rows)) * deviation + 1e-9 * abs(whole)
        for rows, mean, _ in shards
    )


def balance(
    rows: Mapping[int, int], workers: Sequence[int], hostnames: Mapping[int, str]
) -> dict[int, Split]:
    """Splits each segment's rows so that all workers end up with the same number.

    Rows stay on their segment if they can, and otherwise on their host if they can.
    """
    quota = sum(rows.values()) / len(workers)
    room = dict.fromkeys(workers, quota)
    left = {segment: float(count) for segment, count in rows.items()}
    position = {worker: index for index, worker in enumerate(workers)}
    splits: dict[int, Split] = {segment: {"to": [], "shares": []} for segment in rows}
    for place in (lambda segment: segment, hostnames.get, lambda segment: None):
        takers: dict[Any, list[int]] = {}
        for worker in reversed(workers):
            takers.setdefault(place(worker), []).append(worker)
        for segment in sorted(left):
            near = takers.get(place(segment), [])
            while near and left[segment] > 1e-6:
                moved = min(left[segment], room[near[-1]])
                if moved > 1e-6:
                    splits[segment]["to"].append(position[near[-1]])
                    splits[segment]["shares"].append(moved)
                left[segment] -= moved
                room[near[-1]] -= moved
                if room[near[-1]] <= 1e-6:
                    near.pop()
    return splits


def destinations(split: Split) -> Iterator[int]:
    """Yields the worker for each row in turn.

    The sequence is the same on every run. It has no period, so labels that repeat in a pattern are
    still spread evenly.
    """
    if "among" in split:
        generator, order = random.Random(0), list(range(split["among"]))
        while order:
            generator.shuffle(order)
            yield from order
    bounds = list(itertools.accumulate(split["shares"]))
    for row in itertools.count():
        yield split["to"][bisect.bisect_left(bounds, row * _GOLDEN % 1 * bounds[-1])]
