"""Arrow tables, Polars frames and any other object that offers its data as an Arrow stream."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import pyarrow as pa

from madgpu.client.loading.dataset import FEATURES_COLUMN, bad_data
from madgpu.client.loading.pandas_index import saved_columns
from madgpu.client.loading.periods import without_periods

# Polars gives Arrow an address for each Python object, and Arrow has no integers of 128 bits.
_ONLY_IN_POLARS = ("Object", "Int128", "UInt128")


def is_arrow(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")


def is_one_column(data: Any) -> bool:
    polars = sys.modules.get("polars")
    return isinstance(data, (pa.Array, pa.ChunkedArray, *([polars.Series] if polars else [])))


def arrow_columns(data: Any) -> list[tuple[str, Any]]:
    """The name and the values of each column."""
    if is_one_column(data):
        return [(getattr(data, "name", "") or FEATURES_COLUMN, data)]
    if is_polars_frame(data):
        return [(series.name, series) for series in data]
    table = whole_table(data)
    saved = saved_columns(table.schema, table.num_rows, table.column)
    columns = [(name, np.arange(r.start, r.stop, r.step)) for name, r in saved.ranges.items()]
    for name, field in saved.fields:
        # Where two fields have one name, the caller refuses the data.
        position = table.schema.names.index(field)
        metadata = table.schema.field(position).metadata
        columns.append((name, without_periods(name, table.column(position), metadata)))
    return columns


def is_polars_frame(data: Any) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(data, polars.DataFrame)


def whole_table(data: Any) -> pa.Table:
    try:
        return data if isinstance(data, pa.Table) else pa.table(data)
    except (pa.ArrowException, OSError) as error:
        raise bad_data(
            f"cannot read the {type(data).__name__} as a table ({error}); pass a dict of columns"
        ) from error


def column_values(values: Any) -> Any:
    """One column as Arrow's own array, or as a list if Arrow has no type for it."""
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return values
    if any(name in str(getattr(values, "dtype", "")) for name in _ONLY_IN_POLARS):
        return values.to_list()
    return pa.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else pa.array(values)
