"""What every reader produces and the table writer consumes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.client.spelling import option
from madgpu.common.errors import BAD_DATA, UNDEFINED_COLUMN, MadgpuError, suggestion

# Tells the user of a choice that was made for them.
Note = Callable[[str], None]

# Some rows, as one sequence of values for each column. Arrays are already in binary form.
Batch = Sequence[Sequence[Any]]

VALUES_PER_BATCH = 250_000
# These suffixes reveal that the user gave a file's name instead of a table's.
DATA_SUFFIXES = (".csv", ".tsv", ".gz", ".parquet", ".npz")

# The columns that arrays without names become.
FEATURES_COLUMN = "x"
LABEL_COLUMN = "y"


@dataclass(frozen=True)
class Column:
    name: str
    sql_type: str


@dataclass(frozen=True)
class Dataset:
    columns: Sequence[Column]
    batches: Iterable[Batch]


@dataclass(frozen=True)
class ColumnSource:
    """A whole column in memory, whose slices `convert` turns into the values of a batch."""

    column: Column
    values: Any
    # The number of rows, and then the dimensions of a typical value.
    shape: Sequence[int]
    convert: Callable[[Column, Any], Sequence[Any]]


def rows_per_batch(values_per_row: int) -> int:
    return max(1, VALUES_PER_BATCH // max(1, values_per_row))


def unused_name(stem: str, number: int, taken: Container[str]) -> str:
    """Add the column's number to the stem, or else the next number that gives an unused name."""
    return next(name for n in itertools.count(number) if (name := f"{stem}_{n}") not in taken)


def bad_data(message: str) -> MadgpuError:
    return MadgpuError(message, BAD_DATA)


def no_sql_type(name: str, kind: object) -> MadgpuError:
    return bad_data(
        f'column "{name}" has type {kind}, which has no SQL counterpart; convert it to numbers or '
        f"to text, or load the other columns with {option('columns')}"
    )


def finer_than_microseconds(name: str) -> MadgpuError:
    return bad_data(
        f'column "{name}" has times with nanoseconds, and the database keeps only microseconds; '
        'round them first, as with .dt.floor("us") in pandas, or convert them to integers or text'
    )


def require_columns(wanted: Iterable[str], present: Sequence[str]) -> None:
    for name in wanted:
        if name not in present:
            raise MadgpuError(
                f'the data has no column "{name}"{suggestion(name, present)}', UNDEFINED_COLUMN
            )
