"""Dates, times of day and timestamps."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from madgpu.errors import MadgpuError
from madgpu.model.columns import TIMES, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Measured, numpy
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.reading import as_seconds
from madgpu.model.names import quote

_DAY = 86_400
_YEAR = 365.2425 * _DAY
# In the order of `indicators`, each with its number of values.
_PARTS = {"hour": 24, "weekday": 7, "month": 12, "day of month": 1, "time of day": 2, "season": 2}
_NAMES = [part for part, count in _PARTS.items() for _ in range(count)]
_OF_A_DAY = ("time", "timetz")


@dataclass
class Times(Quantities):
    """Its seconds are the trend. The calendar's values follow, and are 0 for a missing time."""

    kind = "times"
    choice = "time"

    # The positions, among `indicators`, of those that varied in training.
    calendar: list[int] = field(default_factory=list)

    @property
    def expanded_shape(self) -> list[int]:
        return [super().expanded_shape[0] + len(self.calendar)]

    def _convert(self, column: Column) -> Column:
        name = column.type.builtin_name
        if name not in TIMES or (name in _OF_A_DAY) != (self.family in _OF_A_DAY):
            wanted = "a time of day" if self.family in _OF_A_DAY else "a date or a timestamp"
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes {wanted} "
                "there; cast it in a view"
            )
        return as_seconds(column)

    def parser(self, column: Column, trusted: bool) -> parsing.Parser:
        seconds = parsing.time_of_day if self.family in _OF_A_DAY else parsing.instant
        return lambda value: (math.nan if value is None else seconds(value),)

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
        ranges = zip(*(shard["indicators"] for shard in shards if shard["indicators"]))
        varying = [n for n, own in enumerate(ranges) if len({x for pair in own for x in pair}) > 1]
        self.calendar = [
            n for n in varying if self.family not in _OF_A_DAY or _NAMES[n] != "season"
        ]

    def expand(self, values: Array) -> Array:
        np = numpy()
        calendar = np.nan_to_num(self.indicators(values)[:, self.calendar])
        return np.hstack([super().expand(values), calendar])

    def describe(self) -> str:
        parts = ", ".join(["trend", *dict.fromkeys(_NAMES[n] for n in self.calendar)])
        zone = ", in UTC" * (self.family in ("timetz", "timestamptz"))
        return parts + zone + "; missing: the median" * self.imputes

    def check_stored(self) -> None:
        super().check_stored()
        if self.shape or not all(type(n) is int and 0 <= n < len(_NAMES) for n in self.calendar):
            raise ValueError(f"bad calendar of column {self.name!r}")
