"""Reads the column of `validation_by`. It is sent with the features, but is not in the model."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.common.columns import DOUBLE, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders.base import Encoder, Wire
from madgpu.model.encoders.categories import Categories, has_one_spelling
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoders.reading import as_seconds

# The divider's name in a worker's rows. It is too long to clash with a column's name.
DIVIDER = "the time or the group that decides on which side of the validation a row lies"
DATES = ("date", "timestamp", "timestamptz")


@dataclass
class Divider(Numbers):
    """Gives a row's time as a number, or a hash of the row's group. NULL becomes NaN."""

    by_time: bool = False

    @classmethod
    def of(cls, column: Column, by_time: bool, feature: Encoder | None) -> Divider:
        """`feature` is the feature that reads the same value, if any. It may read a JSON key."""
        divider = cls(DIVIDER, [], column=column.name, imputes=True, by_time=by_time)
        if feature:
            divider.key, divider.parents = feature.key, feature.parents
            divider.notation = feature.notation if by_time else None
        divider.read(column)
        return divider

    def _convert(self, column: Column) -> Column:
        kind = column.type
        if not self.by_time and not kind.element:
            text = Categories(column.name, []).sql(column)
            if not has_one_spelling(column):
                # Some types, such as citext, treat values that differ only in case as equal.
                text = f"pg_catalog.lower({text})"
            digits = f"pg_catalog.left(pg_catalog.md5({text}), 12)"
            return column.derived(f"('x' || {digits})::bit(48)::int8::float8", DOUBLE)
        if kind.builtin_name in DATES or kind.is_text:
            return as_seconds(column)
        if kind.is_numeric and not kind.element:
            return column
        wanted = "dates, timestamps or numbers such as years" if self.by_time else "single values"
        raise MadgpuError(
            f"validation_by names {quote(column.name)}, which is {column.declared}; name a column "
            f"of {wanted}"
        )

    def wire(self, column: Column) -> Wire:
        return "doubles"
