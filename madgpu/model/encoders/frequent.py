"""Categories of any number. Rare and unseen values share one bucket."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

from madgpu.model import limits
from madgpu.model.columns import Column
from madgpu.model.encoders.base import Array, Encoder, Measured, numpy
from madgpu.model.encoders.categories import Categories


@dataclass
class FrequentCategories(Categories):
    """One-hot, and the bucket is all zeros.

    SQL proposes the source's most frequent `values`, and the training rows decide which are rare.
    Those stay in the list, because a row's codes decide whether it is held out.
    """

    kind = "frequent_categories"
    characters = limits.CATEGORY_CHARACTERS

    # A value with fewer training rows is rare.
    least: int = 1
    # Positions in `values`.
    rare: list[int] = field(default_factory=list)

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
        counts = map(sum, zip(*(shard["counts"] for shard in shards)))
        self.rare = [code for code, count in enumerate(counts) if count < self.least]

    @functools.cached_property
    def _numbers(self) -> Array:
        """By code: from 1 for the values that are kept. The last, for code -1, is 0."""
        kept = numpy().ones(len(self.values) + 1, bool)
        kept[[*self.rare, -1]] = False
        return kept.cumsum() * kept

    def _numbered(self, codes: Array) -> Array:
        return self._numbers[numpy().nan_to_num(codes, nan=-1).astype(int)]

    def expand(self, values: Array) -> Array:
        return (self._numbered(values) == range(1, self.kept + 1)).astype("float32")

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
    """One number for an Embedding to look up, and the bucket is 0."""

    kind = "embedded_categories"
    choice = "id"

    @property
    def expanded_shape(self) -> list[int]:
        return [1]

    def expand(self, values: Array) -> Array:
        return self._numbered(values).astype("float32")

    def describe(self) -> str:
        return f"an embedding of {self.kept} values, numbered from 1; rare and unseen ones are 0"
