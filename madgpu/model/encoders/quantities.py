"""Numbers that may be skewed or have outliers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from madgpu.model.encoders import ranges
from madgpu.model.encoders.base import Array, Measured, Request, Statistic, are_finite, numpy
from madgpu.model.encoders.distribution import Distribution
from madgpu.model.encoders.formulas import Formula, Values
from madgpu.model.encoders.graph import Tensor
from madgpu.model.encoders.numbers import Numeric, in_words

# These apply to a regression. An error from an outlier is squared, so the clipping is tighter. But
# the label may follow a feature's long tail, so a second input keeps the tail. That input is scaled
# down, which makes it cost the network more to use.
_REGRESSION_BOUND, _TAIL_SCALE, _LONGEST_TAIL = 1.0, 0.25, 30
# A scaled value is cut to this size, so that its square is finite.
_FAR = 1e9


@dataclass
class Quantities(Numeric):
    """Scales numbers by their median and quartiles, and then clips them softly at a bound.

    A missing value is replaced by the median. A scalar may also have bins. Each bin is an input
    that rises from 0 to 1 between two quantiles, which lets a network learn a threshold as readily
    as a tree does.
    """

    kind = "quantities"

    median: list[float] = field(default_factory=list)
    # The divisor: see `Distribution.spread`. It is 0 for a constant.
    spread: list[float] = field(default_factory=list)
    # No scaled value is further than this from 0.
    bound: float = 3.0
    # The number of bins that is wanted. There are fewer if some quantiles are equal.
    bins: int = 0
    edges: list[float] = field(default_factory=list)
    # How many of the bins were appended by warm starts. Those do not change the scale of the
    # others.
    later_bins: int = 0
    # The range of the scaled values in training, if the feature has a second input for its tail.
    tail: list[float] = field(default_factory=list)

    @classmethod
    def serves(cls, request: Request) -> bool:
        return request.robust

    @property
    def expanded_shape(self) -> list[int]:
        return self.shape or [max(1, len(self.edges)) + bool(self.tail)]

    def suit_text(self, written_as: str | None) -> None:
        # A text such as "N/A" counts as missing only if the encoder imputes.
        self.imputes = True

    def use_bins(self, bins: int) -> None:
        self.bins = self.bins or bins

    def suit_regression(self) -> None:
        if not self.shape:
            self.bound, self.tail = _REGRESSION_BOUND, [-_LONGEST_TAIL, _LONGEST_TAIL]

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
        if self.tail:
            ends = (
                (x - self.median[0]) / (self.spread[0] or 1)
                for x in (elements[0].low, elements[0].high)
            )
            self.tail = [min(max(end, -_LONGEST_TAIL), _LONGEST_TAIL) for end in ends]
        if self.bins and not self.shape and elements[0].varies:
            edges = {elements[0].quantile(n / self.bins) for n in range(self.bins + 1)}
            self.edges = sorted(edges) if len(edges) > 2 else []

    def _estimated_range(self) -> list[float]:
        return ranges.around(self.edges[0], self.edges[-1]) if self.edges else []

    def expand(self, values: Array) -> Array:
        np = numpy()
        median, spread = np.array(self.median), np.array(self.spread)
        values = np.where(np.isnan(values), median, values)
        with np.errstate(over="ignore"):
            scaled = ((values - median) / np.where(spread > 0, spread, np.inf)).clip(-_FAR, _FAR)
            parts = [scaled / np.sqrt(1 + (scaled / self.bound) ** 2)]
            if self.tail:
                parts.append(scaled.clip(*self.tail) * _TAIL_SCALE)
            if self.edges:
                starts, widths = np.array(self.edges[:-1]), np.diff(self.edges)
                filled, usual = (((x - starts) / widths).clip(0, 1) for x in (values, median))
                parts.append((filled - usual) * self._bin_scale)
        return np.hstack(parts)

    @property
    def _bin_scale(self) -> float:
        """This factor makes a column's bins together vary about as much as one scaled number."""
        return 2 / math.sqrt(len(self.edges) - 1 - self.later_bins)

    def formulas(self) -> list[Formula]:
        scaling = self.median, [each if each > 0 else math.inf for each in self.spread]
        found = [Formula(_softly_clipped, range(self.size), [*scaling, [self.bound]])]
        if self.tail:
            found.append(Formula(_tail, [0], [*scaling, self.tail[:1], self.tail[1:]]))
        if self.edges:
            starts = self.edges[:-1]
            widths = [end - start for start, end in zip(starts, self.edges[1:])]
            usual = [min(max((self.median[0] - s) / w, 0), 1) for s, w in zip(starts, widths)]
            constants = starts, widths, usual, [self._bin_scale]
            found.append(Formula(_bin, [0] * len(starts), constants))
        return found

    @property
    def stand_ins(self) -> Sequence[float]:
        return self.median

    def describe(self) -> str:
        if not any(self.spread):
            return "constant in training"
        text = f"scaled by median ({in_words(self.median)}) and quartiles, with outliers clipped"
        text += f"; {len(self.edges) - 1} bins" if self.edges else ""
        return text + ("; missing: the median" if self.imputes else "")

    def check_stored(self) -> None:
        super().check_stored()
        self._check_by_element(self.median, self.spread)
        edges = self.edges
        if (
            len(self.tail) not in (0, 2)
            or not are_finite(self.tail)
            or (self.shape and (edges or self.tail))
        ):
            raise ValueError(f"bad scaling of column {self.name!r}")
        if (
            not 0 < self.bound < math.inf
            or not are_finite(edges)
            or edges != sorted(set(edges))
            or len(edges) == 1
            or self.later_bins not in range(max(1, len(edges) - 1))
        ):
            raise ValueError(f"bad bins of column {self.name!r}")


def _softly_clipped(values: Values, median: Tensor, spread: Tensor, bound: Tensor) -> Tensor:
    scaled = ((values.filled - median) / spread).clip(-_FAR, _FAR)
    share = scaled / bound
    return scaled / (share * share + 1).apply("Sqrt")


def _tail(values: Values, median: Tensor, spread: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((values.filled - median) / spread).clip(low, high) * _TAIL_SCALE


def _bin(values: Values, start: Tensor, width: Tensor, usual: Tensor, scale: Tensor) -> Tensor:
    return (((values.filled - start) / width).clip(0, 1) - usual) * scale
