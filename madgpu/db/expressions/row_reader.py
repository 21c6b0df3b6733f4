"""From a row's JSON to the words that a scorer takes, as a scan and `FieldReader` make them."""

from __future__ import annotations

import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from madgpu import errors
from madgpu.db.expressions import sql_values
from madgpu.db.expressions.memo import Memo
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError, nearest
from madgpu.model.columns import Column
from madgpu.model.encoders import changes, parsing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import UNSEEN, Categories
from madgpu.model.encoders.raw import Raw
from madgpu.model.encoders.tags import Tags
from madgpu.model.names import quote
from madgpu.protocol.row_buffer import NULL_TEXT, RowLayout
from madgpu.protocol.scoring import LENGTH

_SHOWN_CHARACTERS = 40

Document = dict[str, Any]


def document_of(text: str) -> Document:
    document = parsing.decode(text)
    if type(document) is not dict:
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


def _wrong(name: str, value: Any, wanted: parsing.WrongType) -> MadgpuError:
    return MadgpuError(
        f"column {quote(name)} of the input is {_shown(value)}, but the model takes {wanted} "
        "there; correct or convert it",
        errors.BAD_DATA,
    )


def shape_in(document: Document, name: str, column: Column) -> list[int] | None:
    """None for NULL."""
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
    key: str | None
    parse: parsing.Parser
    is_double: bool
    # If SQL must read the value first.
    by_sql: tuple[Encoder, Column] | None


class RowReader:
    def __init__(
        self, features: Sequence[Encoder], columns: Mapping[str, Column], trusted: bool
    ) -> None:
        """If `trusted`, the values come from these columns; else they only ought to fit them."""
        self.features = features
        self._columns, self._trusted = columns, trusted
        self.layout = RowLayout(
            (each.name, each.wire(each.read(columns[each.column_name])), each.wire_size)
            for each in features
        )
        by_name = {each.name: each for each in features}
        self._raw = [each for each in features if isinstance(each, Raw)]
        self._fields = [
            self._field(by_name[name])
            for name in self.layout.slices
            if self.layout.wires[name] != "raw"
        ]
        # With their places among the float32 values.
        self._categories = [
            (each, self.layout.slices[each.name].start - self.layout.sections["singles"].start)
            for each in features
            if isinstance(each, Categories) and not isinstance(each, Tags)
        ]
        self._of_several_axes = [
            each for each in features if len(each.shape or []) > 1 and not isinstance(each, Raw)
        ]

    def _field(self, encoder: Encoder) -> _Field:
        column, by_sql = self._columns[encoder.column_name], None
        parse = encoder.parser(column, self._trusted)
        if parse is None:
            by_sql = encoder, column
            parse = encoder.parser(replace(column, type=encoder.plain_type, collation=None), True)
        assert parse
        is_double = self.layout.wires[encoder.name] == "doubles"
        return _Field(column.name, encoder.key, parse, is_double, by_sql)

    async def read(
        self, session: Session, memo: Memo, document: Document
    ) -> tuple[bytes, list[Encoder]]:
        """The row for a scorer, and the features that have a category which the model lacks."""
        doubles: list[float] = []
        singles: list[float] = []
        try:
            for name, key, parse, is_double, by_sql in self._fields:
                value = document[name]
                if key is not None:
                    value = self._member(value, key)
                elif by_sql and value is not None:
                    value = await self._through_sql(session, memo, *by_sql, value)
                (doubles if is_double else singles).extend(parse(value))
            ending = b""
            for encoder in self._raw:
                name = encoder.column_name
                value = document[name]
                field = NULL_TEXT if value is None else encoder.field(value)
                ending += LENGTH.pack(len(field)) + field
        except KeyError:
            raise missing(name, list(document)) from None
        except parsing.WrongType as wanted:
            raise _wrong(name, document[name], wanted) from None
        for each in self._of_several_axes:
            change = changes.of_shape(each, _first_lengths(document[each.column_name]))
            if change and memo.is_new((self, each.name)):
                session.notice(f"column {quote(each.column_name)} of the input {change}")
        words = array.array("d", doubles).tobytes() + array.array("f", singles).tobytes()
        unseen: list[Encoder] = [f for f, place in self._categories if singles[place] == UNSEEN]
        return words + ending, unseen

    def _member(self, value: Any, key: str) -> Any:
        if type(value) is dict:
            return value.get(key)
        # Such as an object that has been made a string.
        if value is not None and not self._trusted:
            raise parsing.WrongType("a JSON object")
        return None

    async def _through_sql(
        self, session: Session, memo: Memo, encoder: Encoder, column: Column, value: Any
    ) -> Any:
        known, literal = memo.table((self, encoder.name)), sql_values.literal_of(column, value)
        if literal not in known:
            known[literal] = await sql_values.plain_value(session, encoder, column, literal)
        return known[literal]


def _first_lengths(value: Any) -> list[int]:
    return [len(value), *_first_lengths(value[0])] if type(value) is list and value else []
