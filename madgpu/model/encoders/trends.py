"""Extends the trend of a regression's label to times after the training period.

A network's inputs are bounded, so by itself it treats every later time like the last one that it
saw. A clear trend is therefore a line that is added to the network's output, and the network learns
the rest.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from madgpu.model.encoders.base import Array, BranchSpec, Encoder, Request, are_finite, numpy
from madgpu.model.encoders.formulas import Formula, Values
from madgpu.model.encoders.graph import Tensor
from madgpu.model.encoders.times import Times

# A slope is clear if it is this many standard errors from 0, and if each half of the periods has at
# least this share of the slope.
_STANDARD_ERRORS, _IN_EACH_HALF = 4, 0.25
_FEWEST_PERIODS = 6

# A piecewise-linear function, as a list of corners that each have a time and an amount. It is
# constant before the first corner and after the last.
Line = list[list[float]]


def trending_labels(labels: Sequence[Encoder]) -> list[Encoder]:
    return [each for each in labels if each.choice == "number" and not each.shape]


def _fit(times: Sequence[float], levels: Sequence[float]) -> tuple[float, float]:
    """Returns the slope of the least-squares line, and the slope's standard error."""
    middle, mean = statistics.fmean(times), statistics.fmean(levels)
    points = [(time - middle, level - mean) for time, level in zip(times, levels)]
    squares = math.fsum(x * x for x, _ in points)
    slope = math.fsum(x * y for x, y in points) / squares
    left = math.fsum((y - slope * x) ** 2 for x, y in points)
    return slope, math.sqrt(left / (len(points) - 2) / squares)


def _clear_slope(times: Sequence[float], levels: Sequence[float]) -> float:
    """Returns the slope if it is clear, and otherwise 0.

    Noise gives 0. So does a step or a turn, whose slope shows in only one half or in neither.
    """
    if len(times) < _FEWEST_PERIODS:
        return 0.0
    (slope, error), half = _fit(times, levels), len(times) // 2
    halves = _fit(times[:half], levels[:half]), _fit(times[half:], levels[half:])
    if abs(slope) <= _STANDARD_ERRORS * error:
        return 0.0
    return slope if all(own / slope >= _IN_EACH_HALF for own, _ in halves) else 0.0


def amount_at(line: Line, time: float) -> float:
    for (start, low), (end, high) in zip(line, line[1:]):
        if time < end:
            return low + (high - low) * max(0.0, time - start) / (end - start)
    return line[-1][1] if line else 0.0


def _amounts(line: Line, values: Values) -> Tensor:
    """Does what `amount_at` does, in a graph."""
    times = values.filled
    amounts = times * 0 + line[0][1]
    for (start, low), (end, high) in zip(line, line[1:]):
        passed = (times - start) / (end - start) if end > start else ~(times < end)
        amounts += passed.cast("double").clip(0, 1) * (high - low)
    return amounts


@dataclass(frozen=True)
class Course:
    """A label's level in each of a series of periods, in the units of the network's output."""

    times: Sequence[float]
    levels: Sequence[float]
    first: float
    last: float
    # How far the level can still fall. A label that was never negative is not taken below 0.
    room_below: float = math.inf

    @property
    def _slope(self) -> float:
        """The later half's slope if it is clear, or else the whole's if that is clear, or 0."""
        half = len(self.times) // 2
        later = _clear_slope(self.times[half:], self.levels[half:])
        return later or _clear_slope(self.times, self.levels)

    def _continued(self, line: Line) -> Line:
        """Extends the line from its last corner, past the end of training by training's length.

        A falling line stops earlier if it uses up `room_below`.
        """
        (start, amount), slope, reach = line[-1], self._slope, self.last - self.first
        if slope < 0:
            reach = min(reach, self.room_below / -slope)
        end = self.last + reach
        return [*line, [end, amount + slope * (end - start)]]

    def line(self) -> Line:
        """Returns the trend's line, which is empty unless the trend is clear."""
        if not self._slope:
            return []
        half = len(self.times) // 2
        middle, (early, _) = self.times[half], _fit(self.times[:half], self.levels[:half])
        return self._continued([[self.first, early * (self.first - middle)], [middle, 0.0]])

    def largest_surprise(self, share: float) -> float:
        """Returns the largest error that extrapolating the trend would have made in the past.

        Each error is the mean over the next `share` of the periods. The levels' own noise is
        subtracted from the result.
        """
        steps, misses = max(1, round(share * len(self.times))), [0.0]
        for end in range(max(1, len(self.times) // 4), len(self.times) - steps + 1):
            slope = replace(self, times=self.times[:end], levels=self.levels[:end])._slope
            ahead = zip(self.times[end : end + steps], self.levels[end : end + steps])
            then, level = self.times[end - 1], self.levels[end - 1]
            misses.append(abs(statistics.fmean(y - level - slope * (t - then) for t, y in ahead)))
        # Each level is itself uncertain, by about as much as it strays from its two neighbours.
        trios = zip(self.levels, self.levels[1:], self.levels[2:])
        noise = statistics.median([abs(a - 2 * b + c) for a, b, c in trios] or [0])
        return max(0.0, max(misses) - 2 * noise)

    def line_after(self, earlier: Line, learnt_until: float) -> Line:
        """Returns the line for a warm start.

        The network has learnt what the earlier line leaves unexplained, so that line is kept up to
        the time `learnt_until`.
        """
        if self.last <= learnt_until or not (earlier or self._slope):
            return earlier
        kept = [corner for corner in earlier if corner[0] < learnt_until]
        return self._continued([*kept, [learnt_until, amount_at(earlier, learnt_until)]])


@dataclass
class TrendingTimes(Times):
    """Encodes a time that has trends.

    Its last inputs, before any flag for a missing value, are each trend's amount at that time.
    """

    kind = "trending_times"

    # The trends' lines, and for each line the position of its label.
    lines: list[Line] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)

    @classmethod
    def serves(cls, request: Request) -> bool:
        """A time gets this class only after its training rows have shown a trend."""
        return False

    @property
    def trend_lines(self) -> dict[int, Line]:
        return dict(zip(self.labels, self.lines))

    @property
    def expanded_shape(self) -> list[int]:
        return [super().expanded_shape[0] + len(self.lines)]

    def expand(self, values: Array) -> Array:
        np = numpy()
        times = np.where(np.isnan(values), self.median, values)
        amounts = [np.interp(times, *np.transpose(line)) for line in self.lines]
        return np.hstack([super().expand(values), *amounts])

    def formulas(self) -> list[Formula]:
        amounts = (Formula(functools.partial(_amounts, line), [0]) for line in self.lines)
        return [*super().formulas(), *amounts]

    def forget_labels(self) -> None:
        self.lines = [[[0.0, 0.0]] for _ in self.lines]

    def branches(self) -> list[BranchSpec]:
        first = self.expanded_shape[0] - len(self.labels)
        return [BranchSpec("trend", (label,), first + n) for n, label in enumerate(self.labels)]

    def input_meanings(self) -> list[Hashable]:
        return [*super().input_meanings(), *(("trend", label) for label in self.labels)]

    def describe(self) -> str:
        return super().describe() + "; the trend goes on after the end of training"

    def check_stored(self) -> None:
        super().check_stored()
        for line in self.lines:
            times, amounts = zip(*line)
            if not are_finite([*times, *amounts]) or list(times) != sorted(times):
                raise ValueError(f"bad trend of column {self.name!r}")
        if len(self.labels) != len(self.lines) or not all(type(n) is int for n in self.labels):
            raise ValueError(f"bad trend of column {self.name!r}")
