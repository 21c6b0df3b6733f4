"""What every kind of encoder does for its column."""

from __future__ import annotations

import abc
import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Optional

from madgpu.model.columns import Column, Type
from madgpu.model.encoders.parsing import Parser
from madgpu.model.encoders.reading import json_key

# How a column's values reach a worker: as float32, as float64, as text that becomes codes, or as
# bytes that the worker decodes.
Wire = Literal["singles", "doubles", "codes", "raw"]
# What a worker measures on its training rows: see `worker/data/statistics.py`.
Statistic = Literal["moments", "quantiles", "counts", "marks", "nothing"]
# One column's, from each shard that has rows.
Measured = Sequence[Mapping[str, Any]]
# The network sees (x - mean) / divisor, and 0 where the divisor is 0. Each list has one value, or
# one for each element.
Scaling = Optional[tuple[list[float], list[float]]]
# A NumPy array with a row for each of the table's.
Array = Any

# A number beyond float32's range counts as missing.
LARGEST = 3.4e38


def numpy() -> Any:
    """Only workers transform rows. The database loads this package without NumPy."""
    return importlib.import_module("numpy")


def are_finite(values: Iterable[float]) -> bool:
    return all(map(math.isfinite, values))


@dataclass
class Encoder(abc.ABC):
    """Its fields are its stored form."""

    kind: ClassVar[str]
    # Its name in the option `encode`.
    choice: ClassVar[str]
    # A type that `parser` always takes, and that has all that `sql` gives.
    plain_type: ClassVar[Type]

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
    # The column's type in training, as SQL spells it.
    declared: str | None = None
    # The column, if `name` is not it, and the key of its JSON object.
    column: str | None = None
    key: str | None = None
    # Whether a missing value gets a stand-in, and whether one more input says that it did.
    imputes: bool = False
    flag: bool = False

    @property
    def column_name(self) -> str:
        return self.column or self.name

    @property
    def size(self) -> int:
        return math.prod(self.shape or [])

    @property
    def wire_size(self) -> int:
        """How many values of a worker's row it takes up."""
        return self.size

    @property
    def encoded_size(self) -> int:
        return math.prod(self.encoded_shape)

    @property
    def encoded_shape(self) -> list[int]:
        """That of one row, as the network gets it."""
        return [math.prod(self.expanded_shape) + 1] if self.flag else self.expanded_shape

    @property
    @abc.abstractmethod
    def expanded_shape(self) -> list[int]:
        """The same, without the flag."""

    @property
    def scaling(self) -> Scaling:
        return None

    @property
    def learns(self) -> bool:
        """Whether it is incomplete, and of unknown size, until `learn` has had the rows."""
        return self.imputes

    @property
    @abc.abstractmethod
    def statistic(self) -> Statistic: ...

    def read(self, column: Column) -> Column:
        """What it takes from its column. `wire` and `sql` are given that."""
        if self.key is not None:
            return json_key(column, self.key, as_number=self.choice == "number")
        return self._convert(column)

    @abc.abstractmethod
    def _convert(self, column: Column) -> Column:
        """Refuses a column that it cannot read."""

    @abc.abstractmethod
    def wire(self, column: Column) -> Wire: ...

    @abc.abstractmethod
    def sql(self, column: Column) -> str:
        """The column's value, in the type of its wire."""

    @abc.abstractmethod
    def parser(self, column: Column, trusted: bool) -> Parser | None:
        """What `read` and `sql` do, for the JSON of one value; None if only SQL can read its type.

        A `trusted` value comes from a column of that type. The parser of a key gets its value.
        """

    def learn(self, shards: Measured) -> None:
        # A flag that training never raises would have weights that nothing has trained.
        self.flag = self.imputes and any(shard["missing"] for shard in shards)

    @abc.abstractmethod
    def expand(self, values: Array) -> Array:
        """From what the wire carries to the network's values, before scaling. NaN is missing."""

    def encode(self, values: Array) -> Array:
        if not self.imputes:
            return self.expand(values)
        np = numpy()
        present = abs(values) < LARGEST
        expanded = self.expand(np.where(present, values, np.nan))
        return np.hstack([expanded, ~present.all(axis=1, keepdims=True)]) if self.flag else expanded

    @abc.abstractmethod
    def describe(self) -> str:
        """For madgpu.features."""

    def exported(self) -> Encoder:
        """As it is for a Keras file, which has the scaling inside it."""
        return self

    def check_stored(self) -> None:
        """Raises TypeError or ValueError for a state that madgpu could not have written."""
        texts = self.name, self.column or "", self.key or "", self.declared or ""
        if not all(isinstance(text, str) and "\0" not in text for text in texts) or not all(
            isinstance(axis, int) and axis > 0 for axis in self.shape or []
        ):
            raise ValueError(f"bad description of column {self.name!r}")
