"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

_TO_ASCII = {
    **{0xFF00 + offset: 0x20 + offset for offset in range(1, 0x5F)},  # full-width forms
    **dict.fromkeys((0x2212, 0x2013), ord("-")),
    **dict.fromkeys((0xA0, 0x202F, 0x2009), ord(" ")),
    0x2019: ord("'"),
}


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{thousands} '])\d{{3}}(?:(?P=group)\d{{3}})*"
    indian = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands == "," else ""
    return re.compile(
        rf"[+-]?(?:(?:\d+|{grouped}{indian})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE | re.ASCII)
_ACCOUNTING_NEGATIVE = re.compile(r"\((\d[\d.,' ]*)\)|(\d[\d.,' ]*)-")
_WITH_UNIT = re.compile(
    r"[-(]?(?P<before>[A-Z]{0,2}[$€£¥₹]|[A-Z]{3} ) ?-?\d[\d.,' ]*\)?"
    r"|-?\d[\d.,' ]*?\s?(?P<after>[%‰$€£¥₹]|°[CF]?|[^\W\d_][^\s\d]{0,7})"
)


def plain_number(cell: str, decimal: str, units: Sequence[str]) -> str | None:
    """The cell as Python writes numbers, or None if it is no number with this decimal mark."""
    for unit in units:
        if unit in cell and unit_of(cell) == unit:
            cell = re.sub(rf"\s?{re.escape(unit)}\s?", "", cell, count=1)
    cell = cell.translate(_TO_ASCII)
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(cell):
        cell = "-" + (negative[1] or negative[2])
    if not _NUMBER[decimal].fullmatch(cell):
        return cell if _INFINITY.fullmatch(cell) else None
    plain = cell.translate(_TO_PLAIN[decimal])
    # 1e999 is more likely a code than an infinity.
    return plain if math.isfinite(float(plain)) else None


def is_accounting_negative(cell: str) -> bool:
    return cell.endswith((")", "-"))


def unit_of(cell: str) -> str | None:
    """The currency or unit beside a number, as in $12 or 3.5 kg."""
    match = _WITH_UNIT.fullmatch(cell.replace("\xa0", " ").replace("\u202f", " "))
    return (match["before"] or match["after"]).strip() if match else None
