"""Whether the first row of a CSV file's table has column names, or is data like the others."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from madgpu.client.loading.csv_survey import MISSING_WORDS, looks_like_value
from madgpu.client.loading.dataset import bad_data
from madgpu.client.spelling import option

# The cells of each row, starting with the row in question.
Rows = Sequence[Sequence[str]]

_LETTERS = re.compile(r"[^\W\d_]+")
_DIGITS = re.compile(r"\d+")
# Addresses, file names and hashes are not the names of columns.
_UNLIKE_A_NAME = re.compile(
    r"\S+@\S+\.\w+|\w+://\S+|\S+\.(?:jpe?g|png|gif|tiff?|wav|mp[34]|txt|pdf)|[0-9a-f-]{32,}",
    re.IGNORECASE,
)
_WORDS_IN_A_SENTENCE = 4


def has_names_above_values(rows: Rows) -> bool:
    """Whether some column has a word at its top, and mostly numbers, dates or booleans below."""
    return any(
        not _is_absent(name)
        and not looks_like_value(name)
        and 2 * sum(map(looks_like_value, cells)) > len(cells)
        for name, cells in _columns(rows)
    )


def require_names(line: int, rows: Rows) -> None:
    if example := _value_above_values(rows) or _word_like_those_below(rows):
        raise bad_data(
            f'line {line} looks like data rather than column names ("{example[:40]}"); use '
            f"{option('no_header', True)} if it is data, or {option('header_line', line)} if "
            "these are names"
        )


def _columns(rows: Rows) -> list[tuple[str, list[str]]]:
    """Each cell of the first row, with the cells below it that hold something."""
    header, *below = rows
    # Files that were joined repeat their header. With one column, a repeat may be a value.
    if sum(map(bool, header)) > 1:
        below = [row for row in below if row != header]
    return [
        (name, [row[n] for row in below if n < len(row) and not _is_absent(row[n])])
        for n, name in enumerate(header)
    ]


def _is_absent(cell: str) -> bool:
    return not cell or cell.lower() in MISSING_WORDS


def _value_above_values(rows: Rows) -> str | None:
    tops = [
        name
        for name, cell in zip(rows[0], rows[1] if len(rows) > 1 else rows[0])
        if looks_like_value(cell) and not _is_absent(name)
    ]
    return tops[0] if tops and all(map(looks_like_value, tops)) else None


def _word_like_those_below(rows: Rows) -> str | None:
    if has_names_above_values(rows):
        return None
    return next((name for name, cells in _columns(rows) if _belongs_with(name, cells)), None)


def _belongs_with(name: str, cells: Sequence[str]) -> bool:
    if _is_absent(name) or not cells:
        return False
    if name in cells:
        return True
    alike: list[Callable[[str], object]] = [
        looks_like_value,
        _UNLIKE_A_NAME.fullmatch,
        _is_sentence,
        lambda cell: _DIGITS.search(cell) and _pattern(cell) == _pattern(name),
    ]
    return any(test(name) and 2 * sum(bool(test(c)) for c in cells) > len(cells) for test in alike)


def _is_sentence(cell: str) -> bool:
    """A question may well be a name, as in the export of a survey."""
    return len(cell.split()) >= _WORDS_IN_A_SENTENCE and not cell.endswith("?")


def _pattern(cell: str) -> str:
    """AB-12 and CD-345 have the same pattern."""
    return _DIGITS.sub("0", _LETTERS.sub(lambda letters: "a" * min(len(letters[0]), 4), cell))
