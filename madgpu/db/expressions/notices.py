"""Notices about the rows that were scored, in the same words that predict uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from madgpu.db.expressions.outputs import Output
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.scorer.row_format import CUT, UNREADABLE, Status

_UNANSWERED: dict[int, str] = {
    Status.INCOMPLETE: "a NULL, NaN or infinite feature, and no prediction",
    Status.BAD_ID: "no prediction, because an id is outside its embedding",
    Status.NOT_FINITE: "no prediction, because the model's output is not finite; look for "
    "features far outside the training rows' range",
}
_DECODING = {
    UNREADABLE: "an unreadable picture or a misshapen array, which counts as NULL",
    CUT: "a text or an array that is longer than the model takes, and is cut",
}

# An oddity is a feature whose value is unlike those in training, together with the function of
# `changes` that decides whether to report it.
Oddity = tuple[Encoder, Callable[[Encoder, int, int], "str | None"]]


class Scored(NamedTuple):
    status: int
    # This is empty if the row got no prediction.
    outputs: list[Output]
    oddities: list[Oddity]
    # The bits CUT and UNREADABLE, if a value of the row was cut or could not be read.
    decoding: int = 0

    def faults(self) -> Iterator[str]:
        """Yields the row's problems that are reported even if only one row has them."""
        if self.status in _UNANSWERED:
            yield _UNANSWERED[self.status]
        yield from (text for bit, text in _DECODING.items() if bit & self.decoding)


class NoticeCounter:
    """Counts the problems in the rows that one model scores in one statement.

    It cannot know which row is the last, so it gives each notice as soon as that is justified.
    """

    def __init__(self) -> None:
        self._rows = 0
        self._counts: Counter[Hashable] = Counter()
        self._reported: set[Hashable] = set()

    def add(self, row: Scored) -> list[str]:
        """Counts a row, and returns the notices that are due now. Each is given only once."""
        self._rows += 1
        notices = []
        for fault in row.faults() if row.decoding or not row.outputs else ():
            if fault not in self._reported:
                self._reported.add(fault)
                notices.append(f"a row has {fault}")
        for feature, rule in row.oddities:
            if (subject := (feature.name, rule)) in self._reported:
                continue
            self._counts[subject] = count = self._counts[subject] + 1
            if what := rule(feature, count, changes.rows_to_judge_by(self._rows)):
                self._reported.add(subject)
                several = f"{count} of the first {self._rows} rows have"
                notices.append(f"{several if count > 1 else 'a row has'} {what}")
        return notices


def of_all(rows: list[Scored]) -> Iterator[str]:
    """Yields the notices for a complete list of rows, with their exact counts."""
    for fault, count in Counter(fault for row in rows for fault in row.faults()).items():
        yield f"{count} rows have {fault}"
    features = {feature.name: feature for row in rows for feature, _ in row.oddities}
    counts = Counter((feature.name, rule) for row in rows for feature, rule in row.oddities)
    for (name, rule), count in counts.items():
        if what := rule(features[name], count, len(rows)):
            yield f"{count} rows of the data have {what}"
