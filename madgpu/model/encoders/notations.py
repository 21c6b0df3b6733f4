"""Local notations for numbers and dates, and how to rewrite each in the form `reading` takes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from madgpu.common.columns import TEXT, Column
from madgpu.common.sql_names import literal
from madgpu.model.encoders.reading import BLANKS, matches, trimmed

# A currency or percent sign. It matches any character beyond ASCII, since a database's encoding may
# lack a given currency's sign.
_SIGN = r"(?:[$%]|[^\t-~])"
_DAY_OR_MONTH, _MARK = "([0-9]{1,2})", "[-/.]"
_DATE = f"{_DAY_OR_MONTH}{_MARK}{_DAY_OR_MONTH}{_MARK}([0-9]{{4}})"
_PADDING = [
    ("^([0-9]{4})-([0-9])-", r"\1-0\2-"),
    ("^([0-9]{4}-[0-9]{2})-([0-9])( |$)", r"\1-0\2\3"),
]


@dataclass(frozen=True)
class Notation:
    """Rewrites the texts that match `pattern`. Other texts are only trimmed.

    The patterns mean the same to PostgreSQL and to Python.
    """

    pattern: str
    # Each step is a pattern, and the text that replaces all its matches.
    steps: list[tuple[str, str]]
    # An ONNX graph cannot run those steps, and goes by these facts.
    thousands: str = ""
    point: str = ""
    has_day_first: bool = False

    def plain_column(self, column: Column) -> Column:
        text = trimmed(column)
        for step in self.steps:
            text = f"pg_catalog.regexp_replace({text}, {', '.join(map(literal, step))}, 'g')"
        chosen = f"CASE WHEN {matches(column, self.pattern)} THEN {text} ELSE {trimmed(column)} END"
        return column.derived(chosen, TEXT)

    def plain(self, text: str) -> str:
        text = text.strip(BLANKS)
        for pattern, replacement in self.steps if re.fullmatch(self.pattern, text) else ():
            text = re.sub(pattern, replacement, text)
        return text


def _of_numbers(thousands: str, point: str) -> Notation:
    digits = f"(?:[0-9]{{1,3}}(?:[{thousands}][0-9]{{3}})+|[0-9]+)(?:[{point}][0-9]+)?"
    pattern = f"(?:[-+]?{_SIGN} ?|{_SIGN} ?[-+]|[-+])?{digits}(?: ?{_SIGN})?"
    return Notation(pattern, [(f"[^-0-9{point}]", ""), (",", ".")], thousands, point)


def _of_dates(has_day_first: bool) -> Notation:
    steps = [(f"^{_DATE}", r"\3-\2-\1" if has_day_first else r"\3-\1-\2"), *_PADDING]
    return Notation(f"{_DATE}(?: [0-9:.]+)?", steps, has_day_first=has_day_first)


OF_NUMBERS = {"1,234.5": _of_numbers(", ", "."), "1.234,5": _of_numbers(". ", ",")}
OF_DATES = {"12/31/2024": _of_dates(False), "31/12/2024": _of_dates(True)}
NOTATIONS = {**OF_NUMBERS, **OF_DATES}
