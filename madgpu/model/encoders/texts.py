"""Free text, cut into the pieces of a SentencePiece vocabulary that is learnt from the column."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from madgpu.common import limits
from madgpu.common.columns import TEXT, Column
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import BranchSpec, Request, are_finite
from madgpu.model.encoders.raw import FirstLayers, Raw

# Id 0 pads a row, and id 1 stands for any character that the vocabulary lacks.
FIRST_ID = 2


@dataclass
class Tokens(Raw):
    """Gives the ids of a text's first tokens, in order, for a network that the user supplies."""

    kind = "tokens"
    choice = "text"
    plain_type = TEXT
    sample = 20_000, 8 * 2**20
    takes = "text"
    cutting = "its end is left out"
    decoder = "texts:TokenDecoder"
    reads_keys = True

    # The vocabulary, in the order of its ids. That is also the order of byte-pair encoding's
    # merges.
    pieces: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def serves(cls, request: Request) -> bool:
        return not request.own_network

    @classmethod
    def initial_fields(cls, request: Request) -> dict[str, Any]:
        return {"shape": [2]}

    @staticmethod
    def reads(column: Column) -> bool:
        return column.type.is_text or column.type.is_enum

    def sql(self, column: Column) -> str:
        start = f"pg_catalog.left({column.sql}::text, {limits.TEXT_CHARACTERS})"
        return f"pg_catalog.convert_to({start}, 'UTF8')"

    def field(self, value: Any) -> bytes:
        if self.key is not None:
            value = parsing.as_text(value)
        if not isinstance(value, str):
            raise parsing.WrongType("text")
        return value[: limits.TEXT_CHARACTERS].replace("\0", " ").encode(errors="replace")

    def may_give_ids(self, column: Column) -> bool:
        return True

    def suit_network(self, layers: FirstLayers, scale: str | float) -> list[str]:
        if layers.ids is not None:
            return []
        column = quote(self.column_name)
        return [f"column {column} becomes token ids, but the network has no Embedding for them"]

    def describe(self) -> str:
        return f"the ids of its first {self.size} tokens, from {len(self.pieces)} word pieces"

    def check_stored(self) -> None:
        super().check_stored()
        distinct = {each for each in self.pieces if isinstance(each, str) and each}
        if len(distinct) < len(self.pieces):
            raise ValueError(f"bad vocabulary of column {self.name!r}")


@dataclass
class Terms(Tokens):
    """Gives the ids of a text's terms, and then their TF-IDF weights, for madgpu's own networks.

    A term is one piece, or two adjacent pieces. With a few thousand rows, a network learns more
    from these than from the order of the tokens.
    """

    kind = "terms"
    decoder = "texts:TermDecoder"

    # The ids of each pair's pieces. The pairs' own ids follow those of the pieces.
    pairs: list[list[int]] = dataclasses.field(default_factory=list)
    # The inverse document frequency of each id.
    rarities: list[float] = dataclasses.field(default_factory=lambda: [0.0] * FIRST_ID)

    @classmethod
    def serves(cls, request: Request) -> bool:
        return request.own_network

    @property
    def ids(self) -> int:
        return FIRST_ID + len(self.pieces) + len(self.pairs)

    def suit_network(self, layers: FirstLayers, scale: str | float) -> list[str]:
        return []

    def branches(self) -> list[BranchSpec]:
        return [BranchSpec("text", (self.size // 2, self.ids))]

    def describe(self) -> str:
        return (
            f"its {self.size // 2} top terms by TF-IDF, from {len(self.pieces)} word pieces "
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
