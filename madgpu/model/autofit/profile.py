"""What a column's or a JSON key's values are like, over the whole source."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from madgpu.model.encoders import reading

# The usual ways to write that there is no value.
_NO_VALUE = re.compile(
    r"[-?.*_/ ]*|\\N|#?n/?a|n\.a\.|nan|nat|[-+]?inf(inity)?|<na>|\(?(null|none|blank|missing)\)?"
    r"|nil|unknown|undefined|tbd|not (available|applicable|known)|0000-00-00( 00:00:00)?",
    re.IGNORECASE,
)
_MOST_PLACEHOLDERS = 3


def is_blank(text: str) -> bool:
    return not text.strip(reading.BLANKS)


def means_no_value(text: str) -> bool:
    return bool(_NO_VALUE.fullmatch(text.strip(reading.BLANKS)))


@dataclass
class Profile:
    rows: int
    # The number of rows that have a value.
    filled: int
    # For a column of single numbers: their range, and whether all are whole numbers.
    low: float | None = None
    high: float | None = None
    whole: bool = False
    # The fields below are known only if the values were counted.
    distinct: int = 0
    # The number of rows whose value another row has too.
    shared: int = 0
    # A sample of the values as text, each with its number of rows in the whole source. It has every
    # value with `step` rows or more. A rarer value is included with a chance in proportion to its
    # rows.
    sample: dict[str, int] = field(default_factory=dict)
    step: float = 1

    def rows_like(self, texts: Iterable[str]) -> float:
        """Estimates how many rows of the source these values of the sample stand for."""
        return sum(max(self.sample[text], self.step) for text in texts)

    def values_like(self, texts: Iterable[str]) -> float:
        """Estimates how many distinct values of the source these values of the sample stand for."""
        return sum(max(1, self.step / self.sample[text]) for text in texts)

    def matching(self, pattern: str) -> list[str]:
        matches = re.compile(pattern).fullmatch
        return [text for text in self.sample if matches(text.strip(reading.BLANKS))]

    @functools.cached_property
    def numbers(self) -> dict[str, float]:
        """The values of the sample that are numbers."""
        return {text: float(text) for text in self.matching(reading.NUMBER)}

    @property
    def notable_rows(self) -> int:
        """The fewest rows from which anything can be learnt. Fewer may be an accident."""
        return min(10, max(3, math.ceil(self.rows / 20)))

    @functools.cached_property
    def placeholders(self) -> list[str]:
        """The few frequent values, such as "none" or 0, that may stand among unique ones."""
        frequent = [text for text, rows in self.sample.items() if rows >= self.notable_rows]
        return frequent if len(frequent) <= _MOST_PLACEHOLDERS else []

    def rewritten(self, rewrite: Callable[[str], str]) -> Profile:
        sample: Counter[str] = Counter()
        for text, rows in self.sample.items():
            sample[rewrite(text)] += rows
        return replace(self, sample=dict(sample))

    def without(self, texts: Iterable[str]) -> Profile:
        """Returns the profile as it would be if these values of the sample were NULL."""
        gone = {text: self.sample[text] for text in texts}
        return replace(
            self,
            filled=self.filled - sum(gone.values()),
            distinct=self.distinct - len(gone),
            shared=self.shared - sum(rows for rows in gone.values() if rows > 1),
            sample={text: rows for text, rows in self.sample.items() if text not in gone},
        )
