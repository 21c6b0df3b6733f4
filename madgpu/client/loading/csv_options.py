"""The answers that a user can give where a CSV file is ambiguous."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from madgpu.errors import MadgpuError, suggestion

CHOICES = {
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy", "ymd"),
    "totals": ("skip", "keep"),
}
_REPEATABLE = ("skip_line", "null", "unit", "text")


@dataclass(frozen=True)
class CsvOptions:
    """Each is named like its flag, so that one message serves Python and the command line."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    header_line: int | None = None
    no_header: bool = False
    totals: str | None = None
    skip_line: Sequence[int] = ()
    null: Sequence[str] = ()
    unit: Sequence[str] = ()
    text: Sequence[str] = ()
    # The text columns, in lower case, of the table that is being appended to.
    text_in_table: Collection[str] = field(default_factory=frozenset)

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
                flag = "--" + name.replace("_", "-")
                raise MadgpuError(f"{flag} applies only to CSV files; leave it out")

    def _validate(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise MadgpuError(f'the delimiter is {self.delimiter!r}; give one character, or "tab"')
        if self.header_line is not None and self.no_header:
            raise MadgpuError("--header-line and --no-header contradict each other; give one")
        for line in (*self.skip_line, 1 if self.header_line is None else self.header_line):
            if not isinstance(line, int) or line < 1:
                raise MadgpuError(f"{line!r} is not a line number; the first line is 1")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise MadgpuError(
                f'unknown encoding "{self.encoding}"; use a name such as utf-8, cp1252 or cp932'
            ) from None


_DEFAULTS = {
    option.name: option.default for option in fields(CsvOptions) if option.default is not MISSING
}
OPTION_NAMES = tuple(_DEFAULTS)
