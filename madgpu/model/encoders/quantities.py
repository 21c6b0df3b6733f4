"""Numbers that may be skewed or have outliers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from madgpu.model.encoders.base import Array, Measured, Statistic, are_finite, numpy
from madgpu.model.encoders.distribution import Distribution
from madgpu.model.encoders.numbers import Numeric, in_words


@dataclass
class Quantities(Numeric):
    """Scaled by median and quartiles, then bent towards a bound. A missing value is the median.

    A scalar may also have bins. Each rises from 0 to 1 between two quantiles, which lets a network
    learn a threshold as readily as a tree does.
    """

    kind = "quantities"

    median: list[float] = field(default_factory=list)
    # 0 for a constant.
    spread: list[float] = field(default_factory=list)
    # No scaled value is further than this from 0.
    bound: float = 3.0
    # How many are wanted. Quantiles that are equal make fewer.
    bins: int = 0
    edges: list[float] = field(default_factory=list)

    @property
    def expanded_shape(self) -> list[int]:
        return [len(self.edges)] if self.edges else self.shape or [1]

    @property
    def learns(self) -> bool:
        return True

    @property
    def statistic(self) -> Statistic:
        return "quantiles"

    def learn(self, shards: Measured) -> None:
        super().learn(shards)
        elements = Distribution.by_element(shards)
        self.median = [each.median for each in elements]
        self.spread = [each.spread for each in elements]
        if self.bins and not self.shape and elements[0].varies:
            edges = {elements[0].quantile(n / self.bins) for n in range(self.bins + 1)}
            self.edges = sorted(edges) if len(edges) > 2 else []

    def expand(self, values: Array) -> Array:
        np = numpy()
        median, spread = np.array(self.median), np.array(self.spread)
        values = np.where(np.isnan(values), median, values)
        with np.errstate(over="ignore"):
            scaled = ((values - median) / np.where(spread > 0, spread, np.inf)).clip(-1e9, 1e9)
            scaled /= np.sqrt(1 + (scaled / self.bound) ** 2)
            if not self.edges:
                return scaled
            starts, widths = np.array(self.edges[:-1]), np.diff(self.edges)
            filled, usual = (((x - starts) / widths).clip(0, 1) for x in (values, median))
        # So that a column's bins together vary about as much as one scaled number.
        return np.hstack([scaled, (filled - usual) * (2 / math.sqrt(len(widths)))])

    def describe(self) -> str:
        if not any(self.spread):
            return "constant in training"
        text = f"scaled by median ({in_words(self.median)}) and quartiles, with outliers clipped"
        text += f"; {len(self.edges) - 1} bins" if self.edges else ""
        return text + "; missing: the median" * self.imputes

    def check_stored(self) -> None:
        super().check_stored()
        self._check_by_element(self.median, self.spread)
        edges = self.edges
        if (
            not 0 < self.bound < math.inf
            or not are_finite(edges)
            or edges != sorted(set(edges))
            or len(edges) == 1
        ):
            raise ValueError(f"bad bins of column {self.name!r}")
