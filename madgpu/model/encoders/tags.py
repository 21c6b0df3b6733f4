"""Encodes an array of texts as a set: which frequent values it has, and how long it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common import limits
from madgpu.common.columns import TEXT, TEXTS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Request, Statistic, numpy
from madgpu.model.encoders.categories import UNSEEN, speller
from madgpu.model.encoders.formulas import Formula, Values, unchanged
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoders.graph import Tensor
from madgpu.model.encoders.reading import json_texts


@dataclass
class Tags(FrequentCategories):
    """In a worker, a row has a 0 or a 1 for each of `values`, and then the array's length."""

    kind = "tags"
    plain_type = TEXTS
    has_bounded_field = False
    needs_finite_numbers = False
    gives_one_code = False
    most_values = limits.TAGS

    @classmethod
    def serves(cls, request: Request) -> bool:
        return request.is_named and request.is_array

    @property
    def size(self) -> int:
        return len(self.values) + 1

    @property
    def expanded_shape(self) -> list[int]:
        return [self.kept + 1]

    @property
    def statistic(self) -> Statistic:
        return "marks"

    def _member(self, column: Column) -> Column:
        return json_texts(column, self.path)

    def _convert(self, column: Column) -> Column:
        if not column.type.element:
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes an array "
                "there; convert it in a view"
            )
        name = column.type.scalar_name
        # A model of an earlier release stored its timestamps as text in the time zone of its
        # training.
        in_utc = name == "timestamptz" and all(str(each).endswith("+00") for each in self.values)
        if in_utc or name in ("date", "timestamp", "interval"):
            return column.derived(f"madgpu._exact_text({column.sql})::text[]", TEXTS)
        return column

    def sql(self, column: Column) -> str:
        # unnest flattens an array of several axes.
        flat = f"ARRAY(SELECT pg_catalog.unnest({column.sql}::text[]))"
        array = f"CASE WHEN pg_catalog.array_ndims({column.sql}) > 1 THEN {flat}"
        return f"pg_catalog.array_to_json({array} ELSE {column.sql}::text[] END)::text"

    def elements_sql(self, column: Column) -> str:
        return f"pg_catalog.unnest({column.sql}::text[])"

    def parser(self, column: Column, trusted: bool) -> parsing.Parser | None:
        in_key = self.key is not None
        element = TEXT if in_key else column.type.element
        spell = element and speller(element, trusted)
        if not spell:
            return None

        def parse(value: Any) -> Sequence[float]:
            if value is None or (in_key and type(value) is not list):
                return [math.nan] * self.size
            elements = value if in_key else _single_values(value)
            marks = [0] * len(self.values)
            for text in (spell(each) for each in elements if each is not None):
                if (code := self.code_of(text)) != UNSEEN:
                    marks[code] = 1
            return [*marks, len(elements)]

        return parse

    def expand(self, values: Array) -> Array:
        np = numpy()
        values = np.nan_to_num(values)
        return np.hstack([values[:, self._numbers > 0], np.log1p(values[:, -1:])])

    def formulas(self) -> list[Formula]:
        return [Formula(unchanged, self._kept_codes()), Formula(_log_length, [len(self.values)])]

    @property
    def stand_ins(self) -> Sequence[float]:
        return [0.0]

    def describe(self) -> str:
        return f"one input for each of {self.kept} frequent elements, and one for the length"


def _log_length(values: Values) -> Tensor:
    return (values.filled + 1).apply("Log")


def _single_values(value: Any) -> list[Any]:
    elements, shape = parsing.flattened(value)
    if not shape or any(isinstance(each, (list, dict)) for each in elements):
        raise parsing.WrongType("an array of single values")
    return elements
