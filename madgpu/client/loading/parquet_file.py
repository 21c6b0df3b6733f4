"""Parquet files, read a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
from madgpu.client.loading.pandas_index import SAVED_LEVEL, SavedColumns, saved_columns
from madgpu.client.loading.periods import without_periods
from madgpu.common.errors import MadgpuError


def read_parquet(path: Path, wanted: Sequence[str] | None, *, restore_index: bool) -> Dataset:
    with _opened(path) as file:
        schema = file.schema_arrow
        if any(schema.names.count(name) > 1 for name in wanted or schema.names):
            raise bad_data(f"{path.name} has two columns of one name; rename one")
        if restore_index:
            saved = saved_columns(schema, file.metadata.num_rows, lambda f: file.read([f])[0])
        else:
            saved = SavedColumns({}, [(n, n) for n in schema.names if not SAVED_LEVEL.fullmatch(n)])
    fields = dict(saved.fields)
    require_columns(wanted or (), [*saved.ranges, *fields, *schema.names])
    columns = []
    for name in wanted or [*saved.ranges, *fields]:
        if name in saved.ranges:
            columns.append(Column(name, "bigint"))
        else:
            field = schema.field(fields.setdefault(name, name))
            empty = without_periods(name, pa.nulls(0, field.type), field.metadata)
            columns.append(arrow_column(name, empty.type))
    return Dataset(columns, _batches(path, columns, fields, saved.ranges))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Read as nanoseconds, Spark's times after the year 2262 would wrap around.
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from error


def _batches(
    path: Path, columns: Sequence[Column], fields: Mapping[str, str], ranges: Mapping[str, range]
) -> Iterator[Batch]:
    def values(column: Column, batch: pa.RecordBatch, start: int) -> Sequence[Any]:
        if column.name in ranges:
            return ranges[column.name][start : start + batch.num_rows]
        field = batch.schema.field(fields[column.name])
        return arrow_values(column, without_periods(column.name, batch[field.name], field.metadata))

    with _opened(path) as file:
        size, start = rows_per_batch(_values_per_row(file.metadata)), 0
        read = [fields[column.name] for column in columns if column.name not in ranges]
        for batch in file.iter_batches(size, columns=read):
            yield [values(column, batch, start) for column in columns]
            start += batch.num_rows


def _values_per_row(metadata: pq.FileMetaData) -> int:
    if not metadata.num_row_groups:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(values // max(1, group.num_rows))


def _damaged(path: Path, error: Exception) -> MadgpuError:
    return bad_data(f"{path.name} is not a whole Parquet file ({error}); copy or export it again")
