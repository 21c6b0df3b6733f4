"""What every kind of encoder does for its column."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Optional

from madgpu.model.columns import Column

# How a column's values reach a worker: as float32, as float64, or as text that becomes a code.
Wire = Literal["singles", "doubles", "codes"]
# What a worker measures on its training rows: see `worker/data/statistics.py`.
Statistic = Literal["moments", "counts"]
# The network sees (x - mean) / divisor, and 0 where the divisor is 0. Each list has one value, or
# one for each element.
Scaling = Optional[tuple[list[float], list[float]]]
# A NumPy array with a row for each of the table's. The database loads this package without NumPy.
Array = Any


@dataclass
class Encoder(abc.ABC):
    """Its fields are its stored form."""

    kind: ClassVar[str]
    statistic: ClassVar[Statistic]

    name: str
    # Empty for a scalar. None for an imported model, until it meets a table.
    shape: list[int] | None = None
    # That of the column's type in training, if it is known.
    family: str | None = None
    # For a label: the type of its predictions.
    type_schema: str = "pg_catalog"
    type_name: str = "text"
    # A model of format 1 learnt from numbers as float32, and from classes of 15 digits.
    rounded: bool = False

    @property
    def size(self) -> int:
        """How many values of a row it takes up."""
        return math.prod(self.shape or [])

    @property
    def encoded_size(self) -> int:
        return math.prod(self.encoded_shape)

    @property
    @abc.abstractmethod
    def encoded_shape(self) -> list[int]:
        """That of one row, as the network gets it."""

    @property
    @abc.abstractmethod
    def scaling(self) -> Scaling: ...

    @abc.abstractmethod
    def check(self, column: Column) -> None:
        """Refuses a column that it cannot read."""

    @abc.abstractmethod
    def wire(self, column: Column) -> Wire: ...

    @abc.abstractmethod
    def sql(self, column: Column) -> str:
        """The column's value, in the type of its wire."""

    @abc.abstractmethod
    def expand(self, values: Array) -> Array:
        """From what the wire carries to the network's values, before scaling."""

    def check_stored(self) -> None:
        """Raises TypeError or ValueError for a state that madgpu could not have written."""
        if not isinstance(self.name, str) or not all(
            isinstance(axis, int) and axis > 0 for axis in self.shape or []
        ):
            raise ValueError(f"bad description of column {self.name!r}")
