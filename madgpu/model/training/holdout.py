"""Which rows validation_split holds out.

Each row has a key, a hash of its content and the seed. It is held out if the key is below its
class's threshold. The model stores the thresholds, so a row keeps its side as the table grows.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

KEY_BITS = 47
_KEYS = 1 << KEY_BITS
# Copies of a row on several shards have one key, and then no threshold gives the count exactly.
_MOST_ROUNDS = 32


def total_held_out(rows: int, share: float) -> int:
    return max(0, min(max(1, round(rows * share)), rows - 1))


def can_stratify(counts: Sequence[int], share: float) -> bool:
    """Whether each side has room for a row of every class."""
    held_out = total_held_out(sum(counts), share)
    return sum(map(bool, counts)) <= min(held_out, sum(counts) - held_out)


def targets(counts: Sequence[int], share: float) -> list[int]:
    """How many rows of each class to hold out. A class of two or more is on both sides."""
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
    """Searches for all classes at once. `count_below` counts over all shards."""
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
        high, enough = highs[index]
        return high if enough < counts[index] else lows[index][0]

    return list(map(threshold, range(len(counts))))
