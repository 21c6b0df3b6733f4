"""The SQL that takes a number or a text out of a column of another type."""

from __future__ import annotations

from madgpu.errors import MadgpuError
from madgpu.model.columns import DOUBLE, REALS, TEXT, Column
from madgpu.model.names import literal, quote

# Within what a float8 can hold, so that the cast cannot fail.
KEYS_NUMBER = r"[-+]?[0-9]{1,38}([.][0-9]{1,200})?([eE][-+]?[0-9]{1,2})?"


def as_numbers(column: Column, family: str | None) -> Column:
    """`family` is that of training. Only a column that still has it is converted."""
    kind, value = column.type, column.sql
    if kind.is_vector:
        return column.derived(f"{value}::float4[]", REALS)
    if kind.family != family:
        return column
    if kind.builtin_name == "interval":
        return column.derived(f"pg_catalog.date_part('epoch', {value})", DOUBLE)
    if kind.builtin_name == "money":
        return column.derived(f"{value}::numeric::float8", DOUBLE)
    if kind.is_text or kind.is_enum:
        return column.derived(f"NULLIF(pg_catalog.btrim({value}::text), '')::float8", DOUBLE)
    return column


def as_seconds(column: Column) -> Column:
    """Since 1970, or since midnight. A value with a time zone is read in UTC."""
    name, value = column.type.builtin_name, column.sql
    if name == "time":
        return column.derived(f"pg_catalog.date_part('epoch', {value})", DOUBLE)
    if name == "timetz":
        in_utc = f"pg_catalog.timezone('0'::interval, {value})::time"
        return column.derived(f"pg_catalog.date_part('epoch', {in_utc})", DOUBLE)
    seconds = f"pg_catalog.date_part('epoch', {value})"
    if name == "date":
        seconds = f"({value}::date - 'epoch'::date)::float8 * 86400::float8"
    return column.derived(f"CASE WHEN pg_catalog.isfinite({value}) THEN {seconds} END", DOUBLE)


def json_key(column: Column, key: str, as_number: bool) -> Column:
    """NULL where the key is absent, or where a number is wanted and it holds none."""
    name = column.type.builtin_name
    if name not in ("json", "jsonb"):
        raise MadgpuError(
            f"column {quote(column.name)} is {column.declared}, but the model takes a JSON object "
            "there; cast it to jsonb in a view"
        )
    text = f"pg_catalog.{name}_object_field_text({column.sql}, {literal(key)})"
    if not as_number:
        return column.derived(text, TEXT)
    pattern = literal(f"^{KEYS_NUMBER}$")
    number = f"CASE WHEN pg_catalog.textregexeq({text}, {pattern}) THEN {text}::float8 END"
    return column.derived(number, DOUBLE)
