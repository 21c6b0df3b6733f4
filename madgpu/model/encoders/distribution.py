"""The distribution of a column that may have missing values, over all shards' training rows."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from madgpu.model.encoders.base import Measured

# A worker divides its sorted values into this many equal parts, and reports their bounds.
PARTS = 96


class Distribution:
    """The distribution of one element, or of all the elements of a pooled array."""

    def __init__(self, shards: Sequence[Mapping[str, Any]]) -> None:
        # A column with no value at all is treated as the constant 0.
        self._shards = [each for each in shards if each["filled"]] or [
            {"filled": 1, "mean": 0.0, "variance": 0.0, "quantiles": [0.0]}
        ]
        points = sorted(
            (value, each["filled"]) for each in self._shards for value in each["quantiles"]
        )
        self._values = [value for value, _ in points]
        self._below = list(itertools.accumulate(weight for _, weight in points))
        self.low, self.high = self._values[0], self._values[-1]
        self.median = self.quantile(0.5)

    @classmethod
    def by_element(cls, shards: Measured) -> list[Distribution]:
        return [cls(own) for own in zip(*(shard["elements"] for shard in shards))]

    def quantile(self, share: float) -> float:
        return float(self._values[bisect.bisect_left(self._below, share * self._below[-1])])

    @property
    def varies(self) -> bool:
        """Whether the values differ by more than rounding. 0.3 and 0.1 + 0.2 do not."""
        return bool(self.high - self.low > 2 * math.ulp(self.median))

    @property
    def spread(self) -> float:
        """The interquartile range or, if the quartiles are equal, half of the whole range."""
        middle = self.quantile(0.75) - self.quantile(0.25)
        usual = middle if middle > 2 * math.ulp(self.median) else (self.high - self.low) / 2
        return usual if self.varies else 0.0

    def moments(self) -> tuple[float, float]:
        """Returns the mean and the standard deviation."""
        total = sum(each["filled"] for each in self._shards)
        parts = [
            (s["filled"] / total, s["mean"] - self.median, s["variance"]) for s in self._shards
        ]
        shift = math.fsum(share * own for share, own, _ in parts)
        variance = math.fsum(share * (var + (own - shift) ** 2) for share, own, var in parts)
        deviation = (math.sqrt(variance) or self.spread) if self.varies else 0.0
        return self.median + shift, deviation
