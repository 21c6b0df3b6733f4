"""Dates, times of day and timestamps."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from madgpu.common.columns import TIMES, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing, ranges
from madgpu.model.encoders.base import Array, Encoder, Measured, Request, numpy
from madgpu.model.encoders.distribution import Distribution
from madgpu.model.encoders.formulas import Formula, Values
from madgpu.model.encoders.graph import Tensor
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.reading import OF_A_DAY, ZONED, as_seconds, is_textual

_DAY = 86_400
_YEAR = 365.2425 * _DAY
# The parts of the calendar, in the order of `indicators`, each with its number of inputs.
_PARTS = {"hour": 24, "weekday": 7, "month": 12, "day of month": 1, "time of day": 2, "season": 2}
_NAMES = [part for part, count in _PARTS.items() for _ in range(count)]
# The number of leading indicators that are hours and weekdays, and that number with the months.
SHORT_CYCLES, CYCLES_WITH_MONTHS = 31, 43
_TREND_BINS = 48


def _if_present(values: Values, result: Tensor) -> Tensor:
    return result.cast("double").where(values.is_present, 0)


def _is_in_step(values: Values, length: Tensor, steps: Tensor, wanted: Tensor) -> Tensor:
    """Whether a time is in the wanted step of a cycle that began with 1970."""
    return _if_present(values, (values.filled // length % steps).equals(wanted))


def _month_and_day(seconds: Tensor) -> tuple[Tensor, Tensor]:
    """Both are counted from 0. The years here begin in March, so that a leap day comes last."""
    days = (seconds // _DAY + parsing.DAYS_FROM_MARCH_OF_YEAR_0) % parsing.DAYS_IN_400_YEARS
    # A century has 36,524.25 days on average, and a year within it has 365.25.
    days = (days * 4 + 3) % parsing.DAYS_IN_400_YEARS // 4
    days = (days * 4 + 3) % 1461 // 4
    # From March on, every five months have 153 days.
    return ((days * 5 + 2) // 153 + 2) % 12, (days * 5 + 2) % 153 // 5


def _is_in_month(values: Values, wanted: Tensor) -> Tensor:
    return _if_present(values, _month_and_day(values.filled)[0].equals(wanted))


def _day_of_month(values: Values) -> Tensor:
    return _if_present(values, _month_and_day(values.filled)[1] / 15 - 1)


def _wave(values: Values, period: Tensor, phase: Tensor) -> Tensor:
    angle = values.filled % period / period * (2 * math.pi)
    return _if_present(values, (angle + phase).apply("Sin"))


# The formula of each of `Times.indicators`.
_INDICATORS = [
    *(Formula(_is_in_step, [0], [[3600], [24], [hour]]) for hour in range(24)),
    *(Formula(_is_in_step, [0], [[_DAY], [7], [(weekday - 3) % 7]]) for weekday in range(7)),
    *(Formula(_is_in_month, [0], [[month]]) for month in range(12)),
    Formula(_day_of_month, [0]),
    *(Formula(_wave, [0], [[p], [phase]]) for p in (_DAY, _YEAR) for phase in (0, math.pi / 2)),
]


@dataclass
class Times(Quantities):
    """Encodes a time as its seconds, which carry any trend, followed by calendar inputs.

    The calendar inputs are 0 for a missing time.

    For times in a text column or in a JSON key, `family` is as for any such column or key ("text",
    or None), and `written_as` gives their type. A text that is not such a time counts as missing.
    """

    kind = "times"
    choice = "time"
    shaped_by = ()
    grows = True
    takes_number_as_is = False

    # The positions of the `indicators` that varied in training.
    calendar: list[int] = field(default_factory=list)
    # For times in text, their type: "timestamp" (also for dates and months) or "time", or else
    # "timestamptz" or "timetz" if the texts have offsets. The patterns in `reading` tell these
    # apart.
    written_as: str = "timestamp"

    @classmethod
    def is_default_for(cls, column: Column) -> bool:
        return False

    @classmethod
    def is_usual_for(cls, column: Column) -> bool:
        return column.type.builtin_name in TIMES

    @classmethod
    def suits(cls, column: Column) -> bool:
        return cls.is_usual_for(column) or column.type.is_text

    @classmethod
    def serves(cls, request: Request) -> bool:
        return True

    @classmethod
    def initial_fields(cls, request: Request) -> dict[str, Any]:
        return {"bins": _TREND_BINS if request.robust else 0}

    @property
    def has_dates(self) -> bool:
        return not self.is_time_of_day

    @property
    def trend_lines(self) -> dict[int, list[list[float]]]:
        """The line of each label's trend along this time, by the label's position."""
        return {}

    @property
    def _is_of_text(self) -> bool:
        return self.key is not None or self.family == "text"

    @property
    def time_type(self) -> str:
        """Every value is cast to this type. A date stands for its midnight."""
        return self.family if self.family in TIMES else self.written_as

    @property
    def is_time_of_day(self) -> bool:
        return self.time_type in OF_A_DAY

    @property
    def expanded_shape(self) -> list[int]:
        return [super().expanded_shape[0] + len(self.calendar)]

    @property
    def usual_range(self) -> tuple[float, float] | None:
        return None if self.is_time_of_day else super().usual_range

    def _usual_in(self, values: Distribution) -> list[float]:
        return ranges.around(values.low, values.high)

    def _convert(self, column: Column) -> Column:
        name = column.type.builtin_name
        suits = name in TIMES and (name in OF_A_DAY) == self.is_time_of_day
        if not suits and not (self._is_of_text and is_textual(column)):
            wanted = "a time of day" if self.is_time_of_day else "a date or a timestamp"
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes {wanted} "
                "there; cast it in a view"
            )
        return as_seconds(column, self.time_type)

    def parser(self, column: Column, trusted: bool) -> parsing.Parser:
        read = parsing.time_of_day if self.is_time_of_day else parsing.instant
        if self._is_of_text and column.type.builtin_name not in TIMES:
            read = parsing.time_of_day_in_text if self.is_time_of_day else parsing.instant_in_text
        wanted, is_zoned = self.time_type, self.time_type in ZONED

        def parse(value: Any) -> Sequence[float]:
            if value is None:
                return (math.nan,)
            seconds, has_offset = read(value)
            if has_offset != is_zoned and not math.isnan(seconds):
                raise parsing.NeedsZone(seconds, wanted)
            return (seconds,)

        return parse

    def indicators(self, values: Array) -> Array:
        np = numpy()
        seconds = np.nan_to_num(values)
        days = (seconds // _DAY).astype("int64")
        months = days.astype("datetime64[D]").astype("datetime64[M]")
        angles = [2 * math.pi * (seconds % period) / period for period in (_DAY, _YEAR)]
        parts = [
            seconds % _DAY // 3600 == range(24),
            # 1970 began on a Thursday, and Monday is 0.
            (days + 3) % 7 == range(7),
            months.astype("int64") % 12 == range(12),
            (days - months.astype("datetime64[D]").astype("int64")) / 15 - 1,
            *(wave(angle) for angle in angles for wave in (np.sin, np.cos)),
        ]
        return np.where(np.isnan(values), np.nan, np.hstack(parts))

    def learn(self, shards: Measured) -> None:
        super().learn(shards)
        extremes = zip(*(shard["indicators"] for shard in shards if shard["indicators"]))
        varying = [
            n for n, own in enumerate(extremes) if len({x for pair in own for x in pair}) > 1
        ]
        self.calendar = [n for n in varying if not self.is_time_of_day or _NAMES[n] != "season"]

    def expand(self, values: Array) -> Array:
        np = numpy()
        calendar = np.nan_to_num(self.indicators(values)[:, self.calendar])
        return np.hstack([super().expand(values), calendar])

    def formulas(self) -> list[Formula]:
        return [*super().formulas(), *(_INDICATORS[n] for n in self.calendar)]

    def cycles(self, values: Array, with_months: bool) -> Array:
        count = CYCLES_WITH_MONTHS if with_months else SHORT_CYCLES
        return numpy().nan_to_num(self.indicators(values)[:, :count])

    def suit_text(self, written_as: str | None) -> None:
        super().suit_text(written_as)
        self.written_as = written_as or self.written_as

    def grown(self, shards: Measured) -> Encoder:
        seen = copy.deepcopy(self)
        seen.learn(shards)
        edges = list(self.edges)
        if edges:
            # New bins are about as wide as the earlier ones, however few rows there are.
            width = (edges[-1] - edges[0]) / len(edges)
            for edge in seen.edges:
                if edge - edges[-1] >= (width / 2 if edge == seen.edges[-1] else width):
                    edges.append(edge)
        later_bins = self.later_bins + len(edges) - len(self.edges)
        calendar = sorted({*self.calendar, *seen.calendar})
        return replace(self, edges=edges, later_bins=later_bins, calendar=calendar)

    def input_meanings(self) -> list[Hashable]:
        return [*range(super().expanded_shape[0]), *(("calendar", n) for n in self.calendar)]

    def describe(self) -> str:
        parts = ", ".join(["trend", *dict.fromkeys(_NAMES[n] for n in self.calendar)])
        zone = ", in UTC" if self.time_type in ZONED else ""
        return parts + zone + ("; missing: the median" if self.imputes else "")

    def check_stored(self) -> None:
        super().check_stored()
        if self.written_as not in TIMES:
            raise ValueError(f"bad description of column {self.name!r}")
        if self.shape or not all(type(n) is int and 0 <= n < len(_NAMES) for n in self.calendar):
            raise ValueError(f"bad calendar of column {self.name!r}")


def times_among(encoders: Iterable[Encoder]) -> list[Times]:
    """Returns the encoders of dates, timestamps and times of day."""
    return [each for each in encoders if isinstance(each, Times)]
