"""Categories and classes: one of a list of values, each known by its text."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar

from madgpu.errors import MadgpuError
from madgpu.model.columns import CODES, FLOATS, INTEGERS, TEXT, Column, Type
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Encoder, Scaling, Statistic, Wire

# The code of a value that the model lacks.
UNSEEN = -1
# `sql` gives equal values of these types the same text, under any settings of the caller's.
_ONE_SPELLING = (*INTEGERS, *FLOATS, "bool", "text", "varchar", "bpchar", "name", "date", *CODES)


def has_one_spelling(column: Column) -> bool:
    """False for citext, say, or for a timestamptz, whose text depends on the time zone."""
    kind = column.type
    return kind.is_enum or (kind.scalar_name in _ONE_SPELLING and column.collation is None)


def speller(kind: Type, trusted: bool) -> Callable[[Any], str] | None:
    """From the JSON of a value to its cast to text, for the types in which they are alike."""
    name = kind.builtin_name
    if name == "bpchar":
        return lambda value: parsing.as_text(value).rstrip(" ")
    if name in INTEGERS:
        return _whole_number
    # A caller may write these in other ways. The cast alone shows all of an inet's mask.
    canonical = trusted and name in ("date", *CODES) and name != "inet"
    plain = kind.is_enum or name in ("bool", "text", "varchar", "name")
    return parsing.as_text if plain or canonical else None


def _whole_number(value: Any) -> str:
    """pandas writes 3 as 3.0 if another row lacks a value."""
    if type(value) is parsing.Number and math.isfinite(float(value)):
        exact = Decimal(value)
        if exact == int(exact):
            return str(int(exact))
    raise parsing.WrongType("a whole number")


@dataclass
class Categories(Encoder):
    kind = "categories"
    choice = "category"
    plain_type = TEXT
    # How much of a text counts.
    characters: ClassVar[int | None] = None

    # A MADlib model may have None among its classes.
    values: list[str | None] = field(default_factory=list)
    # For a feature: training had one value, so the network is shown none.
    constant: bool = False
    # For a label: the class that binary metrics describe, if one was chosen.
    positive: str | None = None

    @property
    def expanded_shape(self) -> list[int]:
        return [len(self.values)]

    @property
    def scaling(self) -> Scaling:
        return ([0.0], [0.0]) if self.constant else None

    @property
    def statistic(self) -> Statistic:
        return "counts"

    def _convert(self, column: Column) -> Column:
        if column.type.element:
            raise MadgpuError(f"the model takes one value, not an array, in {column.name}")
        return column

    def wire(self, column: Column) -> Wire:
        return "codes"

    def sql(self, column: Column) -> str:
        """NaN and infinity count as NULL."""
        value, name = column.sql, column.type.scalar_name
        if name not in FLOATS:
            plain = (
                column.type.is_text or column.type.is_enum or name in (*INTEGERS, "bool", *CODES)
            )
            text = f"{value}::text" if plain else f"madgpu._exact_text({value})"
            # Or a query of distinct texts would take different ones for one.
            return f'{text} COLLATE "C"' if column.collation else text
        # Through numeric and float8, 1.0 and 1.00 are one class, and 0.1 is the same in any float.
        short = f"{value}::numeric::float8::numeric"
        text = f"{short}::text"
        if not self.rounded:
            text = f"CASE WHEN {short}::{name} = {value}::{name} THEN {text}"
            text += f" ELSE {_all_digits(value, name)} END"
        return f"CASE WHEN pg_catalog.abs({value}::float8) < 'Infinity'::float8 THEN {text} END"

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        return {value: code for code, value in enumerate(self.values) if value is not None}

    def parser(self, column: Column, trusted: bool) -> parsing.Parser | None:
        kind = column.type if self.key is None else TEXT
        spell = None if column.collation else speller(kind, trusted)
        if spell is None:
            return None
        codes, characters = self.codes, self.characters
        checks = not trusted and self.key is None and self.family not in (None, "an integer")
        expected, wanted = (bool, "a boolean") if kind.name == "bool" else (str, "a text")

        def parse(value: Any) -> Sequence[float]:
            if value is None:
                # MADlib counts a leading NULL as a value.
                return (0 if self.values[:1] == [None] else math.nan,)
            if kind.name in INTEGERS and type(value) is str and value in codes:
                return (codes[value],)
            code = codes.get(spell(value)[:characters], UNSEEN)
            if code == UNSEEN and checks and type(value) is not expected:
                raise parsing.WrongType(wanted)
            return (code,)

        return parse

    def expand(self, values: Array) -> Array:
        """One-hot. An unseen value gets all zeros."""
        return (values == range(len(self.values))).astype("float32")

    def describe(self) -> str:
        if self.constant:
            return "constant in training, so it has no effect"
        return f"one-hot over {len(self.values)} values; an unseen one is all zeros"

    def check_stored(self) -> None:
        super().check_stored()
        if not all(value is None or isinstance(value, str) for value in self.values) or (
            self.positive is not None and self.positive not in self.values
        ):
            raise ValueError(f"bad values of column {self.name!r}")


def _all_digits(value: str, type_name: str) -> str:
    if type_name != "numeric":
        return f"madgpu._exact_text({value})"
    # With a point for certain, so that only zeros after it are trimmed.
    return f"pg_catalog.rtrim(pg_catalog.rtrim(({value}::numeric + 0.0)::text, '0'), '.')"
