"""The first argument of a user's function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from madgpu.worker.workloads.function.column_types import NumericText, typed
from madgpu.worker.workloads.function.fields import Extent
from madgpu.worker.workloads.function.row_store import Group, RowStore

# Without `batch_rows`, a batch ends at whichever of these comes first.
_BATCH_ROWS = 10_000
_BATCH_BYTES = 16 * 2**20


def _copied(table: pa.Table) -> pa.RecordBatch:
    """Each column is a new array. In a slice, a list column's `values` would include other rows."""
    arrays = [pa.concat_arrays(column.chunks) for column in table.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema)


class Batches:
    """The worker's rows, or one group's, as Arrow batches. Each pass gives the same batches."""

    def __init__(
        self, store: RowStore, group: Group, extents: Sequence[Extent], batch_rows: int | None
    ) -> None:
        self._store, self._group, self._extents = store, group, extents
        self._batch_rows = batch_rows

    @property
    def num_rows(self) -> int:
        return sum(stored.rows for stored in self._group.batches)

    @property
    def schema(self) -> pa.Schema:
        return self._typed(self._store.empty_batch()).schema

    def _typed(self, stored: pa.RecordBatch) -> pa.RecordBatch:
        arrays = map(typed, self._store.columns, stored.columns, self._extents)
        return pa.RecordBatch.from_arrays(list(arrays), stored.schema.names)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        size = self._batch_rows or _BATCH_ROWS
        held, rows, held_bytes = [], 0, 0
        for stored in self._store.read(self._group):
            held.append(stored)
            rows, held_bytes = rows + stored.num_rows, held_bytes + stored.get_total_buffer_size()
            if rows >= size or (not self._batch_rows and held_bytes >= _BATCH_BYTES):
                table, whole = pa.Table.from_batches(held), rows // size * size or rows
                for first in range(0, whole, size):
                    yield self._typed(_copied(table.slice(first, size)))
                rest = table.slice(whole)
                held, rows, held_bytes = rest.to_batches(), rest.num_rows, rest.nbytes
        if rows:
            yield self._typed(_copied(pa.Table.from_batches(held)))

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(map(self._typed, self._store.read(self._group)))

    def to_pandas(self) -> pd.DataFrame:
        """Integers beside NULLs stay integers, and every numeric is a Decimal."""
        table = self.to_arrow()
        frame = table.to_pandas()
        for name, column in zip(table.column_names, table.columns):
            if isinstance(column.type, NumericText) or _has_lists_beyond_numpy(column):
                frame[name] = pd.Series(column.to_pylist(), dtype=object)
            elif pa.types.is_integer(column.type) and column.null_count:
                nullable = pd.api.types.pandas_dtype(str(column.type).capitalize())
                frame[name] = nullable.__from_arrow__(column)
        return frame


def _has_lists_beyond_numpy(column: pa.ChunkedArray) -> bool:
    """pandas makes NumPy's arrays of lists, and those have no NULL and no time zone."""
    if not pa.types.is_list(column.type):
        return False
    values = pc.list_flatten(column, recursive=True)
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return bool(values.null_count or not is_number)
