"""Dates and times as people and spreadsheets write them."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

ORDERS = ("dmy", "mdy", "ymd")

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MOMENT = re.compile(
    r"(?P<first>\d{1,4}|[a-z]{3,9})(?P<mark>[-/. ])(?P<second>\d\d?|[a-z]{3,9}),?(?P=mark)"
    r"(?P<third>\d{1,4})"
    r"(?:(?:T|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE | re.ASCII,
)
# As in POSIX, 69 to 99 are in the twentieth century.
_FIRST_SHORT_YEAR = 1969


def date_type(cell: str) -> str | None:
    """The SQL type of a cell that is shaped like a date, whether or not that date exists."""
    match = _MOMENT.fullmatch(cell)
    if not match:
        return None
    parts = match.group("first", "second", "third")
    if names := [part for part in parts if part.isalpha()]:
        is_date = len(names) == 1 and _month_number(names[0]) is not None
    else:
        # Version numbers, scores and telephone numbers have three parts too.
        lengths = [len(part) for part in parts]
        is_date = match["mark"] != " " and (
            sorted(lengths)[1:] in ([1, 4], [2, 4])
            or lengths == [2, 2, 2]
            or (match["mark"] == "/" and max(lengths) == lengths[2] == 2)
        )
    if not is_date:
        return None
    return "timestamptz" if match["zone"] else "timestamp" if match["hour"] else "date"


def read_moment(cell: str, order: str, earliest_year: int | None = None) -> datetime | None:
    """The moment that a cell names, given the order to assume where the cell leaves it open.

    A year of two digits is among the hundred that start with `earliest_year`.
    """
    match = _MOMENT.fullmatch(cell)
    if not match:
        return None
    parts = match.group("first", "second", "third")
    if len(parts[0]) == 4 and parts[0].isdigit():
        order = "ymd"
    elif parts[0].isalpha():
        order = "mdy"
    elif parts[1].isalpha() or (match["mark"] == "." and order == "mdy"):
        order = "dmy"
    day, month, year = (parts[order.index(letter)] for letter in "dmy")
    try:
        if len(year) not in (2, 4):
            return None
        earliest = earliest_year or _FIRST_SHORT_YEAR
        short_year = earliest + (int(year) - earliest) % 100
        hour = int(match["hour"] or 0)
        if match["half"]:
            hour = hour % 12 + (12 if match["half"].lower() == "pm" else 0)
        return datetime(
            int(year) if len(year) == 4 else short_year,
            _month_number(month) or int(month),
            int(day),
            hour,
            int(match["minute"] or 0),
            int(match["seconds"] or 0),
            int((match["fraction"] or "").ljust(6, "0")[:6]),
            _zone(match["zone"]),
        )
    except ValueError:
        return None


def has_short_year(cell: str) -> bool:
    match = _MOMENT.fullmatch(cell)
    ends = match.group("first", "third") if match else ()
    return not any(len(part) == 4 and part.isdigit() for part in ends)


def has_nanoseconds(cell: str) -> bool:
    match = _MOMENT.fullmatch(cell)
    return bool(match and (match["fraction"] or "")[6:].strip("0"))


def _month_number(name: str) -> int | None:
    return next((n for n, month in enumerate(_MONTHS, 1) if month.startswith(name.lower())), None)


def _zone(text: str | None) -> timezone | None:
    if not text:
        return None
    if text.isalpha():
        return timezone.utc
    offset = timedelta(hours=int(text[1:3]), minutes=int(text[3:].lstrip(":") or 0))
    return timezone(-offset if text[0] == "-" else offset)
