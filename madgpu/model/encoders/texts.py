"""Free text, cut into the pieces of a SentencePiece vocabulary that is learnt from the column."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from madgpu.model import limits
from madgpu.model.columns import TEXT, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import are_finite
from madgpu.model.encoders.raw import Raw

# 0 pads a row, and 1 is any character that the vocabulary lacks.
FIRST_ID = 2


@dataclass
class Tokens(Raw):
    """A text's first ids, in their order, for a network of the user's own."""

    kind = "tokens"
    choice = "text"
    plain_type = TEXT
    sample = 20_000, 8 * 2**20
    takes = "text"
    cutting = "its end is left out"

    # In the order of their ids, which is also that of byte-pair encoding's merges.
    pieces: list[str] = dataclasses.field(default_factory=list)

    @staticmethod
    def reads(column: Column) -> bool:
        return column.type.is_text or column.type.is_enum

    def sql(self, column: Column) -> str:
        start = f"pg_catalog.left({column.sql}::text, {limits.TEXT_CHARACTERS})"
        return f"pg_catalog.convert_to({start}, 'UTF8')"

    def field(self, value: Any) -> bytes:
        if not isinstance(value, str):
            raise parsing.WrongType("text")
        return value[: limits.TEXT_CHARACTERS].replace("\0", " ").encode(errors="replace")

    def describe(self) -> str:
        return f"the ids of its first {self.size} tokens, from {len(self.pieces)} word pieces"

    def check_stored(self) -> None:
        super().check_stored()
        distinct = {each for each in self.pieces if isinstance(each, str) and each}
        if len(distinct) < len(self.pieces):
            raise ValueError(f"bad vocabulary of column {self.name!r}")


@dataclass
class Terms(Tokens):
    """For madgpu's own networks: the ids of a text's terms, and then their TF-IDF weights.

    A term is a piece, or two neighbours. With a few thousand rows, that teaches a network more than
    the tokens' order does.
    """

    kind = "terms"

    # The ids of each pair's pieces. The pairs' own ids follow those of the pieces.
    pairs: list[list[int]] = dataclasses.field(default_factory=list)
    # By id: the inverse document frequency.
    rarities: list[float] = dataclasses.field(default_factory=lambda: [0.0] * FIRST_ID)

    @property
    def ids(self) -> int:
        return FIRST_ID + len(self.pieces) + len(self.pairs)

    def describe(self) -> str:
        return (
            f"its {self.size // 2} weightiest terms by TF-IDF, from {len(self.pieces)} word pieces "
            f"and {len(self.pairs)} pairs of them"
        )

    def check_stored(self) -> None:
        super().check_stored()
        pairs = all(type(first) is type(second) is int for first, second in self.pairs)
        if (
            self.size % 2
            or len(self.rarities) != self.ids
            or not (pairs and are_finite(self.rarities))
        ):
            raise ValueError(f"bad terms of column {self.name!r}")
