"""DataFrames, Arrow tables, NumPy arrays and plain Python collections."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from madgpu.client.loading.arrow import arrow_column, arrow_values
from madgpu.client.loading.binary_arrays import element_type, encode_arrays
from madgpu.client.loading.dataset import (
    FEATURES_COLUMN,
    LABEL_COLUMN,
    Batch,
    Column,
    Dataset,
    bad_data,
    require_columns,
    rows_per_batch,
)
from madgpu.client.loading.numpy_arrays import common_length, numpy_column, numpy_values


@dataclass(frozen=True)
class _Source:
    column: Column
    values: Any
    shape: Sequence[int]
    convert: Callable[[Column, Any], Sequence[Any]]


def named_columns(data: Any) -> dict[str, Any]:
    """Any accepted form of data, as values by column name."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.Series):
        data = data.to_frame(FEATURES_COLUMN if data.name is None else data.name)
    if pandas and isinstance(data, pandas.DataFrame):
        index = [name for name in data.index.names if name is not None and name not in data]
        return _unique([*((n, data.index.get_level_values(n)) for n in index), *data.items()])
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        return _unique(list(zip(data.schema.names, data.columns)))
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
    raise bad_data(
        f"cannot load a {type(data).__name__}; pass a DataFrame, an Arrow table, a NumPy array, "
        "an (x, y) pair, a dict of columns or a list of dicts"
    )


def pair_columns(features: Any, labels: Any, label: str) -> dict[str, Any]:
    if getattr(labels, "ndim", 1) > 1:
        labels = np.ravel(labels) if labels.shape[1:] == (1,) else np.asarray(labels)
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


def _source(name: str, values: Any) -> _Source:
    if isinstance(values, np.ndarray) and (values.dtype != object or values.ndim != 1):
        column = numpy_column(name, values.dtype, values.shape)
        return _Source(column, values, values.shape, numpy_values)
    if isinstance(values, (str, bytes)) or not hasattr(values, "__len__"):
        raise bad_data(f'column "{name}" is the single value {values!r}; give one value a row')
    first = next((value for value in values if not _is_missing(value)), None)
    if isinstance(first, np.ndarray) and first.ndim > 1:
        return _array_cells(name, list(values))
    try:
        is_arrow = isinstance(values, (pa.Array, pa.ChunkedArray))
        converted = values if is_arrow else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise bad_data(
            f'column "{name}" has no single SQL type ({error}); convert it to numbers or to text'
        ) from error
    shape = (len(converted), len(first) if isinstance(first, (list, np.ndarray)) else 1)
    return _Source(arrow_column(name, converted.type), converted, shape, arrow_values)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _array_cells(name: str, cells: Sequence[Any]) -> _Source:
    """A column of matrices or images, which Arrow does not convert."""
    arrays = [None if _is_missing(cell) else np.asarray(cell) for cell in cells]
    present = [array for array in arrays if array is not None]
    element = element_type(name, np.result_type(*{array.dtype for array in present}))

    def convert(_column: Column, rows: Sequence[Any]) -> Sequence[Any]:
        return [None if row is None else encode_arrays(name, row[None], element)[0] for row in rows]

    return _Source(Column(name, element + "[]"), arrays, (len(cells), present[0].size), convert)
