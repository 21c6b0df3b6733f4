"""The first pass over a CSV column: what kinds of value it holds, with an example of each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

from madgpu.client.exact_numbers import DOUBLE_DIGITS, fits_double
from madgpu.client.loading.csv_codes import CodeDoubts, is_code
from madgpu.client.loading.csv_dates import (
    ORDERS,
    date_type,
    has_nanoseconds,
    has_short_year,
    read_moment,
)
from madgpu.client.loading.csv_numbers import is_accounting_negative, plain_number, unit_of
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.spelling import option

# They mean "no value" among numbers, dates and booleans. Among words, NA may be Namibia.
MISSING_WORDS = frozenset(
    ("na", "n/a", "n.a.", "<na>", "#n/a", "nan", "-nan", "nat", "null", "none", r"\n")
) | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."}
BOOLEANS = {"true": True, "false": False}
# If a column has more different words than this, they are its content and not mistakes.
FEW_WORDS = 5

_INTEGER = r"-?(?:0|[1-9][0-9]{0,17})"
_DECIMAL = {mark: rf"{_INTEGER}(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9][0-9]?)?" for mark in ".,"}
_INTEGER_LINES = re.compile(rf"(?:{_INTEGER}\0)*")
_DECIMAL_LINES = {mark: re.compile(rf"(?:{number}\0)*") for mark, number in _DECIMAL.items()}
_PLAIN = {mark: re.compile(number) for mark, number in _DECIMAL.items()}
_WHOLE = re.compile(r"[+-]?[0-9]+")
_HAS_DIGIT = re.compile(r"\d|^[+-]?inf", re.IGNORECASE)


class Example(NamedTuple):
    line: int
    cell: str

    def __str__(self) -> str:
        shown = self.cell if len(self.cell) <= 40 else self.cell[:37] + "..."
        return f'"{shown}" on line {self.line}'

    @property
    def as_null(self) -> str:
        """The option that reads this cell as NULL."""
        return option("null", self.cell if len(self.cell) <= 40 else "VALUE")


def looks_like_value(cell: str) -> bool:
    """Whether a cell is something that a column is unlikely to be named."""
    is_number = any(plain_number(cell, mark, ()) for mark in ".,")
    return is_number or cell.lower() in BOOLEANS or date_type(cell) is not None


class ColumnSurvey:
    def __init__(self, name: str, options: CsvOptions) -> None:
        self.name = name
        self.options = options
        self.is_text = name in options.text or name.lower() in options.text_in_table
        self.is_number = name in options.number or name.lower() in options.numbers_in_table
        # Cells by kind: number, date, boolean, word or missing.
        self.counts: Counter[str] = Counter()
        # The first cell of each kind, and the first cell with each trait. Below, M is a decimal
        # mark, and ORDER is an order of day, month and year. The traits are:
        #   "only M"          The number can be read only with this decimal mark.
        #   "either M"        The M in the number may also separate thousands.
        #   "fraction M"      Read with this mark, the number is not whole.
        #   "formatted M"     The number needs cleaning before float() can read it.
        #   "long M"          A double would lose some of the number's digits.
        #   "not ORDER"       The date cannot be read in this order.
        #   "ORDER or ORDER"  The two orders give different dates.
        #   "past ORDER"      In this order, a two-digit year is between 2000 and this year.
        #   "future ORDER"    In this order, a two-digit year is after this year.
        self.examples: dict[str, Example] = {}
        self.words: set[str] = set()
        self.units: Counter[str] = Counter()
        self.codes = CodeDoubts(name)

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self.is_text or self._add_plain_numbers(cells):
            return
        first_lines = dict(zip(reversed(cells), reversed(lines)))
        for cell, count in Counter(cells).items():
            if cell and cell not in self.options.null:
                example = Example(first_lines[cell], cell)
                kind, traits = self._classify(cell)
                self.counts[kind] += count
                for trait in (kind, *traits):
                    self.examples.setdefault(trait, example)
                if kind == "word":
                    self._add_word(cell, count)
                elif kind == "number":
                    self.codes.add([cell])

    def _add_plain_numbers(self, cells: Sequence[str]) -> bool:
        """Count a batch in one step if it has only numbers, in forms that were already seen."""
        if "number" not in self.examples:
            return False
        proven = [m for m in ".," if {f"only {m}", f"fraction {m}"} <= self.examples.keys()]
        pattern = _DECIMAL_LINES[proven[0]] if proven else _INTEGER_LINES
        missing = self.examples.get("missing")
        ignored = {"", *self.options.null, missing.cell if missing else ""}
        filled = [cell for cell in cells if cell not in ignored]
        if not pattern.fullmatch("\0".join([*filled, ""])):
            return False
        if f"long {proven[0] if proven else '.'}" not in self.examples and not all(
            fits_double(cell.replace(",", ".")) for cell in filled if len(cell) > DOUBLE_DIGITS
        ):
            return False
        self.codes.add(filled)
        self.counts["number"] += len(filled)
        return True

    def _add_word(self, cell: str, count: int) -> None:
        if len(self.words) <= FEW_WORDS:
            self.words.add(cell)
        if len(self.units) <= FEW_WORDS and (unit := unit_of(cell)):
            self.units[unit] += count

    def _classify(self, cell: str) -> tuple[str, list[str]]:
        lowered = cell.lower()
        if lowered in MISSING_WORDS:
            return "missing", []
        if lowered in BOOLEANS:
            return "boolean", []
        if not _HAS_DIGIT.search(cell):
            return "word", []
        numbers = {mark: plain_number(cell, mark, self.options.unit) for mark in ".,"}
        if readings := {mark: plain for mark, plain in numbers.items() if plain}:
            return "number", _number_traits(cell, readings)
        if sql_type := date_type(cell):
            return "date", [f"type {sql_type}", *_date_traits(cell, self.options.earliest_year)]
        return "word", []


def _number_traits(cell: str, readings: Mapping[str, str]) -> list[str]:
    traits = [f"formatted {mark}" for mark in ".," if not _PLAIN[mark].fullmatch(cell)]
    if len(readings) == 1:
        traits.append(f"only {next(iter(readings))}")
    elif readings["."] != readings[","]:
        traits.append("either ." if "." in readings["."] else "either ,")
    for mark, plain in readings.items():
        if not _WHOLE.fullmatch(plain):
            traits.append(f"fraction {mark}")
        elif not -(2**63) <= int(plain) < 2**63:
            traits.append("huge")
        if not fits_double(plain):
            traits.append(f"long {mark}")
    if is_code(cell):
        traits.append("code")
    if is_accounting_negative(cell):
        traits.append("accounting")
    return traits


def _date_traits(cell: str, earliest_year: int | None) -> list[str]:
    readings = {order: read_moment(cell, order, earliest_year) for order in ORDERS}
    traits = [f"not {order}" for order, moment in readings.items() if moment is None]
    if has_nanoseconds(cell):
        traits.append("nanoseconds")
    for order, moment in readings.items():
        if moment and moment.year >= 2000 and not earliest_year and has_short_year(cell):
            traits.append(f"{'future' if moment.year > date.today().year else 'past'} {order}")
        traits += [
            f"{order} or {other}"
            for other in ORDERS
            if moment and readings[other] and moment != readings[other]
        ]
    return traits
