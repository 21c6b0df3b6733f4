"""Reads numbers and times from texts in an ONNX graph, as `parsing` does in Python.

ONNX can match a pattern, split, join and cast, but cannot extract a match. So each function checks
a text with the same pattern that `parsing` uses, and then takes it apart at its separators.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from madgpu.model.encoders import parsing, reading
from madgpu.model.encoders.graph import Tensor, constant
from madgpu.model.encoders.notations import Notation
from madgpu.model.encoders.parsing import DAY

_BLANKS = f"[{reading.BLANKS}]*"
# This is put after a text to find its end. Real texts do not have these control characters.
_END = "\x1e\x1f"
# A number may have 38 digits before its point.
_MOST_GROUPS, _TOO_LARGE = 13, 1e38


def matches(texts: Tensor, pattern: str) -> Tensor:
    return texts.apply("RegexFullMatch", gives="bool", pattern=f"(?s){pattern}")


def matches_trimmed(texts: Tensor, pattern: str) -> Tensor:
    return matches(texts, f"{_BLANKS}(?:{pattern}){_BLANKS}")


def starts_with(texts: Tensor, start: str) -> Tensor:
    return matches(texts, "".join(rf"\x{{{ord(each):x}}}" for each in start) + ".*")


def _pieces(texts: Tensor, separator: str, count: int, splits: int) -> list[Tensor]:
    split = texts.apply("StringSplit", delimiter=separator, maxsplit=splits)
    shape = texts.apply("Shape", gives="int64")
    # Gather would fail for a batch without rows, whose split has no columns.
    bounds = ([constant([n], "int64") for n in (at, at + 1, -1)] for at in range(count))
    return [split.apply("Slice", *own).apply("Reshape", shape, allowzero=1) for own in bounds]


def _fields(texts: Tensor, separator: str, count: int) -> list[Tensor]:
    """Returns the first fields of each text. Those that it lacks are empty."""
    return _pieces(texts + separator * count, separator, count, count)


def before(texts: Tensor, separators: Iterable[str]) -> Tensor:
    """Cuts each text at the first of any of the separators."""
    for separator in separators:
        (texts,) = _fields(texts, separator, 1)
    return texts


def _replaced(texts: Tensor, old: str, new: str, count: int) -> Tensor:
    """Replaces up to `count` occurrences. A text that has fewer gets `new` at its end instead."""
    first, *others = _fields(texts, old, count + 1)
    return functools.reduce(operator.add, (new + each if new else each for each in others), first)


def without_trailing_spaces(texts: Tensor) -> Tensor:
    """Removes up to 1,023 of them."""
    for power in reversed(range(10)):
        (texts,) = _pieces(texts + _END, " " * 2**power + _END, 1, 1)
    return before(texts, [_END])


def _from_first_digit(texts: Tensor) -> Tensor:
    result = texts
    for digit in "0123456789":
        _, rest = _pieces(texts + _END + digit, digit, 2, 1)
        result = (digit + rest).where(matches(texts, f"[^0-9]*{digit}.*"), result)
    return before(result, [_END])


def _number(texts: Tensor) -> Tensor:
    """Reads the number at the start of each text. A text without digits gives 0."""
    return texts.where(matches(texts, ".*[0-9].*"), "0").cast("double")


def number_in(texts: Tensor, notation: Notation | None) -> Tensor:
    """Gives NaN for a text that is not a number."""
    plain = texts.where(matches_trimmed(texts, reading.NUMBER), "NaN").cast("double")
    if not notation:
        return plain
    # A cast would fail for a text with hundreds of digits.
    is_local = matches_trimmed(texts, notation.pattern) & ~matches(texts, "(?:[^0-9]*[0-9]){300}.*")
    digits = _from_first_digit(texts.where(is_local, ""))
    for separator in notation.thousands:
        digits = _replaced(digits, separator, "", _MOST_GROUPS)
    size = _number(_replaced(digits, notation.point, ".", 1))
    size = size.where(size < _TOO_LARGE, math.nan)
    return (0 - size).where(matches(texts, ".*-.*"), size).where(is_local, plain)


def _with_plain_dates(texts: Tensor, notation: Notation) -> Tensor:
    trimmed = before(_from_first_digit(texts), "\t\r\n")
    date, clock = _fields(trimmed, " ", 2)
    first, second, year = _fields(_replaced(_replaced(date, "/", "-", 2), ".", "-", 2), "-", 3)
    month, day = (
        ("0" + each).where(matches(each, "."), each)
        for each in ((second, first) if notation.has_day_first else (first, second))
    )
    plain = year + "-" + month + "-" + day + " " + clock
    return plain.where(matches_trimmed(texts, notation.pattern), texts)


def _offset(texts: Tensor) -> Tensor:
    """Reads HH, HHMM or HHMMSS, with or without colons, as seconds."""
    texts = _replaced(texts, ":", "", 2)
    digits = _number(texts)
    for short in ("[0-9]{2}[^0-9]*", "(?:[0-9]{2}){1,2}[^0-9]*"):
        digits = (digits * 100).where(matches(texts, short), digits)
    return digits // 10_000 * 3600 + digits // 100 % 100 * 60 + digits % 100


def _clock(texts: Tensor) -> Tensor:
    """Reads a time of day without its offset. It gives NaN for a time past midnight."""
    hours, minutes, seconds = map(_number, _fields(texts, ":", 3))
    local = hours * 3600 + minutes * 60 + (seconds * 1e6).apply("Round") / 1e6
    return local.where(~(local > DAY), math.nan)


def _first_day(year: Tensor, month: Tensor) -> Tensor:
    """Returns the days from 1970 to the start of a month. The month 13 is the next January."""
    # These years begin in March, so that a leap day comes last.
    year, month = year + (month - 3) // 12, (month - 3) % 12
    days = year * 365 + year // 4 - year // 100 + year // 400 + (month * 153 + 2) // 5
    return days - parsing.DAYS_FROM_MARCH_OF_YEAR_0


def _time_of_day(texts: Tensor) -> Tensor:
    rest, behind = _fields(before(texts, "ZU"), "-", 2)
    clock, ahead = _fields(rest, "+", 2)
    local = _clock(clock)
    in_utc = (local + _offset(behind) - _offset(ahead)) % DAY
    return in_utc.where(matches(texts, ".*[-+ZU].*"), local)


def _instant(texts: Tensor) -> Tensor:
    *numbers, rest, behind = _fields(_replaced(before(texts, "ZUB"), "/", "-", 2), "-", 4)
    rest, ahead = _fields(rest, "+", 2)
    written_day, clock = _fields(_replaced(rest, "T", " ", 1), " ", 2)
    year, month = map(_number, numbers)
    year = (1 - year).where(matches(texts, ".*BC"), year)
    day = _number(written_day).where(matches(written_day, "[0-9].*"), 1)
    days = _first_day(year, month) + day - 1
    exists = (month > 0) & (month < 13) & (day > 0) & (days < _first_day(year, month + 1))
    seconds = days * DAY + (_clock(clock) + _offset(behind) - _offset(ahead))
    return seconds.where(exists, math.nan)


def _seconds(texts: Tensor, is_time: Tensor, of_a_day: bool) -> Tensor:
    read = _time_of_day if of_a_day else _instant
    return read(texts.where(is_time, "")).where(is_time, math.nan)


def seconds_of(texts: Tensor, of_a_day: bool) -> Tensor:
    """Does what `parsing.time_of_day` or `instant` does, but gives NaN in place of an error."""
    pattern = parsing.TIME if of_a_day else parsing.TIMESTAMP
    return _seconds(texts, matches(texts, pattern.pattern), of_a_day)


def seconds_in(texts: Tensor, of_a_day: bool, notation: Notation | None) -> Tensor:
    """Does what `parsing.time_of_day_in_text` or `instant_in_text` does."""
    if notation:
        texts = _with_plain_dates(texts, notation)
    pattern = reading.TIME_OF_DAY if of_a_day else reading.TIMESTAMP
    return _seconds(texts, matches_trimmed(texts, pattern), of_a_day)
