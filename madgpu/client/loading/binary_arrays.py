"""PostgreSQL's binary form of an array, made with NumPy rather than value by value."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from psycopg import DataError, postgres
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import Format

from madgpu.client.loading.dataset import bad_data

MAX_DIMENSIONS = 6

_WIRE_DTYPES = {
    "boolean": "?",
    "smallint": ">i2",
    "integer": ">i4",
    "bigint": ">i8",
    "real": ">f4",
    "double precision": ">f8",
}


def element_type(name: str, dtype: np.dtype[Any]) -> str:
    """The narrowest SQL type that holds the values of a NumPy type."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise bad_data(
            f'column "{name}" has arrays of {dtype}; use booleans, or numbers of up to 64 bits'
        )
    widest = "double precision" if dtype.kind == "f" else "bigint"
    holding = (sql_type for sql_type, wire in _WIRE_DTYPES.items() if np.can_cast(dtype, wire))
    return widest if dtype.itemsize >= 8 else next(holding)


def encode_arrays(name: str, rows: NDArray[Any], element: str) -> list[bytes]:
    """One array value for each entry along the first axis."""
    shape = rows.shape[1:]
    if len(shape) > MAX_DIMENSIONS:
        raise bad_data(
            f'column "{name}" has {len(shape)} dimensions in each row, and the database allows '
            f"{MAX_DIMENSIONS}; flatten it, since rows are reshaped to the model's input anyway"
        )
    if rows.dtype.kind == "u" and rows.size and int(rows.max()) >= 2**63:
        raise bad_data(f'column "{name}" has {rows.max()}, too large for bigint; use floats')
    wire = np.dtype(_WIRE_DTYPES[element])
    dimensions = shape if all(shape) else ()
    header = struct.pack(">iiI", len(dimensions), 0, postgres.types[element].oid)
    header += b"".join(struct.pack(">ii", length, 1) for length in dimensions)
    cells = np.empty(rows.shape, dtype=[("length", ">i4"), ("value", wire)])
    cells["length"] = wire.itemsize
    cells["value"] = rows
    return [header + row.tobytes() for row in cells]


def encode_lists(name: str, rows: Sequence[Any], element: str) -> list[Any]:
    """Encode arrays of any type, even with NULLs or different lengths. This is slower."""
    transformer = Transformer()
    transformer.set_dumper_types([postgres.types[element].array_oid], Format.BINARY)
    try:
        return [transformer.dump_sequence([row], [PyFormat.BINARY])[0] for row in rows]
    except (DataError, TypeError) as error:
        raise bad_data(
            f'column "{name}" has lists that no SQL array can hold ({error}); within one value, '
            "give all inner lists the same length"
        ) from error
