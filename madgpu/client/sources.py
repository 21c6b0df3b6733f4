"""Puts data from memory or from a file into a temporary table, for the length of one call."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from psycopg import sql

from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import DATA_SUFFIXES, Batch, Column, Dataset, Note
from madgpu.client.loading.load import read
from madgpu.client.loading.table import create_table, temporary_name, with_storable_names
from madgpu.client.names import table_identifier
from madgpu.client.session import Session
from madgpu.common.errors import UNDEFINED_TABLE, MadgpuError

# Tables have no order, so rows that must come back in order carry their position.
ROW_NUMBER = "madgpu_row"


@dataclass(frozen=True)
class Source:
    table: str
    is_temporary: bool


def names(tables: Mapping[str, Source]) -> dict[str, str]:
    """The arguments of a SQL function that name these tables."""
    return {argument: source.table for argument, source in tables.items()}


def is_dataframe(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def lacks_names(data: Any) -> bool:
    """Whether it is an (x, y) pair, a plain array or a list of rows of values."""
    if isinstance(data, list):
        return bool(data) and not isinstance(data[0], Mapping)
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and isinstance(data, numpy.ndarray) and not data.dtype.names
    return is_array or (isinstance(data, tuple) and len(data) == 2)


def with_label_named(data: Any, label: str) -> Any:
    """Turn an (x, y) pair into columns, and name y after the label. Leave other data as it is."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return data
    from madgpu.client.loading.in_memory import pair_columns

    return pair_columns(without_index(data[0]), data[1], label)


def named_for_model(data: Any, features: Sequence[str], label: str) -> Any:
    """Name the columns of unnamed data after a model's features and label."""
    if isinstance(data, tuple):
        values, labels = data
        named = named_for_model(values, features, label) if lacks_names(values) else values
        return with_label_named((named, labels), label)
    if len(features) == 1:
        return {features[0]: data}
    if not all(hasattr(row, "__len__") and len(row) == len(features) for row in data):
        raise MadgpuError(
            f"the model has {len(features)} features, so each row needs {len(features)} values; "
            "or pass a DataFrame or a dict that names them"
        )
    if isinstance(data, list):
        return dict(zip(features, map(list, zip(*data))))
    return dict(zip(features, data.swapaxes(0, 1)))


@contextmanager
def as_table(
    session: Session, data: Any, note: Note, *, numbered: bool = False, repeatable: bool = False
) -> Iterator[Source]:
    """Behind a pooler the table lasts for one transaction, which the caller must hold."""
    if isinstance(data, str):
        if data.lower().endswith(DATA_SUFFIXES) and os.path.isfile(data):
            raise MadgpuError(f"a str names a table; for the file, pass Path({data!r})")
        yield Source(data, is_temporary=False)
        return
    dataset = read(without_index(data), None, CsvOptions(), note, restore_index=False)
    dataset = with_storable_names(dataset, note)
    with temporary_table(session) as name:
        with session.loading():
            dataset = _with_row_numbers(dataset) if numbered else dataset
            create_table(session.connection, table_identifier(name), dataset, repeatable=repeatable)
        try:
            yield Source(name, is_temporary=True)
        except MadgpuError as error:
            # The temporary table's name would mean nothing to the user.
            mention = rf'("?pg_temp\w*"?\.)?"?{name.partition(".")[2]}"?'
            error.args = (re.sub(mention, "the data", str(error)),)
            raise


def with_model_names(session: Session, model: str, data: Any) -> Any:
    """If the data has no column names, give it those of the stored model."""
    data = rereadable(data)
    if not lacks_names(data):
        return data
    stored = session.stored_model(model)
    if stored is None or not stored["features"]:
        raise MadgpuError(f"there is no readable model {model}; see models()", UNDEFINED_TABLE)
    return named_for_model(data, stored["features"], stored["label"])


@contextmanager
def scoring_table(
    session: Session, model: str, data: Any, note: Note, *, numbered: bool = False
) -> Iterator[Source]:
    """Provide the data as a table that the model can read, within one transaction."""
    data = with_model_names(session, model, data)
    with session.atomic(), as_table(session, data, note, numbered=numbered) as table:
        yield table


@contextmanager
def temporary_table(session: Session) -> Iterator[str]:
    """The name for a temporary table, which is dropped afterwards if it was made."""
    name = temporary_name()
    try:
        yield name
    finally:
        # DROP fails if the table was never made or the connection is lost. No table remains then.
        with suppress(MadgpuError):
            session.query(sql.SQL("DROP TABLE {}").format(table_identifier(name)))


def without_index(data: Any) -> Any:
    """Drop a pandas index, which would otherwise become a column and be taken for a feature."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, (pandas.DataFrame, pandas.Series)):
        return data.reset_index(drop=True)
    if not _is_arrow_table(data):
        return data
    from madgpu.client.loading.arrow_streams import whole_table
    from madgpu.client.loading.pandas_index import SAVED_LEVEL

    table = whole_table(data).replace_schema_metadata(None)
    return table.drop_columns(list(filter(SAVED_LEVEL.fullmatch, table.column_names)))


def rereadable(data: Any) -> Any:
    """Read an Arrow stream into a table, because a stream can be read only once."""
    if isinstance(data, tuple):
        return tuple(map(rereadable, data))
    return without_index(data) if _is_arrow_table(data) else data


def _is_arrow_table(data: Any) -> bool:
    """Whether it offers a table as Arrow data, and does not come from pandas or Polars."""
    if not hasattr(data, "__arrow_c_stream__"):
        return False
    from madgpu.client.loading.arrow_streams import is_one_column, is_polars_frame

    pandas = sys.modules.get("pandas")
    is_pandas = pandas is not None and isinstance(data, (pandas.DataFrame, pandas.Series))
    return not (is_pandas or is_polars_frame(data) or is_one_column(data))


def _with_row_numbers(dataset: Dataset) -> Dataset:
    def batches() -> Iterator[Batch]:
        start = 0
        for batch in dataset.batches:
            yield [range(start, start + len(batch[0])), *batch]
            start += len(batch[0])

    return Dataset([Column(ROW_NUMBER, "bigint"), *dataset.columns], batches())
