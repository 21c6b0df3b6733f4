"""Arrays of numbers whose first axis varies in length."""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace
from typing import Any

from madgpu.common.columns import DOUBLE, DOUBLES, Column
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import BranchSpec, Encoder, Request, are_finite
from madgpu.model.encoders.numbers import in_words
from madgpu.model.encoders.raw import FirstLayers, Raw


@dataclass
class Sequences(Raw):
    """Encodes arrays of varying length. A short array is padded at its end.

    The shape is the number of steps and, for arrays of two axes, the number of values in a step. An
    array is sent to the worker in the binary form of float8[].
    """

    kind = "sequences"
    choice = "sequence"
    plain_type = DOUBLES
    sample = 5_000, 16 * 2**20
    takes = "an array of numbers"
    cutting = "its first steps are left out"
    may_await_shape = True
    decoder = "sequences:SequenceDecoder"

    # The scaling for each value of a step. The decoder applies it, since padding is not scaled.
    mean: list[float] | None = None
    divisor: list[float] | None = None
    padding: float = 0.0
    # Whether a Masking layer looks for the padding, so that no real step may equal it.
    masked: bool = False
    # Whether a mask follows the values, with 1 for each real step and 0 for padding. madgpu's own
    # networks use it.
    marks_steps: bool = False

    @classmethod
    def initial_fields(cls, request: Request) -> dict[str, Any]:
        return {"shape": [1], "marks_steps": request.own_network}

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
        through = "::int4[]" if column.type.scalar_name == "bool" else ""
        numbers = f"{column.sql}{through}::float8[]"
        whole = f"pg_catalog.array_replace({numbers}, NULL::float8, 'NaN'::float8)"
        return f"pg_catalog.array_send({whole})"

    def field(self, value: Any) -> bytes:
        elements, shape = parsing.flattened(value)
        if not shape:
            raise parsing.WrongType(self.takes)
        bounds = [number for length in shape for number in (length, 1)] if elements else []
        header = struct.pack(f">{3 + len(bounds)}i", len(bounds) // 2, 0, DOUBLE.oid, *bounds)
        return header + b"".join(struct.pack(">id", 8, parsing.number(each)) for each in elements)

    def suit_network(self, layers: FirstLayers, scale: str | float) -> list[str]:
        if layers.ids is not None:
            return []
        self.divisor = None if isinstance(scale, str) else [scale]
        if layers.mask_value is not None:
            self.masked, self.padding = True, layers.mask_value
        elif layers.exist:
            return [
                f"short arrays in column {quote(self.column_name)} are padded with zeros, which "
                "the network takes for steps; start it with a Masking layer"
            ]
        return []

    def branches(self) -> list[BranchSpec]:
        if not self.marks_steps:
            return []
        return [BranchSpec("sequence", (self.steps, self.size // self.steps))]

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


def as_sequences(feature: Encoder, shape: list[int] | None) -> Sequences:
    """Gives an imported model's feature this shape, and makes it a sequence if it is not one."""
    if isinstance(feature, Sequences):
        return replace(feature, shape=shape)
    return Sequences(feature.name, shape, column=feature.column)
