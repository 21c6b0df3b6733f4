"""Data that is not yet in the database, as a temporary table for the length of one call."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from psycopg import sql

from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import LABEL_COLUMN, Batch, Column, Dataset, Note
from madgpu.client.loading.load import read
from madgpu.client.loading.table import create_table, temporary_name, with_storable_names
from madgpu.client.names import table_identifier
from madgpu.client.session import Session
from madgpu.errors import MadgpuError

# Tables have no order, so rows that must come back in order carry their position.
ROW_NUMBER = "madgpu_row"


@dataclass(frozen=True)
class Source:
    table: str
    is_temporary: bool


def is_dataframe(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def is_unnamed(data: Any) -> bool:
    """Whether it is an array whose columns have no names."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(data, numpy.ndarray) and not data.dtype.names


def named_for_model(data: Any, features: Sequence[str], label: str | None) -> dict[str, Any]:
    """Give arrays the names of a model's columns."""
    from madgpu.client.loading.in_memory import named_columns

    columns = named_columns(_without_index(data))
    values = data[0] if isinstance(data, tuple) else data
    labels = columns.pop(LABEL_COLUMN) if isinstance(data, tuple) else None
    if is_unnamed(values) and len(features) == 1:
        columns = {features[0]: values}
    elif is_unnamed(values) and values.shape[1:] == (len(features),):
        columns = dict(zip(features, values.T))
    elif is_unnamed(values):
        raise MadgpuError(
            f"the model has {len(features)} features, but the array's shape is {values.shape}; "
            "pass one column a feature, or a DataFrame or a dict that names them"
        )
    if labels is not None and label is not None:
        columns[label] = labels
    return columns


@contextmanager
def as_table(
    session: Session, data: Any, note: Note, *, numbered: bool = False
) -> Iterator[Source]:
    if isinstance(data, str):
        yield Source(data, is_temporary=False)
        return
    dataset = with_storable_names(read(_without_index(data), None, CsvOptions(), note), note)
    with temporary_table(session) as name:
        with session.atomic():
            dataset = _with_row_numbers(dataset) if numbered else dataset
            create_table(session.connection, table_identifier(name), dataset)
        yield Source(name, is_temporary=True)


@contextmanager
def temporary_table(session: Session) -> Iterator[str]:
    """The name for a temporary table, which is dropped afterwards if it was made."""
    name = temporary_name()
    try:
        yield name
    finally:
        # It fails if the table was never made or the connection is lost: no table is left then.
        with suppress(MadgpuError):
            session.query(sql.SQL("DROP TABLE {}").format(table_identifier(name)))


def _without_index(data: Any) -> Any:
    """An index identifies rows; as a column it would be taken for a feature."""
    if isinstance(data, tuple):
        return tuple(map(_without_index, data))
    return data.reset_index(drop=True) if is_dataframe(data) else data


def _with_row_numbers(dataset: Dataset) -> Dataset:
    def batches() -> Iterator[Batch]:
        start = 0
        for batch in dataset.batches:
            yield [range(start, start + len(batch[0])), *batch]
            start += len(batch[0])

    return Dataset([Column(ROW_NUMBER, "bigint"), *dataset.columns], batches())
