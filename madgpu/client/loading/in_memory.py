"""DataFrames, Arrow data, NumPy arrays and plain Python collections."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from madgpu.client.loading import arrow_streams
from madgpu.client.loading.arrow import arrow_source
from madgpu.client.loading.dataset import (
    FEATURES_COLUMN,
    LABEL_COLUMN,
    Batch,
    ColumnSource,
    Dataset,
    bad_data,
    no_sql_type,
    require_columns,
    rows_per_batch,
)
from madgpu.client.loading.numpy_arrays import common_length, numpy_column, numpy_values
from madgpu.client.loading.pandas_index import index_columns
from madgpu.client.loading.python_columns import python_source


def named_columns(data: Any) -> dict[str, Any]:
    """Any accepted form of data, as values by column name."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.Series):
        data = data.to_frame(FEATURES_COLUMN if data.name is None else data.name)
    if pandas and isinstance(data, pandas.DataFrame):
        return _unique([*index_columns(data), *data.items()])
    if arrow_streams.is_arrow(data):
        return _unique(arrow_streams.arrow_columns(data))
    if isinstance(data, Mapping):
        return _unique(list(data.items()))
    if isinstance(data, tuple) and len(data) == 2:
        return pair_columns(data[0], data[1], LABEL_COLUMN)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return {name: data[name] for name in data.dtype.names}
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return _unique([(name, [row.get(name) for row in data]) for name in names])
    if isinstance(data, (np.ndarray, list)):
        return {FEATURES_COLUMN: data}
    if type(data).__name__ == "LazyFrame":
        raise bad_data("cannot load a LazyFrame, which has no rows yet; call its collect() first")
    raise bad_data(
        f"cannot load a {type(data).__name__}; pass a DataFrame of pandas or Polars, an Arrow "
        "table or stream, a NumPy array, an (x, y) pair, a dict of columns or a list of dicts"
    )


def pair_columns(features: Any, labels: Any, label: str) -> dict[str, Any]:
    shape: tuple[int, ...] = getattr(labels, "shape", ())
    if len(shape) > 1 and hasattr(labels, "columns") and shape[1] == 1:
        *_, labels = named_columns(labels).values()
    elif len(shape) > 1:
        labels = np.ravel(labels) if shape[1:] == (1,) else np.asanyarray(labels)
    return _unique([*named_columns(features).items(), (label, labels)])


def read_in_memory(data: Any, wanted: Sequence[str] | None = None) -> Dataset:
    columns = named_columns(data)
    require_columns(wanted or (), list(columns))
    sources = [_source(name, columns[name]) for name in wanted or columns]
    rows = common_length({source.column.name: source.shape for source in sources})
    size = rows_per_batch(sum(math.prod(source.shape[1:]) for source in sources))

    def batches() -> Iterator[Batch]:
        for start in range(0, rows, size):
            yield [s.convert(s.column, s.values[start : start + size]) for s in sources]

    return Dataset([source.column for source in sources], batches())


def _unique(columns: Sequence[tuple[object, Any]]) -> dict[str, Any]:
    for name, count in Counter(str(name) for name, _ in columns).items():
        if count > 1:
            raise bad_data(f'the data has {count} columns named "{name}"; rename all but one')
    return {str(name): values for name, values in columns}


def _source(name: str, values: Any) -> ColumnSource:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(
        values, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    ):
        return _pandas_source(name, values)
    if arrow_streams.is_arrow(values):
        values = arrow_streams.column_values(values)
        if not isinstance(values, list):
            return arrow_source(name, values)
    if isinstance(values, np.ndarray):
        is_masked_matrix = values.ndim > 1 and np.ma.is_masked(values)
        if not is_masked_matrix and (values.dtype != object or values.ndim != 1):
            column = numpy_column(name, values.dtype, values.shape)
            return ColumnSource(column, values, values.shape, numpy_values)
        if is_masked_matrix:
            values = values.tolist()
    if isinstance(values, (Mapping, Set)):
        raise bad_data(
            f'column "{name}" is a {type(values).__name__}; give a list with a value for each row'
        )
    if isinstance(values, (str, bytes)) or not hasattr(values, "__len__"):
        raise bad_data(f'column "{name}" is the single value {values!r}; give a value for each row')
    return python_source(name, list(values), nan_is_null=False)


def _pandas_source(name: str, values: Any) -> ColumnSource:
    kind = values.dtype.categories.dtype if values.dtype.name == "category" else values.dtype
    if kind.name == "object" or (kind is not values.dtype and kind.name.startswith("period")):
        return python_source(name, list(values), nan_is_null=True)
    try:
        return arrow_source(name, pa.array(values, from_pandas=True))
    except (pa.ArrowException, TypeError) as error:
        raise no_sql_type(name, values.dtype) from error
