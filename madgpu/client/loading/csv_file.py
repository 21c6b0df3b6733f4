"""Reads a CSV file twice: first to choose the types from every row, and then to convert."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from chardet import DetectionDict

from madgpu.client.loading.csv_layout import detect_layout
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.csv_rows import TotalsCheck, data_records
from madgpu.client.loading.csv_survey import ColumnSurvey
from madgpu.client.loading.csv_text import ASSUMED_CODE_PAGE, chosen_encoding, read_lines
from madgpu.client.loading.csv_types import decide_columns
from madgpu.client.loading.dataset import (
    Batch,
    Dataset,
    Note,
    bad_data,
    require_columns,
    rows_per_batch,
    unused_name,
)

# Only a column's first batch is examined cell by cell, so keep that one short.
_FIRST_BATCH_ROWS = 100


def read_csv(
    path: Path,
    detected: DetectionDict,
    wanted: Sequence[str] | None,
    options: CsvOptions,
    note: Note,
) -> Dataset:
    encoding = options.encoding or chosen_encoding(path, detected)
    is_assumed = not options.encoding and encoding == ASSUMED_CODE_PAGE
    text = functools.partial(read_lines, path, encoding, note, is_assumed=is_assumed)
    layout = detect_layout(text(), options, note)
    names = _column_names(layout.header, note)
    require_columns([*(wanted or ()), *options.text, *options.number], names)

    def cell_batches() -> Iterator[tuple[Sequence[int], Sequence[Sequence[str]]]]:
        records = data_records(text(), layout, options, note)
        size = _FIRST_BATCH_ROWS
        while batch := list(islice(records, size)):
            yield [record.line for record in batch], list(zip(*(r.cells for r in batch)))
            size = rows_per_batch(len(names))

    surveys = {names.index(name): ColumnSurvey(name, options) for name in wanted or names}
    has_rows = False
    for lines, cells in cell_batches():
        has_rows = True
        for position, survey in surveys.items():
            survey.add(cells[position], lines)
    if not has_rows:
        raise bad_data(f"{path.name} has a header but no rows; check the export that made it")
    surveys = {
        position: survey
        for position, survey in surveys.items()
        if layout.header[position] or survey.counts or survey.is_text
    }
    for position, survey in surveys.items():
        if not layout.header[position] and not options.no_header:
            note(f'column {position + 1} has no name, so it is called "{survey.name}"')
    columns = decide_columns(list(surveys.values()), layout.delimiter, note)

    def batches() -> Iterator[Batch]:
        numbers = ("bigint", "double precision")
        totals = TotalsCheck([n for n, c in enumerate(columns) if c.column.sql_type in numbers])
        for lines, cells in cell_batches():
            batch = [column.values(cells[position]) for position, column in zip(surveys, columns)]
            totals.add(batch, lines[-1])
            yield batch
        if options.totals != "keep":
            totals.finish()

    return Dataset([column.column for column in columns], batches())


def _column_names(header: Sequence[str], note: Note) -> list[str]:
    names: list[str] = []
    written = [unicodedata.normalize("NFC", cell) for cell in header]
    for number, cell in enumerate(written, 1):
        name = cell
        if not cell or cell in names:
            name = unused_name(cell or "column", number, {*written, *names})
        if cell and name != cell:
            note(f'column {number} repeats the name "{cell}", so it is called "{name}"')
        names.append(name)
    return names
