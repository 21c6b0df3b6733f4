"""Which rows are held out for validation.

Each row has a key, which is a hash of the seed and of the row's content or group. A row is held out
if its key is below its class's threshold. The model stores the thresholds, so a row stays in
training or in validation as the table grows. Alternatively, all rows from a cutoff time on are held
out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

KEY_BITS = 47
_KEYS = 1 << KEY_BITS
# The search for thresholds stops after this many rounds. If many rows have the same key, no
# threshold gives the wanted count exactly.
_MOST_ROUNDS = 24
# With fewer different rows than this, none can be spared for validation.
FEWEST_DIFFERENT_ROWS = 20
# Up to this share of the rows may have the features of another row, but a different class. Beyond
# it, the classes are left out of the key.
_MIXED = 0.05

# What a key is a hash of:
# - "row": the features and the labels, so that identical rows stay together;
# - "features": the same without the classes;
# - "copy": the row and its number among its copies, so that each copy counts as a row of its own;
# - "group": the column of `validation_by`.
Unit = Literal["row", "features", "copy", "group"]


@dataclass(frozen=True)
class Repeats:
    """How the rows of a sample repeat. Rows that differ only in their classes count as alike."""

    rows: int
    different: int
    # How many different rows the columns' values could make, or infinity if there are many values.
    possible: float
    # The number of rows that have the same features as a row of another class. Rows of the
    # `frequent` kinds are not counted.
    mixed: int
    # The hashes of the kinds of row that are too frequent to be mere duplicates. A kind is a set of
    # rows that are alike.
    frequent: list[int]

    @property
    def are_inevitable(self) -> bool:
        """Whether nearly every possible row is there, so that new rows will be repeats too."""
        covered = self.possible <= 1.25 * self.different or self.different < FEWEST_DIFFERENT_ROWS
        return covered and self.rows >= 2 * self.different

    def unit(self, differ_elsewhere: bool) -> Unit:
        """Chooses what a row's key is a hash of.

        `differ_elsewhere` says that the source has further columns, such as an id.
        """
        if self.are_inevitable and (differ_elsewhere or self.different < FEWEST_DIFFERENT_ROWS):
            return "copy"
        # If one class of a kind of row were held out, training would show only the others.
        return "features" if self.mixed > _MIXED * self.rows else "row"


def are_frequent(counts: Any, are_mixed: Any, rows: int) -> Any:
    """Returns which kinds of row are too frequent to be held out as a whole.

    The arrays have an element for each kind. A frequent kind, such as the rows of all who answered
    "no comment", would make up either all of the validation rows or none of them.
    """
    shares = counts / max(1, rows)
    return (counts >= 10) & ((shares > 1 / FEWEST_DIFFERENT_ROWS) | (are_mixed & (shares >= 0.01)))


def find_cutoff(
    shards: Sequence[tuple[int, Sequence[float]]], share: float, after: float = -math.inf
) -> float | None:
    """Returns the time from which rows are held out, or None if none beyond `after` divides them.

    Each shard gives its number of rows that have a time, and evenly spaced quantiles of the times.
    """
    points = sorted((time, rows / len(times)) for rows, times in shards for time in times)
    total, earlier, best = sum(weight for _, weight in points), 0.0, None
    for time, same in itertools.groupby(points, lambda point: point[0]):
        miss = abs(1 - earlier / total - share)
        if earlier and time > after and (best is None or miss < best[0]):
            best = miss, time
        earlier += sum(weight for _, weight in same)
    return best[1] if best else None


def total_held_out(rows: int, share: float) -> int:
    return max(0, min(max(1, round(rows * share)), rows - 1))


def can_stratify(counts: Sequence[int], share: float) -> bool:
    """Whether training and validation each have room for a row of every class."""
    held_out = total_held_out(sum(counts), share)
    return sum(map(bool, counts)) <= min(held_out, sum(counts) - held_out)


def targets(counts: Sequence[int], share: float) -> list[int]:
    """Returns how many rows of each class to hold out.

    A class with two or more rows gets rows in both training and validation.
    """
    least = [int(count > 1) for count in counts]
    most = [max(0, count - 1) for count in counts]
    wanted = [min(max(int(c * share), low), high) for c, low, high in zip(counts, least, most)]
    missing = total_held_out(sum(counts), share) - sum(wanted)
    step, bounds = (1, most) if missing > 0 else (-1, least)
    while missing:
        movable = [index for index, bound in enumerate(bounds) if wanted[index] != bound]
        if not movable:
            break
        movable.sort(key=lambda index: step * (wanted[index] - counts[index] * share))
        for index in movable[: abs(missing)]:
            wanted[index] += step
            missing -= step
    return wanted


async def find_thresholds(
    counts: Sequence[int],
    share: float,
    count_below: Callable[[list[int]], Awaitable[list[int]]],
) -> list[int]:
    """Finds the thresholds of all classes at once.

    `count_below` counts each class's rows whose keys are below its threshold, over all shards.
    """
    wanted = targets(counts, share)
    # For each class: a threshold that holds out too few rows, and one that holds out enough.
    lows, highs = [(0, 0)] * len(counts), [(_KEYS, count) for count in counts]

    def guess(index: int) -> int:
        (low, few), (high, enough) = lows[index], highs[index]
        if enough == wanted[index]:
            return high
        # Keys are uniform, so interpolation needs few rounds.
        return low + int((high - low) * (wanted[index] - few + 0.5) / (enough - few + 1))

    for _ in range(_MOST_ROUNDS):
        if all(enough == target for (_, enough), target in zip(highs, wanted)):
            break
        guesses = list(map(guess, range(len(counts))))
        for index, found in enumerate(zip(guesses, await count_below(guesses))):
            (highs if found[1] >= wanted[index] else lows)[index] = found

    def threshold(index: int) -> int:
        if not counts[index]:
            return int(share * _KEYS)
        (low, few), (high, enough) = lows[index], highs[index]
        # One large group may lie just at the threshold.
        overshoots = few and enough > 1.5 * wanted[index]
        return low if overshoots or enough == counts[index] else high

    return list(map(threshold, range(len(counts))))
