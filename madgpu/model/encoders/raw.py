"""Values of any length, which a worker decodes into a numeric array of fixed length.

The array's first element is the value's state: WHOLE, CUT, MISSING or UNREADABLE. The decoders are
in `worker/workloads/keras/data/decoders`.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from madgpu.common import limits
from madgpu.common.columns import INTEGERS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Encoder, Statistic, Wire

WHOLE, CUT, MISSING, UNREADABLE = 0.0, 1.0, math.nan, math.inf


class Unreadable(ValueError):
    """A value cannot be decoded. The message describes it, such as "an array of 3 axes"."""


class FirstLayers(NamedTuple):
    """How the first layers of the user's network take one feature."""

    # The number of ids in the smallest Embedding that reads the feature, if any does.
    ids: int | None
    # The value that a Masking layer looks for, if one reads the feature.
    mask_value: float | None
    # False if madgpu has yet to make the network.
    exist: bool


@dataclass
class Raw(Encoder):
    """The base class of the encoders whose values a worker decodes from bytes.

    The shape is a placeholder until a worker has seen a sample of the column.
    """

    is_decoded = True
    has_bounded_field = False
    # The decoder's class, as "module:class" in the worker's package `decoders`.
    decoder: ClassVar[str]
    # The limits on the sample that a worker sees: its number of values, and its bytes.
    sample: ClassVar[tuple[int, int]]
    # Phrases for messages: what the encoder reads, and what happens to a value that is too long.
    takes: ClassVar[str]
    cutting: ClassVar[str] = ""
    # Whether an imported model may store the encoder without a shape. Each source then supplies
    # one.
    may_await_shape: ClassVar[bool] = False

    @classmethod
    def suits(cls, column: Column) -> bool:
        return cls.reads(column)

    @property
    def wire_size(self) -> int:
        return 1 + self.size

    @property
    def expanded_shape(self) -> list[int]:
        return self.shape or [1]

    @property
    def learns(self) -> bool:
        return True

    @property
    def statistic(self) -> Statistic:
        return "nothing"

    @staticmethod
    @abc.abstractmethod
    def reads(column: Column) -> bool: ...

    def _convert(self, column: Column) -> Column:
        if not self.reads(column):
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes "
                f"{self.takes} there; convert it in a view"
            )
        return column

    def wire(self, column: Column) -> Wire:
        return "raw"

    def parser(self, column: Column, trusted: bool) -> parsing.Parser | None:
        """There is no parser, since the value is sent as bytes and not as numbers: see `field`."""
        return None

    @abc.abstractmethod
    def field(self, value: Any) -> bytes:
        """Returns the bytes that `sql` would give, from the JSON of a value that is not null."""

    def expand(self, values: Array) -> Array:
        return values[:, 1:]

    def encode(self, values: Array) -> Array:
        """A missing value is all zeros, which is why it needs no flag."""
        return self.expand(values)

    def true_values(self, values: Array) -> Array:
        return self.expand(values)

    def may_give_ids(self, column: Column) -> bool:
        """Whether an Embedding can look up the values that this column is decoded into."""
        return column.type.scalar_name in INTEGERS

    def suit_network(self, layers: FirstLayers, scale: str | float) -> list[str]:
        """Makes the choices that do not depend on the rows, and returns notices for the user."""
        return []

    def adaptation_notice(self) -> str | None:
        """What the user should know of the choices that a worker made from the sample."""
        return None

    def check_stored(self) -> None:
        super().check_stored()
        unsized = not self.shape and not (self.shape is None and self.may_await_shape)
        misplaced = self.key is not None and not self.reads_keys
        if unsized or self.size > limits.ROW_VALUES or self.flag or misplaced:
            raise ValueError(f"bad description of column {self.name!r}")


def decoded_among(encoders: Iterable[Encoder]) -> list[Raw]:
    """Returns the encoders whose values a worker decodes from bytes."""
    return [each for each in encoders if isinstance(each, Raw)]
