"""Whether autofit takes a label's numbers for a quantity or for classes."""

from __future__ import annotations

from collections import Counter

from madgpu.model.autofit import column_names
from madgpu.model.autofit.profile import Profile

# A label with more distinct numbers than this seldom has classes. The limit is half as high if the
# numbers have gaps or fractions.
USUAL_CLASSES = 20
_ROWS_OF_A_CLASS = 3
_VALUES_OF_A_COUNT = 7
# In a column of counts, the largest value is at least this many times rarer than the mode.
_THIN_TAIL = 20


def is_a_run(count: int, span: float) -> bool:
    return count - 1 <= span <= 2 * count


def is_named_as_classes(name: str) -> bool:
    return column_names.is_code(name) or column_names.is_class(name)


def _tails_off(rows: Counter[float]) -> bool:
    """Whether the values start at 0, and their frequencies rise to one peak and then dwindle.

    That is how a column of counts is distributed.
    """
    counts = [rows[value] for value in sorted(rows)]
    peak = counts.index(max(counts))
    steps = [*zip(counts[1 : peak + 1], counts), *zip(counts[peak:], counts[peak + 1 :])]
    return (
        min(rows) == 0
        and len(counts) >= _VALUES_OF_A_COUNT
        and counts[-1] * _THIN_TAIL <= counts[peak]
        # Chance may raise a frequency by a few standard deviations.
        and all(farther <= nearer + 3 * (nearer + farther) ** 0.5 for nearer, farther in steps)
    )


def is_quantity(name: str, profile: Profile) -> bool:
    """Whether a label is a quantity and not classes. The profile must have only numbers."""
    rows: Counter[float] = Counter()
    for text, value in profile.numbers.items():
        rows[value] += profile.sample[text]
    count = profile.distinct - len(profile.numbers) + len(rows)
    if count <= 2:
        return count < 2
    whole = all(value.is_integer() for value in rows)
    if column_names.is_code(name) and whole:
        return False
    if profile.filled < _ROWS_OF_A_CLASS * count:
        return True
    if is_named_as_classes(name) and (whole or column_names.is_code(name)):
        return False
    if count > USUAL_CLASSES or not whole or column_names.is_amount(name):
        return True
    if column_names.is_plural(name) and min(rows) >= 0:
        return True
    if name.lower() != "label" and _tails_off(rows):
        return True
    return count > USUAL_CLASSES // 2 and not is_a_run(count, max(rows) - min(rows))
