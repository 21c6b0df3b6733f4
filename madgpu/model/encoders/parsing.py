"""Parses JSON values, which come from a caller's object or from a row that the server wrote."""

from __future__ import annotations

import datetime
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from madgpu.model.encoders import reading

# A parser turns one JSON value into the numbers that are sent to a worker.
Parser = Callable[[Any], Sequence[float]]
# A time in seconds, and whether it was written with an offset. If so, the seconds are in UTC.
Moment = tuple[float, bool]

DAY = 86_400
DAYS_IN_400_YEARS = 146_097
# The number of days from then until 1970.
DAYS_FROM_MARCH_OF_YEAR_0 = 719_468

NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_CLOCK = r"(\d?\d):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(Z|UTC|[-+]\d\d(?::?[0-5]\d){0,2})?"
_TIME = re.compile(_CLOCK, re.ASCII)
_TIMESTAMP = re.compile(rf"(\d{{4,7}})-(\d\d)-(\d\d)(?:[T ]{_CLOCK})?( BC)?", re.ASCII)
_NUMBER = re.compile(reading.NUMBER)
_TIME_IN_TEXT = re.compile(reading.TIME_OF_DAY)
_TIMESTAMP_IN_TEXT = re.compile(reading.TIMESTAMP)


class Number(str):
    """A JSON number that keeps all its digits as text, because it may be a category."""

    __slots__ = ()


class WrongType(Exception):
    """A value has the wrong type. The message says what was expected."""


class NeedsZone(Exception):
    """A time has an offset from UTC where the model's times have none, or the reverse."""

    def __init__(self, seconds: float, wanted: str) -> None:
        # `wanted` is the type that the time must be cast to, in the caller's time zone.
        self.seconds, self.wanted = seconds, wanted


EXACT_NUMBERS: dict[str, Any] = dict.fromkeys(
    ["parse_float", "parse_int", "parse_constant"], Number
)
decode = json.JSONDecoder(**EXACT_NUMBERS).decode


def as_json(value: Any) -> str:
    """Returns the value's JSON text, written as jsonb writes it."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_json(k)}: {as_json(v)}' for k, v in value.items())}}}"
    return value if type(value) is Number else json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """Returns the text that the operator ->> would give for the value."""
    return value if isinstance(value, str) else as_json(value)


def flattened(value: Any) -> tuple[list[Any], list[int]]:
    """Returns an array's elements and its shape. Any other value is one element with no axes."""
    elements, shape = [value], []
    while elements and type(elements[0]) is list:
        shape.append(length := len(elements[0]))
        if not all(type(each) is list and len(each) == length for each in elements):
            raise WrongType("an array whose rows have one length")
        elements = [element for each in elements for element in each]
    return elements, shape


def vector(text: str) -> Any:
    """Parses the text of a pgvector value, which is a JSON array."""
    try:
        return decode(text)
    except ValueError:
        raise WrongType("an array of numbers") from None


def number(value: Any) -> float:
    if type(value) in (Number, bool) or value in NOT_FINITE:
        return float(value)
    if value is None:
        return math.nan
    raise WrongType("a number")


def number_in_text(value: Any) -> float:
    """Returns the number that a text holds, or NaN if it holds none."""
    is_number = isinstance(value, str) and _NUMBER.fullmatch(value.strip(reading.BLANKS))
    return float(value) if is_number else math.nan


def _clock(hours: str | None, minutes: str | None, seconds: str | None, zone: str | None) -> float:
    local = int(hours or 0) * 3600 + int(minutes or 0) * 60 + round(float(seconds or 0), 6)
    if local > DAY:
        raise ValueError("past midnight")
    parts = re.findall(r"\d\d", zone) if zone else ()
    offset = sum(int(part) * unit for part, unit in zip(parts, (3600, 60, 1)))
    return local + offset if zone and zone[0] == "-" else local - offset


def time_of_day(value: Any) -> Moment:
    """Parses a time of day into seconds since midnight."""
    match = _TIME.fullmatch(value) if type(value) is str else None
    try:
        if match:
            seconds = _clock(*match.groups())
            return (seconds % DAY, True) if match[4] else (seconds, False)
    except ValueError:
        pass
    raise WrongType('a time of day such as "14:30:00"')


def instant(value: Any) -> Moment:
    """Parses a date or a timestamp into seconds since 1970."""
    if value in ("infinity", "-infinity"):
        return math.nan, False
    match = _TIMESTAMP.fullmatch(value) if type(value) is str else None
    try:
        if match:
            year, month, day, *clock, before_christ = match.groups()
            # Python's dates have a narrower range than SQL's, but the calendar repeats.
            cycles, within = divmod((1 - int(year) if before_christ else int(year)) - 1970, 400)
            date = datetime.date(1970 + within, int(month), int(day))
            days = cycles * DAYS_IN_400_YEARS + (date - datetime.date(1970, 1, 1)).days
            return days * DAY + _clock(*clock), bool(clock[-1])
    except ValueError:
        pass
    raise WrongType('a date or a timestamp such as "2024-01-31T14:30:00Z"')


def time_of_day_in_text(value: Any) -> Moment:
    """Parses a text as a time of day. Gives NaN if it is not one."""
    text = value.strip(reading.BLANKS) if type(value) is str else ""
    return time_of_day(text) if _TIME_IN_TEXT.fullmatch(text) else (math.nan, False)


def instant_in_text(value: Any) -> Moment:
    """Parses a text as a month, a date or a timestamp. Gives NaN if it is none of those."""
    text = value.strip(reading.BLANKS) if type(value) is str else ""
    if not _TIMESTAMP_IN_TEXT.fullmatch(text):
        return math.nan, False
    return instant(f"{text}-01" if len(text) == len("2024-01") else text.replace("/", "-"))
