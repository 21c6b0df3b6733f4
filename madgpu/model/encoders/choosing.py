"""Which encoder a column gets, from its type and from what the user asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders.base import Encoder, Request
from madgpu.model.encoders.registry import ENCODERS, KEYS


def literal_kind(column: Column) -> str | None:
    """Returns the kind that fit gives the column by default, or None if there is none."""
    return next((each.choice for each in ENCODERS if each.is_default_for(column)), None)


def usual_kind(column: Column) -> str | None:
    """Returns the usual kind for the column's type, or None if madgpu has no use for the type."""
    if column.type.builtin_name in ("json", "jsonb"):
        return KEYS
    return next((each.choice for each in ENCODERS if each.is_usual_for(column)), None)


def require_suited(column: Column, kind: str) -> None:
    usual = usual_kind(column)
    if kind != usual and not any(each.choice == kind and each.suits(column) for each in ENCODERS):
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

    def encoder(
        self, column: Column, kind: str | None, path: Sequence[str] = (), key_is_array: bool = False
    ) -> Encoder:
        """Returns a new encoder, which has yet to get its shape, its values and its statistics.

        If `kind` is None, the column gets fit's default. `path` leads to a JSON key, and
        `key_is_array` says whether that key holds arrays.
        """
        common: dict[str, Any] = {
            "name": column.name,
            "shape": [],
            "family": column.type.family,
            "declared": column.declared,
            "imputes": self.imputes,
        }
        if path:
            common.update(name=".".join([column.name, *path]), column=column.name, family=None)
            # An object need not have every key.
            common.update(key=path[-1], parents=list(path[:-1]), imputes=True)
        is_array = key_is_array or bool(column.type.element)
        request = Request(kind is not None, is_array, self.robust, self.own_network)
        choice = kind or literal_kind(column)
        chosen = next(each for each in ENCODERS if each.choice == choice and each.serves(request))
        return chosen(**{**common, **chosen.initial_fields(request)})
