"""Finds the usual range of a column's numbers, to detect values far outside training.

A change of units can make values unusually large, or unusually small.
"""

from __future__ import annotations

from madgpu.model.encoders.distribution import Distribution

# The usual range extends beyond the bulk of the training values by _MARGIN times the bulk's width.
# To take in a long tail it extends further, but by at most _LONGEST_TAIL widths: one wild value in
# training must not make every later value usual.
_MARGIN, _LONGEST_TAIL = 0.5, 10
_PARTS = 50


def usual_values(least: float, low: float, high: float, most: float) -> list[float]:
    """Returns the three numbers of `Numeric.usual`, or an empty list for a constant.

    The bulk of the values lies between `low` and `high`, the 2nd and 98th percentiles.
    """
    width = high - low or most - least
    if not width:
        return []
    start = min(low - _MARGIN * width, max(least, low - _LONGEST_TAIL * width))
    end = max(high + _MARGIN * width, min(most, high + _LONGEST_TAIL * width))
    return [start, end, max(low, -high, 0.0) / 2]


def usual_values_of(values: Distribution) -> list[float]:
    """Does what `usual_values` does, from a whole distribution.

    With more quantiles, it can detect values that are too small even if training has zeros, or
    values of both signs.
    """
    if not values.varies:
        return []
    quantiles = [values.quantile(n / _PARTS) for n in range(1, _PARTS)]
    start, end, _ = usual_values(values.low, quantiles[0], quantiles[-1], values.high)
    # The second smallest size is used, since the smallest may be close to zero by chance.
    sizes = sorted(abs(each) for each in quantiles if each)
    return [start, end, sizes[1] / 2 if len(sizes) > 1 else 0.0]


def around(first: float, last: float) -> list[float]:
    """Returns a usual range that extends the period by its own length on each side."""
    return [2 * first - last, 2 * last - first, 0.0] if first < last else []
