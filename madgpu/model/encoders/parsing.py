"""Values as JSON has them: from a caller's object, or from a row that the server has written."""

from __future__ import annotations

import datetime
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

# From one value to what its wire carries.
Parser = Callable[[Any], Sequence[float]]

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_CLOCK = r"(\d\d):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(Z|[-+]\d\d(?::?[0-5]\d){0,2})?"
_TIME = re.compile(_CLOCK, re.ASCII)
_TIMESTAMP = re.compile(rf"(\d{{4,7}})-(\d\d)-(\d\d)(?:[T ]{_CLOCK})?( BC)?", re.ASCII)
_DAY = 86_400
_DAYS_IN_400_YEARS = 146_097


class Number(str):
    """A JSON number with all its digits: as a category it is a text."""


class WrongType(Exception):
    """Its text says what was wanted."""


decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number).decode


def as_json(value: Any) -> str:
    """As jsonb would write it."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_json(k)}: {as_json(v)}' for k, v in value.items())}}}"
    return value if type(value) is Number else json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """As the operator ->> would give it."""
    return value if isinstance(value, str) else as_json(value)


def flattened(value: Any) -> tuple[list[Any], list[int]]:
    """An array's elements and its shape. Anything else is one element, with no axes."""
    elements, shape = [value], []
    while elements and type(elements[0]) is list:
        shape.append(length := len(elements[0]))
        if not all(type(each) is list and len(each) == length for each in elements):
            raise WrongType("an array whose rows have one length")
        elements = [element for each in elements for element in each]
    return elements, shape


def vector(text: str) -> Any:
    """pgvector's text is a JSON array."""
    try:
        return decode(text)
    except ValueError:
        raise WrongType("an array of numbers") from None


def number(value: Any) -> float:
    if type(value) in (Number, bool) or value in _NOT_FINITE:
        return float(value)
    if value is None:
        return math.nan
    raise WrongType("a number")


def _clock(hours: str | None, minutes: str | None, seconds: str | None, zone: str | None) -> float:
    local = int(hours or 0) * 3600 + int(minutes or 0) * 60 + float(seconds or 0)
    if local > _DAY:
        raise ValueError("past midnight")
    parts = re.findall(r"\d\d", zone or "")
    offset = sum(int(part) * unit for part, unit in zip(parts, (3600, 60, 1)))
    return local + offset if zone and zone[0] == "-" else local - offset


def time_of_day(value: Any) -> float:
    """Seconds since midnight, in UTC if it has a time zone."""
    match = _TIME.fullmatch(value) if type(value) is str else None
    try:
        if match:
            seconds = _clock(*match.groups())
            return seconds % _DAY if match[4] else seconds
    except ValueError:
        pass
    raise WrongType('a time of day such as "14:30:00"')


def instant(value: Any) -> float:
    """Seconds since 1970. One without a time zone is read in UTC."""
    if value in ("infinity", "-infinity"):
        return math.nan
    match = _TIMESTAMP.fullmatch(value) if type(value) is str else None
    try:
        if match:
            year, month, day, *clock, before_christ = match.groups()
            # Python's dates have a narrower range than SQL's, but the calendar repeats.
            cycles, within = divmod((1 - int(year) if before_christ else int(year)) - 1970, 400)
            date = datetime.date(1970 + within, int(month), int(day))
            days = cycles * _DAYS_IN_400_YEARS + (date - datetime.date(1970, 1, 1)).days
            return days * _DAY + _clock(*clock)
    except ValueError:
        pass
    raise WrongType('a date or a timestamp such as "2024-01-31T14:30:00Z"')
