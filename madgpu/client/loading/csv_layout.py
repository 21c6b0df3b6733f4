"""Finds the table in a CSV file: its delimiter, its header and the lines above it."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import clevercsv

from madgpu.client.loading.csv_header import has_names_above_values, require_names
from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.csv_survey import looks_like_value
from madgpu.client.loading.dataset import Note, bad_data
from madgpu.client.spelling import option

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 300
_SCORED_CHARACTERS = 2**16
_LONGEST_FIELD = 2**28
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_CODE_FENCE = re.compile(r"```\w*\s*")
_NUMBER = re.compile(r"-?[\d.]+(,\d+)?")
_JSON_OR_HTML = re.compile(r'[{\[]\s*$|\{\s*"|\[\s*\{|<!DOCTYPE', re.IGNORECASE)


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: list[str]
    # The first line of the table, which is its header if it has one.
    first_line: int


def read_records(
    lines: Iterable[str],
    delimiter: str,
    options: CsvOptions,
    *,
    start: int = 1,
    strict: bool = True,
) -> Iterator[Record]:
    """The records from a line on, each with the number of the line where it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    skipped = frozenset(options.skip_line)
    kept = ("\n" if n < start or n in skipped else text for n, text in enumerate(lines, 1))
    reader = csv.reader(kept, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            is_fence = len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0])
            yield Record(line, [] if is_fence else list(map(str.strip, cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise bad_data(
            f"the row that starts on line {line} has a stray or unclosed quote ({error}); write a "
            f'quote inside a field as "", or leave the line out with {option("skip_line", line)}'
        ) from error


def detect_layout(lines: Iterable[str], options: CsvOptions, note: Note) -> Layout:
    start = options.header_line or 1
    sample = list(islice(lines, start + _SAMPLE_LINES))
    if sample and not options.header_line and _JSON_OR_HTML.match(sample[0]):
        raise bad_data(
            "line 1 is JSON or the start of a web page, not column names; save the data as CSV or "
            f"Parquet, or use {option('header_line', 1)} if these are names"
        )
    delimiter = options.delimiter
    if sample and (declared := _EXCEL_SEPARATOR.fullmatch(sample[0])):
        delimiter, start = delimiter or declared[1], max(start, 2)
    if delimiter:
        records = _sample_records(sample, delimiter, start, options)
    else:
        numbered = enumerate(sample[start - 1 :], start)
        delimiter = _detect_delimiter([line for n, line in numbered if n not in options.skip_line])
        records = _sample_records(sample, delimiter, start, options)
        _require_one_reading(sample, start, options)
        if _is_column_of_decimal_commas(records, delimiter):
            delimiter = ";"
        elif _may_be_one_column(records, options):
            _require_one_column(
                records, _sample_records(sample, ",", start, options), delimiter, options
            )
            delimiter = ","
        records = _sample_records(sample, delimiter, start, options)
    if not records:
        where = f" from line {start} on" if options.header_line else ""
        raise bad_data(f"the file is empty{where}; check the export that made it")
    if options.no_header:
        return Layout(delimiter, [""] * len(records[0].cells), records[0].line)
    position = 0 if options.header_line else _header_position(records)
    header = records[position]
    if not options.header_line:
        require_names(header.line, [record.cells for record in records[position:]])
    if position:
        note(
            f"took line {header.line} as the header and skipped what is above it "
            f"({option('header_line')})"
        )
    return Layout(delimiter, header.cells, header.line)


def _sample_records(
    sample: Sequence[str], delimiter: str, start: int, options: CsvOptions
) -> list[Record]:
    records = read_records(sample, delimiter, options, start=start, strict=False)
    return [record for record in records if record.filled]


def _table_width(records: Sequence[Record]) -> int:
    """Return the number of fields that accounts for most of the cells."""
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (width * widths[width], width), default=1)


def _detect_delimiter(lines: Sequence[str]) -> str:
    text = "".join(lines)[:_SCORED_CHARACTERS]
    dialect = clevercsv.Detector().detect(text, delimiters=list(_DELIMITERS))
    if dialect is None:
        raise bad_data(
            f"cannot tell what separates the fields; name the character with {option('delimiter')}"
        )
    # A file with one column has no delimiter.
    return dialect.delimiter or ","


def _require_one_reading(sample: Sequence[str], start: int, options: CsvOptions) -> None:
    """Ask if the lines make a regular table in two ways, or only when they are split at spaces."""

    def table(delimiter: str) -> list[Record]:
        return _sample_records(sample, delimiter, start, options)

    widths = {each: {len(record.cells) for record in table(each)} for each in f"{_DELIMITERS} "}
    regular = [each for each, own in widths.items() if len(own) == 1 and own != {1}]
    names = ["tab" if each == "\t" else repr(each) for each in regular if each != " "]
    if len(names) > 1:
        raise bad_data(
            f"the fields may be separated by {' or '.join(names)}; choose with "
            f"{option('delimiter')}"
        )
    is_one_column = all(widths[each] == {1} for each in _DELIMITERS)
    if is_one_column and " " in regular and any(map(looks_like_value, table(" ")[-1].cells)):
        raise bad_data(
            "the fields seem to be separated by spaces; confirm it with "
            f"{option('delimiter', ' ')}, or load one column with {option('delimiter', ',')}"
        )


def _is_column_of_decimal_commas(records: Sequence[Record], delimiter: str) -> bool:
    """Whether a single name stands above numbers such as 1,5."""
    if delimiter != "," or not records or len(records[0].cells) > 1:
        return False
    values = [",".join(record.cells) for record in records[1:]]
    return any("," in value for value in values) and all(map(_NUMBER.fullmatch, values))


def _may_be_one_column(records: Sequence[Record], options: CsvOptions) -> bool:
    """Whether the first line, which has no delimiter, may be the header rather than a title."""
    split = [record for record in records if len(record.cells) > 1]
    if not split or len(records[0].cells) > 1 or records[0].cells[0].startswith("#"):
        return False
    if options.header_line:
        return True
    is_set_apart = split[0].line - records[0].line > records.index(split[0])
    return not is_set_apart and not has_names_above_values([record.cells for record in split])


def _require_one_column(
    records: Sequence[Record], unsplit: Sequence[Record], delimiter: str, options: CsvOptions
) -> None:
    """Ask whether the file has one column, unless a quarter of its rows lack the delimiter."""
    first, *rest = records
    lone = sum(len(record.cells) == 1 for record in rest)
    is_likely = options.header_line or 4 * lone >= len(rest)
    if is_likely and all(len(record.cells) == 1 for record in unsplit):
        return
    split = next(record for record in rest if len(record.cells) > 1)
    text = delimiter + "".join(cell for record in records for cell in record.cells)
    unused = next((each for each in ",;|" if each not in text), "tab")
    raise bad_data(
        f"line {first.line} has one field and line {split.line} has {len(split.cells)}, separated "
        f"by {delimiter!r}; if line {split.line} has the column names, use "
        f"{option('header_line', split.line)}, or load each line as one value with "
        f"{option('delimiter', unused)}"
    )


def _header_position(records: Sequence[Record]) -> int:
    """Find the header below any titles, comments, export details or row of group names."""
    width = _table_width(records)
    if width == 1:
        return 0
    first = 0
    while first < len(records) - 1 and _is_title(records[first], width):
        first += 1
    for position in range(first + 1, len(records) - 1):
        candidate, above = records[position], records[first:position]
        if any(map(looks_like_value, candidate.cells)) or candidate.filled < width - 1:
            if candidate.filled >= width:
                break
            continue
        is_set_apart = candidate.line > above[-1].line + 1
        most = candidate.filled - 1 if is_set_apart else candidate.filled // 2
        if all(record.filled <= most and not _is_indexed_header(record, width) for record in above):
            return position
    return first


def _is_title(record: Record, width: int) -> bool:
    is_comment = record.cells[0].startswith("#") and len(record.cells) != width
    # A line such as "name," is no title. It is the header of one column, with a trailing delimiter.
    return is_comment or (
        record.filled == 1 and bool(record.cells[0]) and (width > 2 or len(record.cells) == 1)
    )


def _is_indexed_header(record: Record, width: int) -> bool:
    """Whether it names every column but the first, as pandas and R write."""
    return not record.cells[0] and record.filled == width - 1
