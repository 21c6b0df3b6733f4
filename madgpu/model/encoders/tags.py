"""Arrays of text, as sets: which of the frequent values a row has, and how many values in all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.columns import TEXTS, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Statistic, numpy
from madgpu.model.encoders.categories import speller
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.names import quote


@dataclass
class Tags(FrequentCategories):
    """In a worker, a row has a 0 or a 1 for each of `values`, and then the array's length."""

    kind = "tags"
    plain_type = TEXTS

    @property
    def size(self) -> int:
        return len(self.values) + 1

    @property
    def expanded_shape(self) -> list[int]:
        return [self.kept + 1]

    @property
    def statistic(self) -> Statistic:
        return "marks"

    def _convert(self, column: Column) -> Column:
        if not column.type.element:
            raise MadgpuError(
                f"column {quote(column.name)} is {column.declared}, but the model takes an array "
                "there; convert it in a view"
            )
        return column

    def sql(self, column: Column) -> str:
        # unnest flattens an array of several axes.
        flat = f"ARRAY(SELECT pg_catalog.unnest({column.sql}::text[]))"
        array = f"CASE WHEN pg_catalog.array_ndims({column.sql}) > 1 THEN {flat}"
        return f"pg_catalog.array_to_json({array} ELSE {column.sql}::text[] END)::text"

    def parser(self, column: Column, trusted: bool) -> parsing.Parser | None:
        spell = column.type.element and speller(column.type.element, trusted)
        if not spell:
            return None

        def parse(value: Any) -> Sequence[float]:
            if value is None:
                return [math.nan] * self.size
            elements, shape = parsing.flattened(value)
            if not shape or any(isinstance(each, (list, dict)) for each in elements):
                raise parsing.WrongType("an array of single values")
            marks = [0] * len(self.values)
            for text in (spell(each) for each in elements if each is not None):
                if text in self.codes:
                    marks[self.codes[text]] = 1
            return [*marks, len(elements)]

        return parse

    def expand(self, values: Array) -> Array:
        np = numpy()
        values = np.nan_to_num(values)
        return np.hstack([values[:, self._numbers > 0], np.log1p(values[:, -1:])])

    def describe(self) -> str:
        return f"one input for each of {self.kept} frequent elements, and one for the length"
