"""Parquet files, read a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from madgpu.client.loading.arrow import arrow_column, arrow_values
from madgpu.client.loading.dataset import (
    Batch,
    Column,
    Dataset,
    bad_data,
    require_columns,
    rows_per_batch,
)
from madgpu.errors import MadgpuError

# What pandas calls an index that has no name. As a column it would become a feature.
_UNNAMED_INDEX = "__index_level_"


def read_parquet(path: Path, wanted: Sequence[str] | None) -> Dataset:
    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from error
    require_columns(wanted or (), schema.names)
    names = wanted or [name for name in schema.names if not name.startswith(_UNNAMED_INDEX)]
    if any(schema.names.count(name) > 1 for name in names):
        raise bad_data(f"{path.name} has two columns of one name; rename one")
    columns = [arrow_column(name, schema.field(name).type) for name in names]
    return Dataset(columns, _batches(path, columns))


def _batches(path: Path, columns: Sequence[Column]) -> Iterator[Batch]:
    try:
        with pq.ParquetFile(path) as file:
            size = rows_per_batch(_values_per_row(file.metadata))
            for batch in file.iter_batches(size, columns=[column.name for column in columns]):
                yield [arrow_values(column, batch.column(column.name)) for column in columns]
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from error


def _values_per_row(metadata: pq.FileMetaData) -> int:
    if not metadata.num_row_groups:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(values // max(1, group.num_rows))


def _damaged(path: Path, error: Exception) -> MadgpuError:
    return bad_data(f"{path.name} is not a whole Parquet file ({error}); copy or export it again")
