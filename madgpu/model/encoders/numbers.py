"""Numbers, booleans and arrays of them."""

from __future__ import annotations

import array
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.columns import DOUBLE, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import (
    Array,
    Encoder,
    Measured,
    Scaling,
    Statistic,
    Wire,
    are_finite,
    numpy,
)
from madgpu.model.encoders.distribution import Distribution
from madgpu.model.encoders.reading import KEYS_NUMBER, as_numbers
from madgpu.model.names import quote

# Larger arrays, and those of several axes, are images or signals. Scaling their elements apart
# would blow up the ones that hardly vary, so they share one mean and deviation.
_LARGEST_SCALED_BY_ELEMENT = 256
# Scaling has flattened a column if its usual values then span less than this.
_FLATTENED = 0.02

# A label whose mean lies this many deviations above 0 needs no help to stay positive.
FAR_FROM_ZERO = 20
# The percentiles that a worker reports.
PERCENTILES = (2, 25, 75, 98)


@dataclass(frozen=True)
class Summary:
    """A column's training rows. Each list has one entry, or one for each element."""

    mean: list[float]
    # 0 for a constant.
    deviation: list[float]
    low: float
    high: float
    # From a sample of the largest shard.
    percentiles: list[list[float]]

    @classmethod
    def of(cls, shards: Sequence[Mapping[str, Any]]) -> Summary:
        rows = sum(shard["rows"] for shard in shards)
        means, deviations = [], []
        # Around one shard's mean, so that a large offset costs no digits.
        for i, origin in enumerate(shards[0]["mean"]):
            shifts = [(s["rows"] / rows, s["mean"][i] - origin, s["variance"][i]) for s in shards]
            shift = math.fsum(share * own for share, own, _ in shifts)
            variance = math.fsum(share * (var + (own - shift) ** 2) for share, own, var in shifts)
            span = max(s["high"][i] for s in shards) - min(s["low"][i] for s in shards)
            # Values such as 0.3 and 0.1 + 0.2 differ only by rounding.
            varies = span > 2 * math.ulp(origin)
            means.append(origin + shift)
            deviations.append(math.sqrt(variance) * varies)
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
        """Whether a few extreme values set the deviation."""
        for (low, lower, upper, high), deviation in zip(self.percentiles, self.deviation):
            if 0 < (upper - lower or high - low) < _FLATTENED * deviation:
                return True
        return False


@dataclass
class Numeric(Encoder):
    """What the encoders of numbers share."""

    choice = "number"
    plain_type = DOUBLE

    @property
    def is_pooled(self) -> bool:
        """Whether its elements share their statistics."""
        return len(self.shape or []) > 1 or self.size > _LARGEST_SCALED_BY_ELEMENT

    def _convert(self, column: Column) -> Column:
        column = as_numbers(column, self.family)
        if not column.type.is_numeric:
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes "
                "numbers there; cast it in a view"
            )
        return column

    def wire(self, column: Column) -> Wire:
        """Whatever float32 cannot hold travels whole, to be centred first."""
        name = column.type.scalar_name
        # Pixels and tokens are small, and would take twice the memory.
        narrow = name in ("bool", "int2", "float4") or (name == "int4" and self.is_pooled)
        return "singles" if narrow else "doubles"

    def sql(self, column: Column) -> str:
        brackets = "[]" * bool(column.type.element)
        through = f"::int4{brackets}" * (column.type.scalar_name == "bool")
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
            return _parse_key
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
        # An image must keep its shape.
        self.flag &= not self.is_pooled

    def indicators(self, values: Array) -> Array:
        """Inputs that need no statistics. A worker reports the range of each."""
        return values[:, :0]

    def _check_by_element(self, *lists: list[float] | None) -> None:
        for values in filter(None, lists):
            if not are_finite(values) or (
                self.shape is not None and len(values) not in (1, self.size)
            ):
                raise ValueError(f"bad scaling of column {self.name!r}")


def _parse_key(value: Any) -> Sequence[float]:
    is_number = isinstance(value, str) and re.fullmatch(KEYS_NUMBER, value)
    return (float(value) if is_number else math.nan,)


def in_words(values: Sequence[float]) -> str:
    return f"{values[0]:.6g}" if len(values) == 1 else "each element's own"


@dataclass
class Numbers(Numeric):
    kind = "numbers"

    mean: list[float] | None = None
    divisor: list[float] | None = None
    # The median, if it imputes.
    stand_in: list[float] | None = None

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

    def expand(self, values: Array) -> Array:
        if self.stand_in:
            np = numpy()
            values = np.where(np.isnan(values), np.array(self.stand_in, values.dtype), values)
        return values.astype("float32", copy=False) if self.rounded else values

    def standardize(self, summary: Summary, column: Column) -> None:
        self.mean, self.divisor = summary.mean, summary.deviation
        if self.wire(column) == "singles":
            # Then the same value is scaled alike, whichever type it has when it is scored.
            self.mean, self.divisor = (
                array.array("f", each).tolist() for each in (self.mean, self.divisor)
            )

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
