"""Has the server read a value whose type only it knows, such as an interval or a citext."""

from __future__ import annotations

from typing import Any

from madgpu.db.coordinator.vocabulary import equal_groups_sql
from madgpu.db.runtime.session import Parameter, Row, Session, array_literal
from madgpu.db.runtime.statements import DatabaseError
from madgpu.model.columns import TEXT, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories, has_one_spelling
from madgpu.model.names import quote


def literal_of(column: Column, value: Any) -> str:
    """From the value's JSON to what its type's input function takes."""
    if column.type.builtin_name in ("json", "jsonb"):
        return parsing.as_json(value)
    if not column.type.element:
        return parsing.as_text(value)
    if type(value) is not list:
        raise parsing.WrongType("an array")
    # The encoders that come here take no account of an array's shape.
    elements, _ = parsing.flattened(value)
    return array_literal(None if each is None else parsing.as_text(each) for each in elements)


async def _rows(session: Session, sql: str, parameter: Parameter) -> list[Row]:
    # Greenplum's coordinator cannot catch an error here. Its context then names the column.
    return await session.rows(sql, parameter, guarded=not session.process.dispatches)


async def plain_value(session: Session, encoder: Encoder, column: Column, literal: str) -> Any:
    """What `predict` would send a worker, as the JSON of the encoder's `plain_type`."""
    scalar = column.type.element or column.type
    cast = quote(scalar.schema, scalar.name) + "[]" * bool(column.type.element)
    sql = (
        f"SELECT ({encoder.sql(encoder.read(column))})::text AS value"
        f" FROM (SELECT $1::{cast}) AS s({quote(column.name)})"
    )
    try:
        text = (await _rows(session, sql, literal))[0]["value"]
    except DatabaseError as error:
        raise parsing.WrongType(f"a value of type {column.declared} ({error})") from None
    if text is None or encoder.plain_type is not TEXT:
        return text and parsing.decode(text)
    if not isinstance(encoder, Categories) or text in encoder.codes or has_one_spelling(column):
        return text
    try:
        groups = await _rows(session, equal_groups_sql(column), [text, *encoder.codes])
    except DatabaseError:
        return text
    (equal,) = (group["texts"] for group in groups if text in group["texts"])
    return min((each for each in equal if each in encoder.codes), default=text)
