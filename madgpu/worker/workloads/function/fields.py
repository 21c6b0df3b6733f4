"""How the database describes columns to a worker. It uses the standard library alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

# Values of these kinds travel in PostgreSQL's binary format. Each is named after its type.
NUMBER_KINDS = ("bool", "int2", "int4", "int8", "float4", "float8")
BINARY_KINDS = (*NUMBER_KINDS, "bytea", "date", "time", "timestamp", "timestamptz", "interval")
# Values of these kinds travel as their text. OTHER is any type that has no kind of its own.
TEXT, NUMERIC, JSON, OTHER = "text", "numeric", "json", "other"
# One of pgvector's types. It reaches the worker as an array of float4.
VECTOR = "vector"
# In an `Extent`, this is the scale of NaN and of the infinities.
NO_SCALE = -1


class Field(NamedTuple):
    name: str
    kind: str
    is_array: bool
    # The type as SQL writes it.
    declared: str


def fields_from(listed: Iterable[Sequence[Any]]) -> list[Field]:
    """JSON turns each field into a list. This turns them back."""
    return [Field(*each) for each in listed]


class Extent(NamedTuple):
    """What a column's values need of an Arrow type, beyond what the column's own type says."""

    # The most digits that a numeric has before its decimal point.
    digits: int = 0
    # The lowest and the highest scale of the numerics.
    scales: Sequence[int] = ()
    # The fewest and the most dimensions of the arrays that are not empty.
    dimensions: Sequence[int] = ()

    def merged(self, other: Extent) -> Extent:
        return Extent(
            max(self.digits, other.digits),
            _ends([*self.scales, *other.scales]),
            _ends([*self.dimensions, *other.dimensions]),
        )


def _ends(values: list[int]) -> list[int]:
    return sorted({min(values), max(values)}) if values else []
