"""The SQL that sends values to a function's worker: see `workloads/function/records.py`."""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.common.columns import Column, Type
from madgpu.db.coordinator.jobs.row_feed import is_in_utf8
from madgpu.db.runtime.session import Session
from madgpu.worker.workloads.function import fields
from madgpu.worker.workloads.function.fields import Field

_KINDS = {"numeric": fields.NUMERIC, "json": fields.JSON, "jsonb": fields.JSON}


def _is_list(kind: Type) -> bool:
    """The text of some other arrays, such as those of boxes, has no commas between its elements."""
    return kind.element is not None and kind.name.startswith("_") and kind.scalar_name != "box"


def field_of(column: Column) -> Field:
    is_array = _is_list(column.type)
    scalar = column.type.element if is_array and column.type.element else column.type
    if scalar.builtin_name in fields.BINARY_KINDS:
        kind = scalar.builtin_name
    elif scalar.is_vector and not is_array:
        kind = fields.VECTOR
    else:
        kind = _KINDS.get(scalar.builtin_name, fields.TEXT if scalar.is_text else fields.OTHER)
    return Field(column.name, kind, is_array, column.declared)


def has_fixed_width(column: Column) -> bool:
    field = field_of(column)
    return field.kind in fields.BINARY_KINDS and field.kind != "bytea" and not field.is_array


class Wire:
    def __init__(self, in_utf8: bool) -> None:
        self._in_utf8 = in_utf8

    @classmethod
    async def of(cls, session: Session) -> Wire:
        return cls(await is_in_utf8(session))

    def _value(self, column: Column) -> str:
        field, value = field_of(column), column.sql
        if field.kind in fields.BINARY_KINDS:
            return value
        if field.kind == fields.VECTOR:
            return f"{value}::pg_catalog.float4[]"
        scalar = column.type.element or column.type
        if field.kind == fields.OTHER and not (scalar.is_enum or scalar.builtin_name == "uuid"):
            value = f"madgpu._exact_text({value})"
        if field.is_array:
            value = f"pg_catalog.to_json({value}::pg_catalog.text[])"
        # Text goes as bytes, because record_send would convert it to the client's encoding.
        if self._in_utf8:
            return f"madgpu._append(''::pg_catalog.bytea, {value}::pg_catalog.text)"
        return f"pg_catalog.convert_to({value}::pg_catalog.text, 'UTF8')"

    def record(self, columns: Sequence[Column]) -> str:
        return f"pg_catalog.record_send(ROW({', '.join(map(self._value, columns))}))"
