"""Has the server read a value of a type that only it can parse, such as interval or citext."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from madgpu.common.columns import TEXT, Column, Type
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.features.vocabulary import equal_groups_sql
from madgpu.db.runtime.session import Parameter, Row, Session, array_literal
from madgpu.db.runtime.statements import DatabaseError
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import has_one_spelling
from madgpu.model.encoders.reading import DATED


def literal_of(column: Column, value: Any) -> str:
    """Turns a value's JSON into the text that its type's input function takes."""
    if column.type.builtin_name in ("json", "jsonb"):
        return parsing.as_json(value)
    if not column.type.element:
        return parsing.as_text(value)
    if type(value) is not list:
        raise parsing.WrongType("an array")
    # The encoders that come here take no account of an array's shape.
    elements, _ = parsing.flattened(value)
    return array_literal(None if each is None else parsing.as_text(each) for each in elements)


def _as_written(column: Column, literal: str) -> Column:
    """Gives a date or timestamp column the type that the literal is written in.

    A cast to the column's own type could drop the literal's offset, or its time of day.
    """
    if column.type.builtin_name not in DATED:
        return column
    try:
        _, has_offset = parsing.instant(literal)
    except parsing.WrongType:
        return column
    return replace(column, type=Type(0, "pg_catalog", "timestamptz" if has_offset else "timestamp"))


async def _rows(session: Session, sql: str, parameter: Parameter) -> list[Row]:
    # Greenplum's coordinator cannot catch an error here. The error's context then names the column.
    return await session.rows(sql, parameter, guarded=not session.process.dispatches)


async def plain_value(session: Session, encoder: Encoder, column: Column, literal: str) -> Any:
    """Returns what `predict` would send a worker, as JSON of the encoder's `plain_type`."""
    column = _as_written(column, literal)
    scalar, read = column.type.element or column.type, encoder.read(column)
    cast = quote(scalar.schema, scalar.name) + ("[]" if column.type.element else "")
    sql = (
        f"SELECT ({encoder.sql(read)})::text AS value"
        f" FROM (SELECT $1::{cast}) AS s({quote(column.name)})"
    )
    try:
        text = (await _rows(session, sql, literal))[0]["value"]
    except DatabaseError as error:
        raise parsing.WrongType(f"a value of type {column.declared} ({error})") from None
    if text is None or encoder.plain_type is not TEXT:
        return text and parsing.decode(text)
    if not encoder.gives_one_code or text in encoder.codes or has_one_spelling(read):
        return text
    try:
        groups = await _rows(session, equal_groups_sql(read), [text, *encoder.codes])
    except DatabaseError:
        return text
    (equal,) = (group["texts"] for group in groups if text in group["texts"])
    return min((each for each in equal if each in encoder.codes), default=text)
