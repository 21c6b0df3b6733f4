"""Values of any length, which a worker decodes into words of a fixed number.

A row's first word is the value's state. `worker/data/decoders` has the decoding.
"""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.columns import Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Encoder, Statistic, Wire
from madgpu.model.names import quote

WHOLE, CUT, MISSING, UNREADABLE = 0.0, 1.0, math.nan, math.inf


@dataclass
class Raw(Encoder):
    """Until a worker has seen a sample of the column, its shape is a placeholder."""

    # The most values, and the most bytes, of that sample.
    sample: ClassVar[tuple[int, int]]
    # What it reads, and what happens to a value that is too long, in words.
    takes: ClassVar[str]
    cutting: ClassVar[str] = ""
    # Whether an imported model may store it without a shape, which each source then gives it.
    may_await_shape: ClassVar[bool] = False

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
        """Its wire carries no numbers: see `field`."""
        return None

    @abc.abstractmethod
    def field(self, value: Any) -> bytes:
        """What `sql` gives, from the JSON of a value that is not null."""

    def expand(self, values: Array) -> Array:
        return values[:, 1:]

    def encode(self, values: Array) -> Array:
        """A missing value is all zeros, which is why it needs no flag."""
        return self.expand(values)

    def check_stored(self) -> None:
        super().check_stored()
        unsized = not self.shape and not (self.shape is None and self.may_await_shape)
        if unsized or self.size > limits.ROW_VALUES or self.flag or self.key is not None:
            raise ValueError(f"bad description of column {self.name!r}")
