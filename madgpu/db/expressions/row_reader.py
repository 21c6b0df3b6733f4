"""Turns a row's JSON into a scorer's input, with the values that a scan would have produced.

In a scan, SQL and the worker's `FieldReader` do this work.
"""

from __future__ import annotations

import array
import itertools
import json
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from madgpu.common import errors
from madgpu.common.columns import BOOLEAN, NUMERIC, TEXT, Column
from madgpu.common.errors import MadgpuError, nearest
from madgpu.common.sql_names import quote
from madgpu.db.expressions import sql_values, time_zones
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.notices import Oddity
from madgpu.db.runtime.session import Session
from madgpu.model.encoders import changes, parsing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import UNSEEN
from madgpu.model.encoders.raw import decoded_among
from madgpu.model.row_layout import NULL_TEXT, RowLayout
from madgpu.scorer.row_format import LENGTH

_SHOWN_CHARACTERS = 40

# For each family of SQL types, the Python class that its values have in decoded JSON.
_CLASSES = {
    "text": str,
    "a boolean": bool,
    "an integer": parsing.Number,
    "a fractional number": parsing.Number,
}
# For each of those classes, a SQL type that can hold all its values, and its name in a notice.
_TYPES = {str: (TEXT, "text"), bool: (BOOLEAN, "boolean"), parsing.Number: (NUMERIC, "a number")}

Document = dict[str, Any]


class _Ambiguous(Document):
    """An object in which some names occur twice. Like the server, it keeps the last of each."""

    repeated: set[str]


def _object(pairs: list[tuple[str, Any]]) -> Document:
    document = dict(pairs)
    if len(document) < len(pairs):
        document = _Ambiguous(document)
        document.repeated = {name for name, n in Counter(key for key, _ in pairs).items() if n > 1}
    return document


decode = json.JSONDecoder(object_pairs_hook=_object, **parsing.EXACT_NUMBERS).decode


def document_of(text: str) -> Document:
    try:
        document = decode(text)
    except json.JSONDecodeError as error:
        raise MadgpuError(
            f"the input is not valid JSON ({error}); pass a row, or a JSON object", errors.BAD_TEXT
        ) from None
    if not isinstance(document, dict):
        raise MadgpuError(
            f"the input must be a row or a JSON object, not {_shown(document)}; pass a table's "
            "alias, or name the values in a subquery or in JSON"
        )
    return document


def _shown(value: Any) -> str:
    text = parsing.as_json(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def missing(name: str, present: Sequence[str]) -> MadgpuError:
    remedy = "add it, as null if its value is unknown"
    if near := nearest(name, present):
        remedy = f"rename {quote(near)} if that is it"
    return MadgpuError(
        f"the input has no column {quote(name)}, which the model needs; {remedy}",
        errors.UNDEFINED_COLUMN,
    )


def require_unambiguous(document: Document, needed: Sequence[Encoder]) -> None:
    """As in SQL, a name may occur twice as long as nothing refers to it."""
    if not isinstance(document, _Ambiguous):
        return
    for each in needed:
        if each.column_name in document.repeated:
            raise MadgpuError(
                f"column {quote(each.column_name)} occurs more than once in the input, so it is "
                "ambiguous; select only the one that the model should read, or rename the others",
                errors.AMBIGUOUS_COLUMN,
            )


def _wrong(name: str, value: Any, wanted: parsing.WrongType) -> MadgpuError:
    return MadgpuError(
        f"column {quote(name)} of the input is {_shown(value)}, but the model takes {wanted} "
        "there; correct or convert it",
        errors.BAD_DATA,
    )


def shape_in(document: Document, name: str, column: Column) -> list[int] | None:
    """Returns the shape of the column's value in this row, or None if the value is NULL."""
    if name not in document:
        raise missing(name, list(document))
    value = document[name]
    try:
        if column.type.is_vector and type(value) is str:
            value = parsing.vector(value)
        elements, shape = parsing.flattened(value)
        if not elements:
            raise parsing.WrongType("one number or more")
    except parsing.WrongType as wanted:
        raise _wrong(name, value, wanted) from None
    return None if value is None else shape


class _Field(NamedTuple):
    name: str
    path: list[str]
    parse: parsing.Parser
    # Whether SQL must read the value first.
    by_sql: bool
    # This is set for a category in a subquery's row. It is the class that the values should have,
    # and a value of another class shows that the column's type has changed.
    usual_class: type | None
    encoder: Encoder
    column: Column

    @property
    def is_plain_number(self) -> bool:
        """Whether `parse` gives nothing but the value of a JSON number."""
        is_one = self.encoder.takes_number_as_is and self.encoder.size == 1
        return is_one and not (self.path or self.by_sql)


class _Run(NamedTuple):
    """Adjacent fields. If all are plain numbers, `numbers` gets their values in one call."""

    fields: list[_Field]
    numbers: Callable[[Document], Sequence[Any]] | None


def _runs(fields: Sequence[_Field]) -> list[_Run]:
    runs = []
    for are_plain, group in itertools.groupby(fields, lambda each: each.is_plain_number):
        own = list(group)
        names = [each.name for each in own]
        runs.append(_Run(own, operator.itemgetter(*names) if are_plain and names[1:] else None))
    return runs


class RowReader:
    def __init__(
        self,
        features: Sequence[Encoder],
        columns: Mapping[str, Column],
        trusted: bool,
        of_subquery: bool = False,
    ) -> None:
        """`trusted` says that the values come from these columns. Otherwise they may not fit."""
        self.features = features
        # A table's JSON column may hold any JSON. But if the caller wrote the input as JSON, a
        # value that should be an object and is not one is taken for a mistake.
        self._wants_objects = not (trusted or of_subquery)
        self.layout = layout = RowLayout(
            (each.name, each.wire(each.read(columns[each.column_name])), each.wire_size)
            for each in features
        )
        by_name = {each.name: each for each in features}
        self._raw = decoded_among(features)
        self._retyped: dict[tuple[str, type], _Field] = {}
        # The categorical features, each with its position among the row's values.
        self._categories: list[tuple[Encoder, int]] = []
        # The features that have a usual range. Each comes with its position, and the bounds within
        # which no value is reported.
        self._ranges: list[tuple[Encoder, int, float, float, float]] = []
        fields, place = [], 0
        for each in (by_name[name] for name in layout.slices if layout.wires[name] != "raw"):
            field = self._field(each, columns[each.column_name], trusted)
            if each.gives_one_code:
                self._categories.append((each, place))
                if of_subquery:
                    field = field._replace(usual_class=_CLASSES.get(each.family or ""))
            if bounds := each.usual_range:
                self._ranges.append((each, place, *bounds, each.least_usual_size))
            fields.append(field)
            place += each.wire_size
        self._runs = _runs(fields)
        # A row's values begin with this many of float64.
        self._doubles = layout.sections["doubles"].stop // 2
        self._of_several_axes = [
            each for each in features if len(each.shape or []) > 1 and not each.is_decoded
        ]

    def _field(self, encoder: Encoder, column: Column, trusted: bool) -> _Field:
        own = encoder.parser(column, trusted)
        parse = own or encoder.parser(
            replace(column, type=encoder.plain_type, collation=None), True
        )
        assert parse
        parse = encoder.with_notation(parse)
        return _Field(column.name, encoder.path, parse, not own, None, encoder, column)

    def _field_for(self, session: Session, memo: Memo, field: _Field, value: Any) -> _Field:
        """Returns a field that reads the value as if it came from a column of the value's type."""
        is_number = field.usual_class is parsing.Number and value in parsing.NOT_FINITE
        if type(value) not in _TYPES or is_number:
            return field
        if (key := (field.encoder.name, type(value))) not in self._retyped:
            column = Column(field.name, *_TYPES[type(value)])
            self._retyped[key] = self._field(field.encoder, column, True)
        field = self._retyped[key]
        change = changes.of_type(field.encoder, field.column)
        if change and memo.is_new((self, field.name, change)):
            session.notice(f"column {quote(field.name)} of the input {change}")
        return field

    async def read(
        self, session: Session, memo: Memo, document: Document, zone: str
    ) -> tuple[bytes, list[Oddity]]:
        """Returns the row's bytes for a scorer, and the features whose values are unusual.

        `zone` is the caller's time zone.
        """
        values: list[float] = []
        try:
            for fields, numbers in self._runs:
                if numbers and (found := _plain_numbers(numbers, document)):
                    values += found
                    continue
                for field in fields:
                    name, path, parse, by_sql, usual_class, _, _ = field
                    value = document[name]
                    if path:
                        value = self._member(value, path)
                    elif usual_class and type(value) is not usual_class:
                        field = self._field_for(session, memo, field, value)
                        parse, by_sql = field.parse, field.by_sql
                    if by_sql and value is not None:
                        value = await self._through_sql(session, memo, field, value, zone)
                    try:
                        values += parse(value)
                    except parsing.NeedsZone as time:
                        values.append(await time_zones.cast(session, memo, time, zone))
            ending = b""
            for encoder in self._raw:
                name = encoder.column_name
                value = document[name]
                if encoder.key is not None:
                    value = self._member(value, encoder.path)
                data = NULL_TEXT if value is None else encoder.field(value)
                ending += LENGTH.pack(len(data)) + data
        except KeyError:
            raise missing(name, list(document)) from None
        except parsing.WrongType as wanted:
            raise _wrong(name, document[name], wanted) from None
        for each in self._of_several_axes:
            change = changes.of_shape(each, _first_lengths(document[each.column_name]))
            if change and memo.is_new((self, each.name)):
                session.notice(f"column {quote(each.column_name)} of the input {change}")
        doubles = array.array("d", values[: self._doubles]).tobytes()
        singles = array.array("f", values[self._doubles :]).tobytes()
        return doubles + singles + ending, self._oddities(values)

    def _oddities(self, values: list[float]) -> list[Oddity]:
        found: list[Oddity] = []
        for each, place in self._categories:
            if values[place] == UNSEEN:
                found.append((each, changes.of_categories))
        for each, place, low, high, least in self._ranges:
            value = values[place]
            # For most values, these comparisons save the call of `is_far_outside`.
            is_usual = low <= value <= high and (value >= least or value <= -least or not value)
            if not is_usual and each.is_far_outside(value):
                found.append((each, changes.of_range))
        return found

    def _member(self, value: Any, path: list[str]) -> Any:
        # This catches mistakes such as an object that was passed as a string.
        if self._wants_objects and not (value is None or isinstance(value, dict)):
            raise parsing.WrongType("a JSON object")
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    async def _through_sql(
        self, session: Session, memo: Memo, field: _Field, value: Any, zone: str
    ) -> Any:
        known = memo.table((self, field.encoder.name, field.column.declared, zone))
        if (literal := sql_values.literal_of(field.column, value)) not in known:
            column = replace(field.column, zone=zone)
            known[literal] = await sql_values.plain_value(session, field.encoder, column, literal)
        return known[literal]


def _plain_numbers(get: Callable[[Document], Sequence[Any]], document: Document) -> list[float]:
    """Returns an empty list unless all the values are there, and are numbers."""
    try:
        values = get(document)
    except KeyError:
        return []
    return list(map(float, values)) if set(map(type, values)) == {parsing.Number} else []


def _first_lengths(value: Any) -> list[int]:
    return [len(value), *_first_lengths(value[0])] if type(value) is list and value else []
