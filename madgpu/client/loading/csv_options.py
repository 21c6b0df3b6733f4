"""The answers that a user can give where a CSV file is ambiguous."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from madgpu.client.spelling import option
from madgpu.common.errors import MadgpuError, suggestion

CHOICES = {
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy", "ymd"),
    "totals": ("skip", "keep"),
}
_REPEATABLE = ("skip_line", "null", "unit", "text", "number")


@dataclass(frozen=True)
class CsvOptions:
    """Each is a keyword of `load`, and a flag of the same name on the command line."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    earliest_year: int | None = None
    header_line: int | None = None
    no_header: bool = False
    totals: str | None = None
    skip_line: Sequence[int] = ()
    null: Sequence[str] = ()
    unit: Sequence[str] = ()
    text: Sequence[str] = ()
    number: Sequence[str] = ()
    # The text and the number columns, in lower case, of the table that is being appended to.
    text_in_table: Collection[str] = field(default_factory=frozenset)
    numbers_in_table: Collection[str] = field(default_factory=frozenset)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> CsvOptions:
        given = {name: value for name, value in keywords.items() if value is not None}
        for name, value in given.items():
            if name not in _DEFAULTS:
                raise MadgpuError(f'unknown option "{name}"{suggestion(name, _DEFAULTS)}')
            if name in CHOICES and value not in CHOICES[name]:
                raise MadgpuError(f"{name} is {value!r}; use one of {CHOICES[name]}")
            if name in _REPEATABLE:
                given[name] = (value,) if isinstance(value, (str, int, float)) else tuple(value)
        given["null"] = tuple(map(str, given.get("null", ())))
        if given.get("delimiter") in ("tab", r"\t"):
            given["delimiter"] = "\t"
        options = cls(**given)
        options._validate()
        return options

    def require_unused(self) -> None:
        for name, default in _DEFAULTS.items():
            if getattr(self, name) != default:
                raise MadgpuError(f"{option(name)} applies only to CSV files; leave it out")

    def _validate(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise MadgpuError(f'the delimiter is {self.delimiter!r}; give one character, or "tab"')
        if self.header_line is not None and self.no_header:
            raise MadgpuError(
                f"{option('header_line')} and {option('no_header', True)} contradict each other; "
                "give one"
            )
        for name in set(self.text) & set(self.number):
            raise MadgpuError(
                f"{option('text', name)} and {option('number', name)} contradict each other; "
                "give one"
            )
        year = self.earliest_year
        if year is not None and not (isinstance(year, int) and 1000 <= year <= 9900):
            raise MadgpuError(f"the earliest year is {year!r}; give one with four digits")
        for line in (*self.skip_line, 1 if self.header_line is None else self.header_line):
            if not isinstance(line, int) or line < 1:
                raise MadgpuError(f"{line!r} is not a line number; the first line is 1")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise MadgpuError(
                f'unknown encoding "{self.encoding}"; use a name such as utf-8, cp1252 or cp932'
            ) from None


_DEFAULTS = {each.name: each.default for each in fields(CsvOptions) if each.default is not MISSING}
OPTION_NAMES = tuple(_DEFAULTS)
