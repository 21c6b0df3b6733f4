"""Arrays of numbers whose first axis varies in length."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from madgpu.model.columns import DOUBLE, DOUBLES, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import are_finite
from madgpu.model.encoders.numbers import in_words
from madgpu.model.encoders.raw import Raw


@dataclass
class Sequences(Raw):
    """The shape is the steps and, for arrays of two axes, the values of a step.

    A shorter array is padded at its end. It travels in the binary form of float8[].
    """

    kind = "sequences"
    choice = "sequence"
    plain_type = DOUBLES
    sample = 5_000, 16 * 2**20
    takes = "an array of numbers"
    cutting = "its first steps are left out"
    may_await_shape = True

    # For each value of a step. Padding is not scaled, so the scaling is part of the decoding.
    mean: list[float] | None = None
    divisor: list[float] | None = None
    padding: float = 0.0
    # Whether a Masking layer looks for the padding, so that no real step may equal it.
    masked: bool = False
    # For madgpu's own networks: a 1 for each real step and a 0 for the others follow the values.
    marks_steps: bool = False

    @property
    def steps(self) -> int:
        return (self.shape or [1])[0]

    @property
    def wire_size(self) -> int:
        return 1 + self.encoded_size

    @property
    def expanded_shape(self) -> list[int]:
        return [self.size + self.steps] if self.marks_steps else super().expanded_shape

    @staticmethod
    def reads(column: Column) -> bool:
        return bool(column.type.element) and column.type.is_numeric

    def sql(self, column: Column) -> str:
        numbers = column.sql + "::int4[]" * (column.type.scalar_name == "bool") + "::float8[]"
        whole = f"pg_catalog.array_replace({numbers}, NULL::float8, 'NaN'::float8)"
        return f"pg_catalog.array_send({whole})"

    def field(self, value: Any) -> bytes:
        elements, shape = parsing.flattened(value)
        if not shape:
            raise parsing.WrongType(self.takes)
        bounds = [number for length in shape for number in (length, 1)] if elements else []
        header = struct.pack(f">{3 + len(bounds)}i", len(bounds) // 2, 0, DOUBLE.oid, *bounds)
        return header + b"".join(struct.pack(">id", 8, parsing.number(each)) for each in elements)

    def describe(self) -> str:
        text = f"its last {self.steps} steps, padded" if self.shape else "all its steps, padded"
        if self.masked or self.marks_steps:
            text += " and masked"
        if self.divisor:
            mean, deviation = in_words(self.mean or [0]), in_words(self.divisor)
            text += f"; scaled by mean ({mean}) and deviation ({deviation})"
        return text

    def check_stored(self) -> None:
        super().check_stored()
        scalings = [each for each in (self.mean, self.divisor) if each]
        sized = all(len(each) in (1, self.size // self.steps) for each in scalings)
        finite = all(map(are_finite, [*scalings, [self.padding]]))
        if len(self.shape or []) > 2 or not (sized and finite and all(self.divisor or [])):
            raise ValueError(f"bad description of column {self.name!r}")
