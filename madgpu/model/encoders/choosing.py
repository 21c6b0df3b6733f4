"""Which encoder a column gets, from its type and from what the user asked for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.columns import CODES, INTEGERS, TIMES, Column
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.frequent import EmbeddedCategories, FrequentCategories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.tags import Tags
from madgpu.model.encoders.texts import Terms, Tokens
from madgpu.model.encoders.times import Times
from madgpu.model.names import quote

KINDS = ("number", "category", "id", "time", "keys", "text", "image", "sequence")
# A picture's shape until a worker has looked at the column.
SOME_PICTURE = (32, 32, 3)

_TREND_BINS = 48
_NAME_OF_A_CODE = re.compile(r"(?i:(^|[_ .])(id|key|code|zip|zipcode|postcode))$|[a-z](Id|ID)$")


def literal_kind(column: Column) -> str | None:
    """The kind that fit gives a column unasked, if any."""
    if column.type.is_text or column.type.is_enum:
        return "category"
    return "number" if column.type.is_numeric or column.type.is_vector else None


def usual_kind(column: Column) -> str | None:
    """None for a type that madgpu has no use for."""
    name, element = column.type.builtin_name, column.type.element
    if name in TIMES:
        return "time"
    if name in ("interval", "money"):
        return "number"
    if name in ("json", "jsonb"):
        return "keys"
    if column.type.scalar_name in CODES or (element and (element.is_text or element.is_enum)):
        return "category"
    return literal_kind(column)


def is_named_as_a_code(column: Column) -> bool:
    """customer_id is no quantity."""
    return column.type.builtin_name in INTEGERS and bool(_NAME_OF_A_CODE.search(column.name))


def require_suited(column: Column, kind: str) -> None:
    usual = usual_kind(column)
    suits = {
        "number": usual == "number" or column.type.is_text or column.type.is_enum,
        "category": True,
        "id": not column.type.element,
        "text": Tokens.reads(column),
        "image": Pictures.reads(column),
        "sequence": Sequences.reads(column),
    }
    if not suits.get(kind, kind == usual):
        raise MadgpuError(
            f"column {quote(column.name)} is {column.declared}, "
            f'which cannot be encoded as "{kind}"; '
            f'use "{usual or "category"}", or convert it in a view'
        )


@dataclass(frozen=True)
class Style:
    imputes: bool
    # Whether numbers are scaled by their median and quartiles.
    robust: bool
    # Whether madgpu makes the network.
    own_network: bool = True

    def encoder(self, column: Column, kind: str | None, key: str | None = None) -> Encoder:
        """It has yet to get its shape, its values and its statistics. No `kind` means literally."""
        common: dict[str, Any] = {
            "name": column.name,
            "shape": [],
            "family": column.type.family,
            "declared": column.declared,
            "imputes": self.imputes,
        }
        if key is not None:
            # An object need not have every key.
            own = {"name": f"{column.name}.{key}", "column": column.name, "key": key}
            common.update(own, family=None, imputes=True)
        if (kind or literal_kind(column)) == "number":
            return Quantities(**common) if self.robust else Numbers(**common)
        if kind is None:
            return Categories(**common)
        if kind == "image":
            return Pictures(**{**common, "shape": [*SOME_PICTURE]})
        if kind == "text":
            return (Terms if self.own_network else Tokens)(**{**common, "shape": [2]})
        if kind == "sequence":
            return Sequences(**{**common, "shape": [1]}, marks_steps=self.own_network)
        if kind == "time":
            return Times(**common, bins=_TREND_BINS * self.robust)
        if kind == "id":
            # The bucket then learns from the values that training meets once.
            return EmbeddedCategories(**common, least=2)
        return Tags(**common) if column.type.element else FrequentCategories(**common)
