"""Encodes only whether a column or a key has a value, where the value itself tells nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common.columns import BOOLEAN, FLOATS, TEXT, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Encoder, Statistic, Wire
from madgpu.model.encoders.formulas import Formula, unchanged
from madgpu.model.encoders.reading import BLANKS, is_textual, matches, trimmed

_JSON_WITHOUT_VALUE = r'null|"(?: |\\[trn])*"'


@dataclass
class Presence(Encoder):
    """Gives 1 if there is a value and 0 if not, so the input itself is never missing.

    NULL, a blank text, NaN and an infinite number count as no value.
    """

    kind = "presence"
    choice = "presence"
    plain_type = TEXT
    reads_keys = True

    @classmethod
    def suits(cls, column: Column) -> bool:
        return True

    @property
    def expanded_shape(self) -> list[int]:
        return [1]

    @property
    def learns(self) -> bool:
        return True

    @property
    def statistic(self) -> Statistic:
        return "nothing"

    def _convert(self, column: Column) -> Column:
        name = column.type.builtin_name
        if is_textual(column):
            test = f"pg_catalog.length({trimmed(column)}) > 0"
        elif name in ("json", "jsonb"):
            test = f"NOT {matches(column, _JSON_WITHOUT_VALUE)}"
        elif name in FLOATS:
            test = f"{column.sql}::text NOT IN ('NaN', 'Infinity', '-Infinity')"
        else:
            # IS NULL would also hold for a composite value whose fields are NULL.
            test = f"pg_catalog.pg_column_size({column.sql}) > 0"
        return column.derived(f"({test}) IS TRUE", BOOLEAN)

    def wire(self, column: Column) -> Wire:
        return "singles"

    def sql(self, column: Column) -> str:
        return f"{column.sql}::int4::float4"

    def parser(self, column: Column, trusted: bool) -> parsing.Parser:
        name = column.type.builtin_name
        may_be_blank = is_textual(column) or name in ("json", "jsonb")

        def parse(value: Any) -> Sequence[float]:
            if name in FLOATS:
                return (math.isfinite(parsing.number(value)),)
            if may_be_blank and isinstance(value, str):
                return (bool(value.strip(BLANKS)),)
            return (value is not None,)

        return parse

    def expand(self, values: Array) -> Array:
        return values

    def formulas(self) -> list[Formula]:
        return [Formula(unchanged, [0])]

    def describe(self) -> str:
        return "only whether it has a value"

    def check_stored(self) -> None:
        super().check_stored()
        if self.shape or self.flag:
            raise ValueError(f"bad description of column {self.name!r}")
