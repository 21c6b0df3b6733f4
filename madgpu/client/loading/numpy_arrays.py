"""NumPy arrays as columns: the first axis counts rows, and further axes make array values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from madgpu.client.loading.arrow import arrow_column, arrow_values
from madgpu.client.loading.binary_arrays import element_type, encode_arrays
from madgpu.client.loading.dataset import Column, bad_data, no_sql_type
from madgpu.client.spelling import option


def numpy_column(name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> Column:
    if len(shape) > 1:
        return Column(name, element_type(name, dtype) + "[]")
    try:
        return arrow_column(name, _to_arrow(np.empty(0, dtype)).type)
    except pa.ArrowException as error:
        raise no_sql_type(name, dtype) from error


def numpy_values(column: Column, rows: NDArray[Any]) -> Sequence[Any]:
    if rows.ndim > 1:
        return encode_arrays(column.name, rows, column.sql_type.removesuffix("[]"))
    if rows.dtype.kind == "U":
        # Arrow would end each text at its first NUL character.
        return list(rows.tolist())
    try:
        return arrow_values(column, _to_arrow(rows))
    except UnicodeDecodeError as error:
        raise bad_data(
            f'column "{column.name}" has bytes that are not UTF-8 text; decode them with '
            "numpy.char.decode, or pass a list of bytes to store them as bytea"
        ) from error


def common_length(shapes: Mapping[str, Sequence[int]]) -> int:
    if not shapes:
        raise bad_data("the data has no columns")
    if not all(shapes.values()) or len({shape[0] for shape in shapes.values()}) > 1:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise bad_data(
            f"every array needs one entry a row, but the shapes are {listed}; "
            f"name the ones that belong together with {option('columns')}"
        )
    return next(iter(shapes.values()))[0]


def _to_arrow(vector: NDArray[Any]) -> pa.Array:
    if vector.dtype.kind == "S":
        vector = np.char.decode(vector, "utf-8").astype(str)
    return pa.array(vector.astype(vector.dtype.newbyteorder("="), copy=False))
