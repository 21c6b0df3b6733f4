"""Chooses a CSV column's SQL type from its survey, or asks the user where it is ambiguous."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from madgpu.client.loading.csv_dates import ORDERS, read_moment
from madgpu.client.loading.csv_numbers import plain_number
from madgpu.client.loading.csv_survey import BOOLEANS, FEW_WORDS, MISSING_WORDS, ColumnSurvey
from madgpu.client.loading.dataset import Column, Note, bad_data
from madgpu.client.spelling import option
from madgpu.common.errors import MadgpuError

_OTHER_MARK = {".": ",", ",": "."}
_DATE_NAME = re.compile(r"date|datum|day", re.IGNORECASE)
_BIRTH_NAME = re.compile(
    r"birth|born|(?<![a-z])(dob|bday)(?![a-z])|geb(urt|oren|oorte)|naissance|nacimiento|nascita",
    re.IGNORECASE,
)
_DAY_COUNT = re.compile(r"[2-5]\d{4}([.,]\d+)?")
_MARK_NAMES = {".": "point", ",": "comma"}


@dataclass(frozen=True)
class CsvColumn:
    column: Column
    parse: Callable[[str], Any]
    null_cells: frozenset[str]
    has_missing_words: bool = False

    def values(self, cells: Sequence[str]) -> list[Any]:
        if self.has_missing_words:
            cells = ["" if cell.lower() in MISSING_WORDS else cell for cell in cells]
        if self.null_cells.isdisjoint(cells):
            return list(map(self.parse, cells))
        return [None if cell in self.null_cells else self.parse(cell) for cell in cells]


def decide_columns(surveys: Sequence[ColumnSurvey], delimiter: str, note: Note) -> list[CsvColumn]:
    kinds = [_kind(survey, note) for survey in surveys]
    # One program wrote the file, so a column with a clear decimal mark decides it for the others.
    marks = {
        mark
        for survey, kind in zip(surveys, kinds)
        for mark in ".,"
        if kind == "number" and f"only {mark}" in survey.examples
    }
    columns = []
    for survey, kind in zip(surveys, kinds):
        parse: Callable[[str], Any]
        if kind == "number":
            mark = _decimal_mark(survey, marks, delimiter, note)
            sql_type, parse = _number_reader(survey, mark, note)
        elif kind == "date":
            sql_type, parse = _date_reader(survey)
        elif kind == "boolean":
            sql_type, parse = "boolean", lambda cell: BOOLEANS[cell.lower()]
        else:
            sql_type, parse = "text", _normalized
        missing = survey.examples.get("missing")
        if missing and kind == "word":
            note(
                f'column "{survey.name}" is text, so {missing} was kept as text; if it means '
                f"no value, use {missing.as_null}"
            )
        elif missing:
            note(f'column "{survey.name}": read {missing}, and similar cells, as NULL')
        null_cells = frozenset(("", *survey.options.null))
        has_missing_words = missing is not None and kind != "word"
        columns.append(
            CsvColumn(Column(survey.name, sql_type), parse, null_cells, has_missing_words)
        )
    return columns


def _normalized(cell: str) -> str:
    """Compose accents and replace no-break spaces, which would split a category in two."""
    return unicodedata.normalize("NFC", cell).replace("\xa0", " ")


def _question(survey: ColumnSurvey, problem: str, remedy: str) -> MadgpuError:
    return bad_data(
        f'column "{survey.name}" {problem}; {remedy}, or load the column as text with '
        f"{option('text', survey.name)}"
    )


def _kind(survey: ColumnSurvey, note: Note) -> str:
    counts, examples = survey.counts, survey.examples
    filled = counts.total() - counts["missing"]
    if not filled:
        return "word"
    if (
        len(survey.units) == 1
        and survey.units.total() == counts["word"] == filled - counts["number"]
    ):
        raise _question(
            survey,
            f"has numbers with a unit, such as {examples['word']}",
            f"drop the unit with {option('unit', next(iter(survey.units)))}",
        )
    kind = max(("number", "date", "boolean"), key=counts.__getitem__)
    if counts[kind] == filled:
        return "word" if kind == "number" and _holds_codes(survey, note) else kind
    if counts[kind] < filled / 2:
        if len(survey.units) <= FEW_WORDS and survey.units.total() >= filled / 2:
            note(f'column "{survey.name}" is text, because of units such as {examples["word"]}')
        elif counts[kind] and len(survey.words) <= FEW_WORDS:
            note(
                f'column "{survey.name}" is text, although it has {kind}s such as '
                f"{examples[kind]}; if its words mean no value, name them with {option('null')}"
            )
        return "word"
    odd = min(examples[k] for k in ("number", "date", "boolean", "word") if k != kind and counts[k])
    if len(survey.words) > FEW_WORDS and counts[kind] < 0.9 * filled:
        note(f'column "{survey.name}" is text: it has {kind}s, but also values such as {odd}')
        return "word"
    remedy = (
        f"correct it, read it as NULL with {odd.as_null}, "
        f"leave the line out with {option('skip_line', odd.line)}"
    )
    if odd.line < examples[kind].line:
        remedy += f", take the names from it with {option('header_line', odd.line)}"
    raise _question(survey, f"holds {kind}s, except {odd}", remedy)


def _holds_codes(survey: ColumnSurvey, note: Note) -> bool:
    if survey.is_number:
        return False
    as_numbers = option("number", survey.name)
    if code := survey.examples.get("code"):
        note(
            f'column "{survey.name}" is text, to keep codes such as {code} whole; if they are '
            f"quantities, use {as_numbers}"
        )
        return True
    if doubt := survey.codes.doubt():
        raise _question(survey, doubt, f"confirm that they are numbers with {as_numbers}")
    return False


def _decimal_mark(survey: ColumnSurvey, marks_in_file: set[str], delimiter: str, note: Note) -> str:
    examples, given = survey.examples, survey.options.decimal
    if given:
        if clash := examples.get(f"only {_OTHER_MARK[given]}"):
            problem = f"has {clash}, which is not a number with a decimal {_MARK_NAMES[given]}"
            raise _question(survey, problem, f"correct it or {option('decimal')}")
        return given
    proven = [mark for mark in ".," if f"only {mark}" in examples]
    if len(proven) == 2:
        problem = f"mixes decimal marks: {examples['only .']} and {examples['only ,']}"
        raise _question(survey, problem, "make them alike")
    if proven:
        return proven[0]
    doubtful = examples.get("either ,") or examples.get("either .")
    if not doubtful:
        return "."
    # Programs that write decimal commas separate their fields with something else.
    if delimiter == "," and "either ," not in examples and "," not in marks_in_file:
        return "."
    if len(marks_in_file) == 1:
        [mark] = marks_in_file
        if grouped := examples.get(f"either {_OTHER_MARK[mark]}"):
            note(
                f'column "{survey.name}": read {grouped} as thousands, because other columns '
                f"have a decimal {_MARK_NAMES[mark]} ({option('decimal')})"
            )
        return mark
    point, comma = (plain_number(doubtful.cell, mark, survey.options.unit) for mark in ".,")
    raise _question(
        survey,
        f"has {doubtful}, which may mean {point} or {comma}",
        f"choose the first with {option('decimal', '.')} or the second with "
        f"{option('decimal', ',')}",
    )


def _number_reader(survey: ColumnSurvey, mark: str, note: Note) -> tuple[str, Callable[[str], Any]]:
    examples = survey.examples
    if "accounting" in examples:
        note(f'column "{survey.name}": read {examples["accounting"]} as a negative number')
    if _DATE_NAME.search(survey.name) and _DAY_COUNT.fullmatch(examples["number"].cell):
        note(
            f'column "{survey.name}" is loaded as numbers; if {examples["number"]} is a '
            "spreadsheet's count of days, format it as a date there"
        )
    sql_type: str
    convert: Callable[[Any], Any]
    if f"fraction {mark}" in examples:
        is_long = f"long {mark}" in examples
        sql_type, convert = ("numeric", Decimal) if is_long else ("double precision", float)
    elif "huge" in examples:
        sql_type, convert = "numeric", Decimal
    else:
        sql_type, convert = "bigint", int
    if f"formatted {mark}" not in examples:
        return sql_type, convert if mark == "." else lambda cell: convert(cell.replace(",", "."))
    return sql_type, lambda cell: convert(plain_number(cell, mark, survey.options.unit) or cell)


def _date_reader(survey: ColumnSurvey) -> tuple[str, Callable[[str], Any]]:
    examples, given = survey.examples, survey.options.date_order
    earliest = survey.options.earliest_year
    allowed = [given] if given else ORDERS
    possible = [order for order in allowed if f"not {order}" not in examples]
    if not possible:
        latest = max(examples[f"not {order}"] for order in allowed)
        problem = f"has {latest}, which is no date" + (
            f" in the order {given}" if given else ", or not in the order of the others"
        )
        remedy = f"correct it, read it as NULL with {latest.as_null}"
        raise _question(survey, problem, remedy)
    order = possible[0]
    for other in possible[1:]:
        if doubtful := examples.get(f"{order} or {other}"):
            first, second = (
                f"{read_moment(doubtful.cell, o, earliest):%Y-%m-%d}" for o in (order, other)
            )
            raise _question(
                survey,
                f"has {doubtful}, which may mean {first} or {second}",
                "choose with " + " or ".join(option("date_order", each) for each in possible),
            )
    _require_century(survey, order)
    if fine := examples.get("nanoseconds"):
        problem = f"has {fine}, and the database keeps only microseconds"
        raise _question(survey, problem, "round the seconds to six decimals")
    if zoned := examples.get("type timestamptz"):
        if local := examples.get("type timestamp") or examples.get("type date"):
            problem = f"has a time zone in {zoned} but none in {local}"
            raise _question(survey, problem, "make them alike")
        return "timestamptz", lambda cell: read_moment(cell, order, earliest)
    if "type timestamp" in examples:
        return "timestamp", lambda cell: read_moment(cell, order, earliest)
    return "date", lambda cell: (moment := read_moment(cell, order, earliest)) and moment.date()


def _require_century(survey: ColumnSurvey, order: str) -> None:
    """A year of two digits is in doubt if it would lie in the future, or is a year of birth."""
    doubtful = survey.examples.get(f"future {order}")
    if not doubtful and _BIRTH_NAME.search(survey.name):
        doubtful = survey.examples.get(f"past {order}")
    if doubtful and (moment := read_moment(doubtful.cell, order)):
        this_year = date.today().year
        raise _question(
            survey,
            f"has {doubtful}, whose year may be {moment.year - 100} or {moment.year}",
            "give the earliest year that the file can mean, such as "
            f"{option('earliest_year', this_year - 99)} if no date is after {this_year}",
        )
