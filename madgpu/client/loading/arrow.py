"""Arrow values as SQL values: the common path of Parquet files, DataFrames and NumPy vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from psycopg import postgres
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import Format

from madgpu.client.loading.binary_arrays import encode_arrays
from madgpu.client.loading.dataset import Column, bad_data

# By Arrow's name for a type, without its parameters.
_SQL_TYPES = {
    arrow_type: sql_type
    for sql_type, arrow_types in {
        "boolean": "bool",
        "smallint": "int8 uint8 int16",
        "integer": "uint16 int32",
        "bigint": "uint32 int64",
        "real": "halffloat float",
        "double precision": "double",
        "numeric": "uint64 decimal32 decimal64 decimal128 decimal256",
        "text": "null string large_string string_view",
        "bytea": "binary large_binary binary_view fixed_size_binary",
        "date": "date32 date64",
        "time": "time32 time64",
        "timestamp": "timestamp",
        "interval": "duration",
    }.items()
    for arrow_type in arrow_types.split()
}


def arrow_column(name: str, arrow_type: pa.DataType) -> Column:
    element = arrow_type
    while _is_list(element) or pa.types.is_dictionary(element):
        element = element.value_type
    sql_type = _SQL_TYPES.get(str(element).partition("[")[0].partition("(")[0])
    if sql_type is None:
        raise bad_data(
            f'column "{name}" has type {arrow_type}, which has no SQL counterpart; convert it, '
            "or name the other columns with --columns"
        )
    if sql_type == "timestamp" and element.tz:
        sql_type = "timestamptz"
    return Column(name, sql_type + ("[]" if _is_list(arrow_type) else ""))


def arrow_values(column: Column, values: pa.Array) -> Sequence[Any]:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if column.sql_type.endswith("[]"):
        return _encode_lists(column, values)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    # The database keeps microseconds.
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us", values.type.tz), safe=False)
    elif pa.types.is_duration(values.type):
        values = values.cast(pa.duration("us"), safe=False)
    elif pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    try:
        result: list[Any] = values.to_pylist()
    except OverflowError as error:
        raise bad_data(
            f'column "{column.name}" has a time outside the years 1 to 9999; check its unit'
        ) from error
    return result


def _is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _encode_lists(column: Column, lists: pa.Array) -> Sequence[Any]:
    element = column.sql_type.removesuffix("[]")
    shape, values = [len(lists)], lists
    while _is_list(values.type) and not values.null_count:
        lengths = pc.unique(pc.list_value_length(values))
        if len(lengths) != 1:
            break
        shape.append(lengths[0].as_py())
        values = values.flatten()
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if is_number and element != "numeric" and not values.null_count:
        return encode_arrays(column.name, values.to_numpy().reshape(shape), element)
    transformer = Transformer()
    transformer.set_dumper_types([postgres.types[element].array_oid], Format.BINARY)
    return [transformer.dump_sequence([row], [PyFormat.BINARY])[0] for row in lists.to_pylist()]
