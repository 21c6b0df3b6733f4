"""The SQL that takes a number, a time or a text out of a column of another type.

The patterns mean the same to PostgreSQL and to Python. Each describes a whole text without the
blanks around it, so test a column with `matches`. They match only texts on which a cast cannot
fail.
"""

from __future__ import annotations

from collections.abc import Sequence

from madgpu.common.columns import DOUBLE, JSON, JSONB, REALS, TEXT, TEXTS, Column, Type
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import literal, quote

BLANKS = " \t\r\n"

_DIGITS = "(?:[0-9]{1,38}(?:[.][0-9]{0,200})?|[.][0-9]{1,40})(?:[eE][-+]?0?[0-9]{1,2})?"
_TINY = "[1-9](?:[.][0-9]{1,20})?[eE]-[12][0-9][0-9]"
NUMBER = f"[-+]?(?:{_DIGITS}|{_TINY})"

_YEAR, _MONTH = "[1-9][0-9]{3}", "(?:0[1-9]|1[0-2])"
_FOURS = "[2468][048]|[13579][26]"
# Matches only dates that exist. The ~ stands for the separator.
_DASHED = (
    f"{_YEAR}~(?:{_MONTH}~(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])~(?:29|30)"
    f"|(?:0[13578]|1[02])~31)|(?:[1-9][0-9](?:0[48]|{_FOURS})|(?:{_FOURS})00)~02~29"
)
_DATE = f"(?:{_DASHED.replace('~', '-')}|{_DASHED.replace('~', '/')})"
_CLOCK = "(?:[01]?[0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:[.][0-9]{1,9})?)?"
_OFFSET = " ?(?:Z|UTC|[-+](?:0[0-9]|1[0-5])(?::?[0-5][0-9])?)"
# A month, a date or a timestamp.
TIMESTAMP = f"{_YEAR}-{_MONTH}|{_DATE}(?:[T ]{_CLOCK}(?:{_OFFSET})?)?"
TIME_OF_DAY = f"{_CLOCK}(?:{_OFFSET})?"
# Tells whether a text that matches TIMESTAMP or TIME_OF_DAY has an offset from UTC.
WITH_OFFSET = f".*:[0-9.]+{_OFFSET}"

OF_A_DAY = ("time", "timetz")
DATED = ("date", "timestamp", "timestamptz")
ZONED = ("timetz", "timestamptz")
# These zone names are also abbreviations of fixed offsets. timezone() prefers the abbreviation
# unless the name starts with a colon.
_ALSO_ABBREVIATIONS = ("CET", "EET", "MET", "WET")


def is_textual(column: Column) -> bool:
    return column.type.is_text or column.type.is_enum


def trimmed(column: Column) -> str:
    return f'pg_catalog.btrim({column.sql}::text COLLATE "C", {literal(BLANKS)})'


def matches(column: Column, pattern: str) -> str:
    """Returns the SQL condition that the column's whole trimmed text matches the pattern."""
    return f"pg_catalog.textregexeq({trimmed(column)}, {literal(f'^(?:{pattern})$')})"


def text_as_number(column: Column) -> Column:
    """Reads a text as a number. A text that is not a number becomes NULL."""
    number = f"CASE WHEN {matches(column, NUMBER)} THEN {trimmed(column)}::float8 END"
    return column.derived(number, DOUBLE)


def as_numbers(column: Column, family: str | None) -> Column:
    """Converts a vector, an interval, money or a text to numbers.

    `family` is the family of the column's type in training. Except for a vector, a column is
    converted only if its type still has that family.
    """
    kind, value = column.type, column.sql
    if kind.is_vector:
        return column.derived(f"{value}::float4[]", REALS)
    if kind.family != family:
        return column
    if kind.builtin_name == "interval":
        return column.derived(_epoch(value), DOUBLE)
    if kind.builtin_name == "money":
        return column.derived(f"{value}::numeric::float8", DOUBLE)
    if is_textual(column):
        return column.derived(f"NULLIF({trimmed(column)}, '')::float8", DOUBLE)
    return column


def _epoch(value: str) -> str:
    return f"pg_catalog.date_part('epoch', {value})"


def in_zone(value: str, zone: str) -> str:
    """Casts a timestamp to a timestamptz, or the reverse, as a session in that time zone would."""
    name = f":{zone}" if zone in _ALSO_ABBREVIATIONS else zone
    return f"pg_catalog.timezone({literal(name)}::text, {value})"


def present_offset(zone: str) -> str:
    """Returns SQL for the interval by which that zone's clocks are now ahead of UTC."""
    return f"({in_zone('pg_catalog.now()', zone)} - {in_zone('pg_catalog.now()', 'UTC')})"


def _seconds(value: str, name: str, wanted: str, zone: str) -> str:
    """Returns SQL for the seconds of a value of the type `name`, read as the type `wanted`."""
    converts = (name in ZONED) != (wanted in ZONED) and zone != "UTC"
    if name in OF_A_DAY:
        if name == "timetz":
            value = f"pg_catalog.timezone('0'::interval, {value})::time"
        if converts:
            value = f"{value} {'+' if name == 'timetz' else '-'} {present_offset(zone)}"
        return _epoch(value)
    if converts:
        return _epoch(in_zone(f"{value}::timestamp" if name == "date" else value, zone))
    if name == "date":
        return f"({value}::date - 'epoch'::date)::float8 * 86400::float8"
    return _epoch(value)


def _text_as_seconds(column: Column, wanted: str, zone: str) -> str:
    text, pattern, names = trimmed(column), TIME_OF_DAY, OF_A_DAY
    if wanted not in OF_A_DAY:
        pattern, names = TIMESTAMP, ("timestamp", "timestamptz")
        text = f"(CASE pg_catalog.length({text}) WHEN 7 THEN pg_catalog.textcat({text}, '-01')"
        text += f" ELSE {trimmed(column)} END)"
    local, zoned = (_seconds(f"{text}::{name}", name, wanted, zone) for name in names)
    return (
        f"CASE WHEN {matches(column, pattern)} THEN"
        f" CASE WHEN {matches(column, WITH_OFFSET)} THEN {zoned} ELSE {local} END END"
    )


def as_seconds(column: Column, wanted: str | None = None) -> Column:
    """Converts a time to seconds since 1970, or a time of day to seconds since midnight.

    Infinity, and a text that is not a time, become NULL. The value is first cast to the type
    `wanted`, in the caller's time zone. A value with a time zone is then read in UTC. If `wanted`
    is None, nothing is cast, and a text is read as a date or a timestamp.
    """
    name, value = column.type.builtin_name, column.sql
    wanted, zone = (wanted, column.zone) if wanted else (name, "UTC")
    if is_textual(column):
        return column.derived(_text_as_seconds(column, wanted, zone), DOUBLE)
    seconds, plain = _seconds(value, name, wanted, zone), _seconds(value, name, name, zone)
    if name in OF_A_DAY:
        return column.derived(seconds, DOUBLE)
    if seconds != plain:
        # A cast could overflow at the ends of the type's range.
        usual = f"{value} BETWEEN '4700-01-01 BC' AND '290000-01-01'"
        seconds = f"CASE WHEN {usual} THEN {seconds} ELSE {plain} END"
    return column.derived(f"CASE WHEN pg_catalog.isfinite({value}) THEN {seconds} END", DOUBLE)


def as_time(column: Column, wanted: str) -> Column:
    """Casts a date or a timestamp to the type `wanted`, in the caller's time zone.

    If a date is wanted, a timestamp keeps its time of day, since only a midnight equals a date.
    """
    name, value = column.type.builtin_name, column.sql
    if name == wanted:
        return column
    value = f"{value}::timestamp" if name == "date" else value
    if (name in ZONED) != (wanted in ZONED):
        value = in_zone(value, column.zone)
    return column.derived(value, Type(0, "pg_catalog", "timestamp" if wanted == "date" else wanted))


def json_at(column: Column, path: Sequence[str]) -> Column:
    """Returns the JSON value at this path of nested keys. It is NULL if a key is absent."""
    name = column.type.builtin_name
    if name not in ("json", "jsonb"):
        raise MadgpuError(
            f"column {quote(column.name)} is {column.declared}, but the model takes a JSON object "
            "there; cast it to jsonb in a view"
        )
    value = column.sql
    for key in path:
        value = f"pg_catalog.{name}_object_field({value}, {literal(key)})"
    return column.derived(value, JSON if name == "json" else JSONB)


def json_text(column: Column, path: Sequence[str]) -> Column:
    """Returns the value at the path as text. JSON's null becomes NULL."""
    parent = json_at(column, path[:-1])
    function = f"pg_catalog.{parent.type.name}_object_field_text"
    return column.derived(f"{function}({parent.sql}, {literal(path[-1])})", TEXT)


def json_texts(column: Column, path: Sequence[str]) -> Column:
    """Returns the value at the path as an array of texts. It is NULL if the value is no array."""
    array = json_at(column, path)
    prefix = f"pg_catalog.{array.type.name}"
    # On Greenplum 6, ARRAY() of a query without rows is NULL.
    texts = f"COALESCE(ARRAY(SELECT {prefix}_array_elements_text({array.sql})), '{{}}')"
    return column.derived(f"CASE {prefix}_typeof({array.sql}) WHEN 'array' THEN {texts} END", TEXTS)
