"""Signs that the numbers in a CSV column are codes, which a number type would change."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from itertools import filterfalse

# A leading zero, or a plus before many digits, marks a postcode, a diagnosis or a phone number.
_CERTAIN = re.compile(r"0[0-9]+(?:\.[0-9]+)*|\+[0-9]{7,}")
_NAME_OF_CODES = re.compile(
    r"(?<![a-z])(?:ids?|ver|release|build|icd|sku|isbn|zip|tel|mobile|fax|section|chapter)(?![a-z])"
    r"|(?<!en)(?<!de)codes?(?![a-z])|(?<!con)version|phone|diagnos|firmware"
)
# A number would not keep a trailing zero, a plus, spaces, a final dash or an exponent.
_LOST_IN_A_NUMBER = re.compile(r"[0-9]+\.[0-9]+0|\+.*|.*[0-9] [0-9].*|[0-9]+-|[0-9.]+[eE].*")
# 3E12 may be a code. Programs write a real exponent with a sign, or after a fraction.
_LETTER_BETWEEN_DIGITS = re.compile(r"[0-9]+[eE][0-9]+")
_DOTTED = re.compile(r"[0-9]+\.[0-9]{1,4}")
_MOST_REMEMBERED = 2000


def is_code(cell: str) -> bool:
    return bool(_CERTAIN.fullmatch(cell if cell.isascii() else unicodedata.normalize("NFKC", cell)))


class CodeDoubts:
    """Looks at a column's number cells for those that may be either codes or numbers."""

    def __init__(self, name: str) -> None:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        self._is_named_as_codes = bool(_NAME_OF_CODES.search(words))
        # The first spelling of each number that has a point.
        self._spellings: dict[str, str] = {}
        self._has_fractions = False
        self._is_quantity = False
        self._twins: tuple[str, str] | None = None
        self._changed: str | None = None
        self._exponent: str | None = None

    def add(self, cells: Iterable[str]) -> None:
        if self._is_quantity:
            return
        for cell in dict.fromkeys(filterfalse(str.isdigit, cells)):
            self._has_fractions = self._has_fractions or "." in cell or "," in cell
            if self._is_named_as_codes and _LOST_IN_A_NUMBER.fullmatch(cell):
                self._changed = self._changed or cell
            if cell.startswith("-"):
                self._is_quantity = True
                return
            if _DOTTED.fullmatch(cell):
                self._compare_spelling(cell)
            elif _LETTER_BETWEEN_DIGITS.fullmatch(cell):
                self._exponent = self._exponent or cell
            elif not self._is_named_as_codes and len(cell.partition(".")[2]) > 4:
                self._is_quantity = True
                return

    def doubt(self) -> str | None:
        """Describe the doubt, if any, in words that can follow the column's name in a message."""
        if self._is_quantity:
            return None
        if self._twins:
            return 'has "{}" and "{}", which are one number but two codes'.format(*self._twins)
        if cell := self._changed or (None if self._has_fractions else self._exponent):
            return f'has "{cell}", which may be a code that a number would not keep as it is'
        return None

    def _compare_spelling(self, cell: str) -> None:
        number = cell.rstrip("0")
        first = self._spellings.get(number, cell)
        if first != cell:
            self._twins = self._twins or (first, cell)
        elif len(self._spellings) < _MOST_REMEMBERED:
            self._spellings[number] = cell
