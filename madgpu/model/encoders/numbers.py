"""Numbers, booleans and arrays of them."""

from __future__ import annotations

import array
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from madgpu.common.columns import DOUBLE, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing, ranges
from madgpu.model.encoders.base import (
    Array,
    Encoder,
    Measured,
    Request,
    Scaling,
    ScalingProblem,
    Statistic,
    Wire,
    are_finite,
    numpy,
)
from madgpu.model.encoders.distribution import Distribution
from madgpu.model.encoders.formulas import Formula, Values, unchanged
from madgpu.model.encoders.graph import Tensor
from madgpu.model.encoders.reading import as_numbers, is_textual, text_as_number

# Arrays larger than this, and arrays of several axes, are taken for images or signals. Scaling each
# element separately would magnify those that hardly vary, so all elements share one mean and
# standard deviation.
_LARGEST_SCALED_BY_ELEMENT = 256
# Scaling has flattened a column if its usual values then span less than this.
_FLATTENED = 0.02

# At most 3% of any column's values are this many deviations from their mean.
_FAR_DEVIATIONS = 6

# A label whose mean lies this many deviations above 0 needs no help to stay positive.
FAR_FROM_ZERO = 20
# The percentiles that a worker reports.
PERCENTILES = (2, 25, 75, 98)


@dataclass(frozen=True)
class Summary:
    """Statistics of a column's training rows. Each list has one entry, or one for each element."""

    mean: list[float]
    # The standard deviation. It is 0 for a constant.
    deviation: list[float]
    low: float
    high: float
    # The values at `PERCENTILES`. `of` takes them from a sample of the largest shard.
    percentiles: list[list[float]]

    @classmethod
    def of(cls, shards: Sequence[Mapping[str, Any]]) -> Summary:
        rows = sum(shard["rows"] for shard in shards)
        means, deviations = [], []
        # The sums are taken relative to one shard's mean, so that a large offset loses no
        # precision.
        for i, origin in enumerate(shards[0]["mean"]):
            shifts = [(s["rows"] / rows, s["mean"][i] - origin, s["variance"][i]) for s in shards]
            shift = math.fsum(share * own for share, own, _ in shifts)
            variance = math.fsum(share * (var + (own - shift) ** 2) for share, own, var in shifts)
            span = max(s["high"][i] for s in shards) - min(s["low"][i] for s in shards)
            # Values such as 0.3 and 0.1 + 0.2 differ only by rounding.
            varies = span > 2 * math.ulp(origin)
            means.append(origin + shift)
            deviations.append(math.sqrt(variance) if varies else 0.0)
        low, high = min(min(s["low"]) for s in shards), max(max(s["high"]) for s in shards)
        return cls(
            means, deviations, low, high, max(shards, key=lambda s: s["rows"])["percentiles"]
        )

    @classmethod
    def with_gaps(cls, shards: Measured) -> Summary:
        elements = Distribution.by_element(shards)
        means, deviations = map(list, zip(*(each.moments() for each in elements)))
        low, high = min(each.low for each in elements), max(each.high for each in elements)
        percentiles = [[each.quantile(p / 100) for p in PERCENTILES] for each in elements]
        return cls(means, deviations, low, high, percentiles)

    @property
    def is_far_above_zero(self) -> bool:
        return all(m > FAR_FROM_ZERO * d for m, d in zip(self.mean, self.deviation))

    @property
    def needs_centring(self) -> bool:
        """Whether float32 has fewer than about a hundred values within one deviation."""
        return any(abs(m) > 2**17 * d > 0 for m, d in zip(self.mean, self.deviation))

    @property
    def is_flattened(self) -> bool:
        """Whether a few extreme values dominate the standard deviation."""
        for (low, lower, upper, high), deviation in zip(self.percentiles, self.deviation):
            if 0 < (upper - lower or high - low) < _FLATTENED * deviation:
                return True
        return False


@dataclass
class Numeric(Encoder):
    """The base class of the encoders of numbers."""

    choice = "number"
    plain_type = DOUBLE
    reads_keys = True
    shaped_by: ClassVar[tuple[str, ...]] = ("scale",)
    takes_column_shape = True
    takes_number_as_is = True

    # For a scalar that varied in training: both bounds of `usual_range`, then `least_usual_size`.
    usual: list[float] = field(default_factory=list)

    @classmethod
    def is_default_for(cls, column: Column) -> bool:
        return column.type.is_numeric or column.type.is_vector

    @classmethod
    def is_usual_for(cls, column: Column) -> bool:
        return cls.is_default_for(column) or column.type.builtin_name in ("interval", "money")

    @classmethod
    def suits(cls, column: Column) -> bool:
        return cls.is_usual_for(column) or is_textual(column)

    @property
    def usual_range(self) -> tuple[float, float] | None:
        bounds = self.usual or self._estimated_range()
        return (bounds[0], bounds[1]) if bounds and not self.shape else None

    @property
    def least_usual_size(self) -> float:
        return self.usual[2] if self.usual else 0.0

    def _estimated_range(self) -> list[float]:
        """Estimates the usual range for a model that was stored without `usual`."""
        return []

    @property
    def is_pooled(self) -> bool:
        return len(self.shape or []) > 1 or self.size > _LARGEST_SCALED_BY_ELEMENT

    def _reads_text(self, column: Column) -> bool:
        """Whether the value is a text, which counts as missing unless it is a number."""
        trained_on_text = self.imputes and self.family == "text"
        return self.key is not None or (trained_on_text and is_textual(column))

    def _convert(self, column: Column) -> Column:
        if self._reads_text(column):
            return text_as_number(column)
        column = as_numbers(column, self.family)
        if not column.type.is_numeric:
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes "
                "numbers there; cast it in a view"
            )
        return column

    def wire(self, column: Column) -> Wire:
        """A type that float32 cannot hold is sent as float64, to be centred before rounding."""
        name = column.type.scalar_name
        # Pixels and token ids are small integers, and would take twice the memory as float64.
        narrow = name in ("bool", "int2", "float4") or (name == "int4" and self.is_pooled)
        return "singles" if narrow else "doubles"

    def sql(self, column: Column) -> str:
        brackets = "[]" if column.type.element else ""
        through = f"::int4{brackets}" if column.type.scalar_name == "bool" else ""
        target = "float4" if self.wire(column) == "singles" else "float8"
        value, nan = f"{column.sql}{through}::{target}{brackets}", f"'NaN'::{target}"
        if not self.imputes:
            return value
        # A row's numbers travel in one array, where a NULL makes them all missing.
        if brackets:
            return f"pg_catalog.array_replace({value}, NULL::{target}, {nan})"
        return f"COALESCE({value}, {nan})"

    def parser(self, column: Column, trusted: bool) -> parsing.Parser | None:
        if self.key is not None:
            return lambda value: (parsing.number_in_text(value),)
        if self._reads_text(column):
            return _parse_text_or_number
        if not (column.type.is_numeric or column.type.is_vector):
            return None
        size, is_vector = self.size, column.type.is_vector

        def parse(value: Any) -> Sequence[float]:
            if size == 1 and type(value) is parsing.Number:
                return (float(value),)
            if is_vector and type(value) is str:
                value = parsing.vector(value)
            if value is None or (self.imputes and value == []):
                return [math.nan] * size
            elements, _ = parsing.flattened(value)
            if len(elements) != size:
                raise parsing.WrongType(f"{size} numbers" if size > 1 else "one number")
            return list(map(parsing.number, elements))

        return parse

    def learn(self, shards: Measured) -> None:
        super().learn(shards)
        # A flag would flatten an image, which must keep its shape.
        self.flag &= not self.is_pooled
        if not self.shape:
            self.usual = self._usual_in(Distribution.by_element(shards)[0])

    def _usual_in(self, values: Distribution) -> list[float]:
        return ranges.usual_values_of(values)

    def summary(self, shards: Measured) -> Summary:
        return Summary.with_gaps(shards) if self.imputes else Summary.of(shards)

    def widen_range(self, shards: Measured) -> None:
        if not self.usual_range:
            return
        if self.learns:
            seen = copy.deepcopy(self)
            seen.learn(shards)
            usual = seen.usual
        else:
            summary = self.summary(shards)
            low, *_, high = summary.percentiles[0]
            usual = ranges.usual_values(summary.low, low, high, summary.high)
        if usual:
            before = [*self.usual_range, self.least_usual_size]
            self.usual = [pick(*pair) for pick, pair in zip((min, max, min), zip(before, usual))]

    def check_stored(self) -> None:
        super().check_stored()
        if len(self.usual) not in (0, 3) or not are_finite(self.usual):
            raise ValueError(f"bad range of column {self.name!r}")

    def _check_by_element(self, *lists: list[float] | None) -> None:
        for values in filter(None, lists):
            if not are_finite(values) or (
                self.shape is not None and len(values) not in (1, self.size)
            ):
                raise ValueError(f"bad scaling of column {self.name!r}")


def _parse_text_or_number(value: Any) -> Sequence[float]:
    return (parsing.number_in_text(value) if type(value) is str else parsing.number(value),)


def in_words(values: Sequence[float]) -> str:
    return f"{values[0]:.6g}" if len(values) == 1 else "each element's own"


@dataclass
class Numbers(Numeric):
    kind = "numbers"
    is_elementwise = True

    mean: list[float] | None = None
    divisor: list[float] | None = None
    # The median, which replaces a missing value. It is None unless the encoder imputes.
    stand_in: list[float] | None = None

    @classmethod
    def serves(cls, request: Request) -> bool:
        return not request.robust

    @property
    def needs_description(self) -> bool:
        return self.learns

    @property
    def expanded_shape(self) -> list[int]:
        return self.shape or [1]

    @property
    def scaling(self) -> Scaling:
        if self.divisor is None:
            return None
        mean, divisor = self.mean or [0.0], self.divisor
        if self.flag:
            mean, divisor = (each * (self.size // len(each)) for each in (mean, divisor))
            return [*mean, 0.0], [*divisor, 1.0]
        return mean, divisor

    @property
    def statistic(self) -> Statistic:
        return "quantiles" if self.imputes else "moments"

    def learn(self, shards: Measured) -> None:
        super().learn(shards)
        self.stand_in = [each.median for each in Distribution.by_element(shards)]

    def _estimated_range(self) -> list[float]:
        if not (self.mean and self.divisor and self.divisor[0]):
            return []
        return [self.mean[0] + side * _FAR_DEVIATIONS * self.divisor[0] for side in (-1, 1)]

    def expand(self, values: Array) -> Array:
        if self.stand_in:
            np = numpy()
            values = np.where(np.isnan(values), np.array(self.stand_in, values.dtype), values)
        return values.astype("float32", copy=False) if self.rounded else values

    def formulas(self) -> list[Formula]:
        return [Formula(_as_single if self.rounded else unchanged, range(self.size))]

    @property
    def stand_ins(self) -> Sequence[float]:
        return self.stand_in or super().stand_ins

    def standardize(self, summary: Summary, column: Column) -> None:
        self.mean, self.divisor = summary.mean, summary.deviation
        if not self.shape and not self.imputes and summary.deviation[0]:
            low, *_, high = summary.percentiles[0]
            self.usual = ranges.usual_values(summary.low, low, high, summary.high)
        if self.wire(column) == "singles":
            # With these rounded to float32, a value is scaled alike whichever type it has when it
            # is scored.
            self.mean, self.divisor = (
                array.array("f", each).tolist() for each in (self.mean, self.divisor)
            )

    @property
    def _was_constant(self) -> bool:
        return 0 in (self.divisor or [])

    def _may_lose_digits(self, column: Column) -> bool:
        return self.mean is None and not self.is_pooled and self.wire(column) == "doubles"

    def scaling_needs_rows(self, column: Column, scale: str | float) -> bool:
        return scale == "standard" or self._was_constant or self._may_lose_digits(column)

    def fit_scaling(
        self, column: Column, scale: str | float, shards: Measured
    ) -> list[ScalingProblem]:
        problems: list[ScalingProblem] = []
        if scale == "standard":
            summary = self.summary(shards)
            self.standardize(summary, column)
            if not any(summary.deviation) and not self.flag:
                problems.append("constant")
            if summary.is_flattened:
                problems.append("flattened")
        elif not isinstance(scale, str):
            self.divisor = [scale]
        elif self._was_constant:
            pairs = zip(self.divisor or [], self.summary(shards).deviation)
            if any(now and not then for then, now in pairs):
                problems.append("no longer constant")
        if self._may_lose_digits(column) and self.summary(shards).needs_centring:
            problems.append("uncentred")
        return problems

    def follow_label(self, other: Encoder) -> None:
        if scaled := as_quantity(other):
            self.mean, self.divisor = scaled.mean, scaled.divisor

    def describe(self) -> str:
        if self.divisor is None:
            text = "not scaled"
        elif not any(self.divisor):
            text = "constant in training, so it has no effect"
        elif self.mean is None:
            text = f"divided by {in_words(self.divisor)}"
        else:
            text = (
                f"scaled by mean ({in_words(self.mean)}) and deviation ({in_words(self.divisor)})"
            )
        return text + (
            f"; missing: the median ({in_words(self.stand_in)})" if self.stand_in else ""
        )

    def exported(self) -> Encoder:
        return replace(self, mean=None, divisor=None)

    def check_stored(self) -> None:
        super().check_stored()
        self._check_by_element(self.mean, self.divisor, self.stand_in)


def _as_single(values: Values) -> Tensor:
    return values.filled.as_single()


def as_quantity(label: Encoder) -> Numbers | None:
    """Returns the label if it has numbers that can be scaled, and None for classes or a picture."""
    return label if isinstance(label, Numbers) else None
