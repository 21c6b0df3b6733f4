"""Yields the data rows of a CSV file, without repeated headers, totals and footnotes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from madgpu.client.loading.csv_layout import Layout, Record, read_records
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import Note, bad_data
from madgpu.client.spelling import option

_TOTAL_LABEL = re.compile(
    r"((grand|sub)[ -]?)?total(s|e|es|t| général| general)?:?"
    r"|(sum|summe|gesamt|totaal|итого|合計|合计):?",
    re.IGNORECASE,
)
_NO_UNIT = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "n.a.", "?", ".")


def data_records(
    lines: Iterable[str], layout: Layout, options: CsvOptions, note: Note
) -> Iterator[Record]:
    records = read_records(lines, layout.delimiter, options, start=layout.first_line)
    width = len(layout.header)
    # A delimiter at the end of the header, or of every row, adds a field that holds nothing.
    named = max((n for n, name in enumerate(layout.header, 1) if name), default=width)
    fields_per_row = None
    # In a single column whose header is confirmed, a cell like the header is one of its values.
    skips_repeats = not options.no_header and not (options.header_line and named == 1)
    for record in _without_footnotes(records, named, note):
        line, cells = record
        if not options.no_header and line == layout.first_line:
            continue
        if skips_repeats and cells == layout.header:
            note("skipped lines that repeat the header")
            continue
        if options.totals != "keep" and _TOTAL_LABEL.fullmatch(next(filter(None, cells))):
            if options.totals == "skip":
                continue
            raise bad_data(
                f"line {line} looks like a row of totals; leave such rows out with "
                f"{option('totals', 'skip')}, or load them as data with {option('totals', 'keep')}"
            )
        if fields_per_row is None and named > 1:
            _refuse_row_of_units(record, options)
        fields_per_row = fields_per_row or len(cells)
        if len(cells) != width:
            if not named <= len(cells) <= max(width, fields_per_row) or any(cells[width:]):
                raise bad_data(
                    f"line {line} has {len(cells)} fields but line {layout.first_line} has "
                    f"{width}; put quotes around values that contain {layout.delimiter!r}, add "
                    f"the missing fields, or leave the line out with {option('skip_line', line)}"
                )
            record = Record(line, (cells + [""] * width)[:width])
        yield record


def _refuse_row_of_units(first: Record, options: CsvOptions) -> None:
    """Ask about a first row of dashes or the like, which may be units and not missing values."""
    filled = [cell for cell in first.cells if cell]
    if all(cell.lower() in _NO_UNIT for cell in filled) and filled[0] not in options.null:
        raise bad_data(
            f'line {first.line} has nothing but "{filled[0]}" below the header, like a row of '
            f"units; leave it out with {option('skip_line', first.line)}, or load it as a row of "
            f"NULLs with {option('null', filled[0])}"
        )


def _without_footnotes(records: Iterable[Record], width: int, note: Note) -> Iterator[Record]:
    """Drop empty rows, and lone cells that an empty row sets apart at the end of the file."""
    held: list[Record] = []
    follows_gap = has_begun = False
    for record in records:
        if not any(record.cells):
            follows_gap = has_begun
        elif follows_gap and width > 1 and record.cells[0] and record.filled == 1:
            held.append(record)
        else:
            yield from held
            yield record
            held, follows_gap, has_begun = [], False, True
    if held:
        note(f"skipped the text below the table, from line {held[0].line} on")


class TotalsCheck:
    """Notices a last row that sums the others, whatever its label says."""

    def __init__(self, number_columns: Sequence[int]) -> None:
        self.sums = dict.fromkeys(number_columns, 0.0)
        self.rows = 0
        self.last_row: Sequence[Any] = ()
        self.last_line = 0

    def add(self, batch: Sequence[Sequence[Any]], last_line: int) -> None:
        for position in self.sums:
            self.sums[position] += sum(filter(None, batch[position]))
        self.rows += len(batch[0])
        self.last_row = [values[-1] for values in batch]
        self.last_line = last_line

    def finish(self) -> None:
        # In a short table, or in one column of a complete row, a match may well be chance.
        if self.rows < 4:
            return
        matches = [
            math.isfinite(total) and math.isclose(2 * self.last_row[position], total, rel_tol=1e-6)
            for position, total in self.sums.items()
            if self.last_row[position]
        ]
        if matches and all(matches) and (len(matches) > 1 or None in self.last_row):
            raise bad_data(
                f"the numbers on line {self.last_line} are the sums of those above; leave it out "
                f"with {option('skip_line', self.last_line)}, or load it as data with "
                f"{option('totals', 'keep')}"
            )
