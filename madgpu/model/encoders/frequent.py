"""Encodes columns with any number of categories. Rare and unseen values share one bucket."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

from madgpu.common import limits
from madgpu.common.columns import Column
from madgpu.model.encoders.base import Array, BranchSpec, Encoder, Measured, Request, numpy
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.formulas import Formula, Values, equal_to
from madgpu.model.encoders.graph import Tensor, constant

# A value with this many training rows is common.
_COMMON = 5
# autofit gives a column with more values than this an embedding.
_MOST_ONE_HOT = 128
# autofit takes a value with fewer rows than this for rare, unless the table is small.
_ROWS_OF_A_CATEGORY, _SMALL_TABLE = 3, 200


@dataclass
class FrequentCategories(Categories):
    """Gives a one-hot encoding, in which rare and unseen values are all zeros.

    SQL proposes the source's most frequent `values`, and the training rows decide which are rare.
    Rare values stay in the list, because a row's codes decide whether it is held out.
    """

    kind = "frequent_categories"
    characters = limits.CATEGORY_CHARACTERS
    keeps_every_value = False
    expects_unseen = True
    grows = True
    # The longest that `values` may become.
    most_values: ClassVar[int] = limits.CATEGORIES

    # A value with fewer training rows than this is rare.
    least: int = 1
    # The positions in `values` of the rare values.
    rare: list[int] = field(default_factory=list)
    # Whether every value was common in training, so that no unseen one is to be expected.
    closed: bool = False

    @classmethod
    def serves(cls, request: Request) -> bool:
        return request.is_named and not request.is_array

    @property
    def kept(self) -> int:
        return len(self.values) - len(self.rare)

    @property
    def expanded_shape(self) -> list[int]:
        return [self.kept]

    @property
    def learns(self) -> bool:
        return True

    def sql(self, column: Column) -> str:
        if column.type.is_numeric:
            return super().sql(column)
        return f"pg_catalog.left({super().sql(column)}, {self.characters})"

    def learn(self, shards: Measured) -> None:
        super().learn(shards)
        counts = list(map(sum, zip(*(shard["counts"] for shard in shards))))
        self.closed = min(counts, default=0) >= _COMMON
        self.rare = [code for code, count in enumerate(counts) if count < self.least]

    @functools.cached_property
    def _numbers(self) -> Array:
        """Maps each code to a number. The values that are kept are numbered from 1.

        Rare values get 0. So does the last entry, which the unseen code -1 indexes.
        """
        kept = numpy().ones(len(self.values) + 1, bool)
        kept[[*self.rare, -1]] = False
        return kept.cumsum() * kept

    def _numbered(self, codes: Array) -> Array:
        return self._numbers[numpy().nan_to_num(codes, nan=-1).astype(int)]

    def expand(self, values: Array) -> Array:
        return (self._numbered(values) == range(1, self.kept + 1)).astype("float32")

    def formulas(self) -> list[Formula]:
        return [Formula(equal_to, [0] * self.kept, [self._kept_codes()])]

    def elements_sql(self, column: Column) -> str | None:
        """For a column of arrays: SQL that gives a row for each element. Otherwise None."""
        return None

    def suited_to(self, distinct: int, rows: int) -> FrequentCategories:
        """Returns autofit's encoder for so many frequent values, in a table of so many rows."""
        if distinct > _MOST_ONE_HOT and self.gives_one_code:
            own = {each.name: getattr(self, each.name) for each in fields(self)}
            return EmbeddedCategories(**own).suited_to(distinct, rows)
        return replace(self, least=2 if rows < _SMALL_TABLE else _ROWS_OF_A_CATEGORY)

    def offer(self, texts: Sequence[str]) -> None:
        """Adds the texts as rare values, which have no input until training has counted them."""
        known, first = set(self.values), len(self.values)
        new = [text for text in texts if text not in known][: max(0, self.most_values - first)]
        self.values = [*self.values, *new]
        self.rare = [*self.rare, *range(first, first + len(new))]

    def grown(self, shards: Measured) -> Encoder:
        seen = copy.deepcopy(self)
        seen.learn(shards)
        return replace(self, rare=sorted(set(self.rare) & set(seen.rare)))

    def _kept_codes(self) -> list[int]:
        rare = set(self.rare)
        return [code for code in range(len(self.values)) if code not in rare]

    def input_meanings(self) -> list[Hashable]:
        return [*self._kept_codes()]

    def describe(self) -> str:
        return f"one-hot over {self.kept} values; rare and unseen ones share a bucket"

    def exported(self) -> Encoder:
        rare = set(self.rare)
        return replace(
            self, values=[v for n, v in enumerate(self.values) if n not in rare], rare=[]
        )

    def check_stored(self) -> None:
        super().check_stored()
        rare = self.rare
        if len(set(rare)) < len(rare) or not all(
            type(code) is int and 0 <= code < len(self.values) for code in rare
        ):
            raise ValueError(f"bad rare values of column {self.name!r}")


@dataclass
class EmbeddedCategories(FrequentCategories):
    """Gives each value a number for an Embedding to look up. Rare and unseen values get 0."""

    kind = "embedded_categories"
    choice = "id"
    most_values = limits.EMBEDDED_CATEGORIES

    @classmethod
    def is_default_for(cls, column: Column) -> bool:
        return False

    @classmethod
    def is_usual_for(cls, column: Column) -> bool:
        return False

    @classmethod
    def suits(cls, column: Column) -> bool:
        return not column.type.element

    @classmethod
    def serves(cls, request: Request) -> bool:
        return True

    @classmethod
    def initial_fields(cls, request: Request) -> dict[str, Any]:
        # Values that occur only once in training then train the bucket for unseen values.
        return {"least": 2}

    @property
    def expanded_shape(self) -> list[int]:
        return [1]

    def expand(self, values: Array) -> Array:
        return self._numbered(values).astype("float32")

    def formulas(self) -> list[Formula]:
        def numbered(values: Values) -> Tensor:
            return constant(self._numbers.tolist(), "double").take(values.filled.cast("int64"), 0)

        return [Formula(numbered, [0])]

    def describe(self) -> str:
        return f"an embedding of {self.kept} values, numbered from 1; rare and unseen ones are 0"

    def suited_to(self, distinct: int, rows: int) -> FrequentCategories:
        return replace(self, least=2)

    def branches(self) -> list[BranchSpec]:
        return [BranchSpec("lookup", (self.kept + 1,))]

    def input_meanings(self) -> list[Hashable]:
        return []

    def embedding_rows(self) -> list[Hashable]:
        # The first row is the bucket for rare and unseen values.
        return [-1, *self._kept_codes()]


def frequent_among(encoders: Iterable[Encoder]) -> list[FrequentCategories]:
    """Returns the encoders whose values are the most frequent ones of their columns."""
    return [each for each in encoders if isinstance(each, FrequentCategories)]
