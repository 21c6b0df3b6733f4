"""Turns the JSON of a call's arguments into values of the parameters' types."""

from __future__ import annotations

import json
from typing import Any

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.options import load_json, shown
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.functions.signature import Parameter, Signature
from madgpu.db.coordinator.functions.wire import Wire, field_of
from madgpu.db.runtime.session import Session, array_literal
from madgpu.db.runtime.statements import DatabaseError
from madgpu.worker.workloads.function.fields import JSON, Field


def _array(values: list[Any]) -> str:
    if values and all(isinstance(each, list) for each in values):
        return "{" + ",".join(map(_array, values)) + "}"
    return array_literal(json.dumps(v) if isinstance(v, (bool, dict, list)) else v for v in values)


def _given(parameter: Parameter, text: str) -> tuple[str, str]:
    """The SQL of a given argument, whose name is $2, and the text that it reads from $1."""
    field = field_of(parameter.column)
    # Numbers stay text, so that none is rounded on its way.
    value = json.loads(text, parse_float=str, parse_int=str)[field.name]
    if field.is_array and field.kind == JSON and isinstance(value, list):
        return "ARRAY(SELECT pg_catalog.json_array_elements($1::pg_catalog.json -> $2))", text
    if field.is_array and isinstance(value, list):
        return "$1", _array(value)
    operator = "->" if field.kind == JSON and value is not None else "->>"
    return f"($1::pg_catalog.json {operator} $2)::pg_catalog.text", text


async def typed_arguments(
    session: Session, wire: Wire, function: Signature, text: str | None
) -> list[tuple[Field, str]]:
    """Each parameter's field, and its value as a record in hexadecimal."""
    given = load_json(text or "null", "arguments")
    given = {} if given is None else given
    if not isinstance(given, dict):
        raise MadgpuError(f"arguments must be a JSON object, not {shown(given)}")
    names = [parameter.column.name for parameter in function.parameters]
    for name in given.keys() - names:
        remedy = suggestion(name, names) or "; leave it out"
        raise MadgpuError(f"function {quote(function.name)} has no argument {shown(name)}{remedy}")
    arguments = []
    for parameter in function.parameters:
        column, value, read = parameter.column, parameter.default, None
        if text and column.name in given:
            value, read = _given(parameter, text)
        elif value is None:
            raise MadgpuError(
                f"function {quote(function.name)} needs the argument {quote(column.name)}, of type "
                f"{column.declared}; give it in arguments"
            )
        record = wire.record([column.derived(f"({value})::{column.declared}", column.type)])
        try:
            (row,) = await session.rows(
                f"SELECT pg_catalog.encode({record}, 'hex') AS record",
                read,
                column.name,
                settings=session.callers_path(),
                guarded=True,
            )
        except DatabaseError as error:
            raise MadgpuError(
                f"the argument {quote(column.name)} must be of type {column.declared}: {error}"
            ) from None
        arguments.append((field_of(column), row["record"]))
    return arguments
