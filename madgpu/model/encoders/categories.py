"""Encodes categories and classes. Each is one of a list of values, identified by its text."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar

from madgpu.common.columns import CODES, FLOATS, INTEGERS, TEXT, Column, Type
from madgpu.common.errors import MadgpuError
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import (
    Array,
    Encoder,
    Measured,
    Request,
    Scaling,
    ScalingProblem,
    Statistic,
    Wire,
)
from madgpu.model.encoders.formulas import Formula, equal_to
from madgpu.model.encoders.reading import DATED, as_time, is_textual

# The code of a value that the model lacks.
UNSEEN = -1
# `sql` gives equal values of these types the same text, under any settings of the caller's.
_ONE_SPELLING = (*INTEGERS, *FLOATS, "bool", "text", "varchar", "bpchar", "name", "date", *CODES)
_WHOLE_WITH_A_POINT = re.compile(r"(-?[0-9]+)[.]0+")


def has_one_spelling(column: Column) -> bool:
    """Whether equal values of the column always have the same text.

    That is false for citext, for example, and for timestamptz, whose text depends on the time zone.
    """
    kind = column.type
    return kind.is_enum or (kind.scalar_name in _ONE_SPELLING and column.collation is None)


def speller(kind: Type, trusted: bool) -> Callable[[Any], str] | None:
    """Returns a function that turns a value's JSON into the text that a cast would give.

    Returns None for a type in which the two may differ.
    """
    name = kind.builtin_name
    if name == "bpchar":
        return lambda value: parsing.as_text(value).rstrip(" ")
    if name in INTEGERS:
        return _whole_number
    # A caller may write these types in other ways, so their JSON must come from the server. For an
    # inet, only the cast always shows the mask.
    canonical = trusted and name in ("date", *CODES) and name != "inet"
    plain = kind.is_enum or name in ("bool", "text", "varchar", "name")
    return parsing.as_text if plain or canonical else None


def _whole_number(value: Any) -> str:
    """Drops the point of a whole number, since pandas writes 3 as 3.0 if another row has no value.

    A number with a fraction stays as it is, and so becomes an unseen category.
    """
    if type(value) is parsing.Number and math.isfinite(float(value)):
        exact = Decimal(value)
        return str(int(exact)) if exact == int(exact) else value
    raise parsing.WrongType("a whole number")


@dataclass
class Categories(Encoder):
    kind = "categories"
    choice = "category"
    plain_type = TEXT
    reads_keys = True
    gives_one_code = True
    has_classes = True
    # Whether `values` has all the column's values, and not only the frequent ones.
    keeps_every_value: ClassVar[bool] = True
    # How many characters of a text are compared. None means all of them.
    characters: ClassVar[int | None] = None

    # A MADlib model may have None among its classes.
    values: list[str | None] = field(default_factory=list)
    # For a feature: whether training had only one value. The network then always gets 0.
    constant: bool = False
    # For a label: the class that binary metrics describe, if one was chosen.
    positive: str | None = None

    @classmethod
    def is_default_for(cls, column: Column) -> bool:
        return is_textual(column)

    @classmethod
    def is_usual_for(cls, column: Column) -> bool:
        element = column.type.element
        has_texts = element is not None and (element.is_text or element.is_enum)
        return is_textual(column) or has_texts or column.type.scalar_name in CODES

    @classmethod
    def suits(cls, column: Column) -> bool:
        return True

    @classmethod
    def serves(cls, request: Request) -> bool:
        return not request.is_named

    @property
    def vocabulary_size(self) -> int:
        return len(self.values)

    @property
    def classes(self) -> list[str | None]:
        return self.values

    @property
    def null_is_a_value(self) -> bool:
        """MADlib counts a leading NULL as a value."""
        return self.values[:1] == [None]

    @property
    def needs_description(self) -> bool:
        return self.learns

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
        if self.family in DATED and column.type.builtin_name in DATED:
            return as_time(column, self.family)
        return column

    def wire(self, column: Column) -> Wire:
        return "codes"

    def sql(self, column: Column) -> str:
        """Returns the SQL for the value's text. NaN and infinity count as NULL."""
        value, name = column.sql, column.type.scalar_name
        if name not in FLOATS:
            plain = (
                column.type.is_text or column.type.is_enum or name in (*INTEGERS, "bool", *CODES)
            )
            text = f"{value}::text" if plain else f"madgpu._exact_text({value})"
            # Under the column's own collation, a query for distinct texts would merge different
            # ones.
            return f'{text} COLLATE "C"' if column.collation else text
        # These casts make 1.0 and 1.00 one class, and give 0.1 the same text in any float type.
        short = f"{value}::numeric::float8::numeric"
        text = f"{short}::text"
        if not self.rounded:
            text = f"CASE WHEN {short}::{name} = {value}::{name} THEN {text}"
            text += f" ELSE {_all_digits(value, name)} END"
        return f"CASE WHEN pg_catalog.abs({value}::float8) < 'Infinity'::float8 THEN {text} END"

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        return {value: code for code, value in enumerate(self.values) if value is not None}

    def code_of(self, text: str) -> int:
        """Returns a feature's code for the text, or UNSEEN.

        An unknown text may be another spelling of a known one: the JSON of a char(n) is padded with
        spaces, and in JSON 3.0 equals 3.
        """
        if text not in self.codes:
            whole = self.key is not None and _WHOLE_WITH_A_POINT.fullmatch(text)
            text = whole[1] if whole else text.rstrip(" ")
        return self.codes.get(text, UNSEEN)

    def parser(self, column: Column, trusted: bool) -> parsing.Parser | None:
        kind = column.type if self.key is None else TEXT
        spell = None if column.collation else speller(kind, trusted)
        if spell is None:
            return None
        codes, code_of, characters = self.codes, self.code_of, self.characters
        checks = not trusted and self.key is None and self.family not in (None, "an integer")
        expected, wanted = (bool, "a boolean") if kind.name == "bool" else (str, "a text")

        def parse(value: Any) -> Sequence[float]:
            if value is None:
                # MADlib counts a leading NULL as a value.
                return (0 if self.values[:1] == [None] else math.nan,)
            if kind.name in INTEGERS and type(value) is str and value in codes:
                return (codes[value],)
            if kind.name in INTEGERS and value in parsing.NOT_FINITE:
                return (math.nan,)
            code = code_of(spell(value)[:characters])
            if code == UNSEEN and checks and type(value) is not expected:
                raise parsing.WrongType(wanted)
            return (code,)

        return parse

    def expand(self, values: Array) -> Array:
        """Gives a one-hot encoding, in which an unseen value is all zeros."""
        return (values == range(len(self.values))).astype("float32")

    def formulas(self) -> list[Formula]:
        return [Formula(equal_to, [0] * len(self.values), [range(len(self.values))])]

    @property
    def stand_ins(self) -> Sequence[float]:
        return [UNSEEN]

    def fit_scaling(
        self, column: Column, scale: str | float, shards: Measured
    ) -> list[ScalingProblem]:
        if not self.keeps_every_value or scale not in ("standard", "robust"):
            return []
        self.constant = len(self.values) == 1 and not self.flag
        return ["constant"] if self.constant else []

    def is_same_task(self, other: Encoder) -> bool:
        return other.has_classes and set(self.values) == set(other.classes)

    def follow_label(self, other: Encoder) -> None:
        self.values = [*other.classes]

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


def categories_among(encoders: Iterable[Encoder]) -> list[Categories]:
    """Returns the encoders that have a list of `values`. Among labels, those have classes."""
    return [each for each in encoders if isinstance(each, Categories)]


def as_classes(label: Encoder) -> Categories | None:
    """Returns the label if it has classes, and None if it has numbers."""
    return label if isinstance(label, Categories) else None


def _all_digits(value: str, type_name: str) -> str:
    if type_name != "numeric":
        return f"madgpu._exact_text({value})"
    # Adding 0.0 ensures a decimal point, so that only zeros after the point are trimmed.
    return f"pg_catalog.rtrim(pg_catalog.rtrim(({value}::numeric + 0.0)::text, '0'), '.')"
