"""Converts Arrow values to SQL values, for Parquet files, DataFrames and NumPy vectors alike."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from psycopg.types.json import Jsonb

from madgpu.client.loading.binary_arrays import encode_arrays, encode_lists
from madgpu.client.loading.dataset import (
    Column,
    ColumnSource,
    bad_data,
    finer_than_microseconds,
    no_sql_type,
)
from madgpu.client.loading.json_values import json_values
from madgpu.client.loading.periods import without_periods

# The keys are Arrow's names for its types, without their parameters.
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
        "uuid": "arrow.uuid",
        "jsonb": "struct map arrow.json",
    }.items()
    for arrow_type in arrow_types.split()
}


def arrow_source(name: str, values: pa.Array) -> ColumnSource:
    values = without_periods(name, values)
    longest = pc.max(pc.list_value_length(values)).as_py() if _is_list(values.type) else None
    shape = (len(values), longest or 1)
    return ColumnSource(arrow_column(name, values.type), values, shape, arrow_values)


def arrow_column(name: str, arrow_type: pa.DataType) -> Column:
    element, is_array = arrow_type, False
    while _is_list(element) or _is_tensor(element) or pa.types.is_dictionary(element):
        is_array = is_array or not pa.types.is_dictionary(element)
        element = element.value_type
    type_name = getattr(element, "extension_name", None) or re.split(r"[\[(<]", str(element))[0]
    sql_type = _SQL_TYPES.get(type_name)
    # Inside a struct, one of pandas's types would come out as the numbers that encode it.
    if sql_type is None or "extension<pandas." in str(element):
        raise no_sql_type(name, arrow_type)
    if sql_type == "timestamp" and element.tz:
        sql_type = "timestamptz"
    return Column(name, sql_type + "[]" if is_array and sql_type != "jsonb" else sql_type)


def arrow_values(column: Column, values: pa.Array) -> Sequence[Any]:
    if isinstance(values, pa.ChunkedArray):
        return [value for chunk in values.chunks for value in arrow_values(column, chunk)]
    if column.sql_type == "jsonb":
        return _json(column, values)
    if column.sql_type.endswith("[]"):
        return _encode_lists(column, values)
    return _python_values(column.name, values)


def _python_values(name: str, values: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(values.type):
        if pa.types.is_string_view(values.type.value_type):
            # Arrow cannot decode the dictionaries of Polars as they are.
            values = values.cast(pa.dictionary(values.type.index_type, pa.large_string()))
        values = values.dictionary_decode()
    if _is_list(values.type):
        elements = iter(_python_values(name, values.flatten()))
        lengths = pc.list_value_length(values).to_pylist()
        return [None if length is None else list(islice(elements, length)) for length in lengths]
    if getattr(values.type, "unit", None) == "ns":
        values = _in_microseconds(name, values)
    if pa.types.is_timestamp(values.type) and values.type.tz:
        # Only the moment is stored, and in UTC it needs no table of time zones.
        values = values.cast(pa.timestamp(values.type.unit, "UTC"))
    elif pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    try:
        result: list[Any] = values.to_pylist()
    except (OverflowError, ValueError) as error:
        raise bad_data(
            f'column "{name}" has a value that cannot be read ({error}); if it is a time, check '
            "its unit, since years must be from 1 to 9999"
        ) from error
    return result


def _in_microseconds(name: str, values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        coarser = pa.timestamp("us", values.type.tz)
    else:
        coarser = pa.duration("us") if pa.types.is_duration(values.type) else pa.time64("us")
    try:
        return values.cast(coarser)
    except pa.ArrowInvalid as error:
        raise finer_than_microseconds(name) from error


def _is_list(arrow_type: pa.DataType) -> bool:
    kinds = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return isinstance(arrow_type, kinds) and not pa.types.is_map(arrow_type)


def _is_tensor(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.FixedShapeTensorType)


def _json(column: Column, values: pa.Array) -> Sequence[Any]:
    if getattr(values.type, "extension_name", None) == "arrow.json":
        return [None if text is None else Jsonb(text, dumps=str) for text in values.to_pylist()]
    try:
        has_maps = "map<" in str(values.type)
        cells = values.to_pylist(maps_as_pydicts="strict") if has_maps else values.to_pylist()
    except KeyError as error:
        raise bad_data(
            f'column "{column.name}" has a map with one key twice; keep one of its values'
        ) from error
    return json_values(column, cells)


def _encode_lists(column: Column, lists: pa.Array) -> Sequence[Any]:
    element = column.sql_type.removesuffix("[]")
    if _is_tensor(lists.type):
        arrays = iter(encode_arrays(column.name, lists.drop_null().to_numpy_ndarray(), element))
        return [next(arrays) if is_valid else None for is_valid in lists.is_valid().to_pylist()]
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
    return encode_lists(column.name, _python_values(column.name, lists), element)
