"""NumPy's .npz archives, read a batch at a time and never unpickled."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from madgpu.client.loading.dataset import (
    Batch,
    Column,
    Dataset,
    bad_data,
    require_columns,
    rows_per_batch,
)
from madgpu.client.loading.numpy_arrays import common_length, numpy_column, numpy_values
from madgpu.client.spelling import option


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_npz(path: Path, wanted: Sequence[str] | None) -> Dataset:
    with _opened(path) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise bad_data(
                f"{path.name} is a zip archive or a spreadsheet, with no NumPy arrays; "
                "unpack it, or save it as CSV"
            )
        require_columns(wanted or (), names)
        headers = {}
        for name in wanted or names:
            with archive.open(name + ".npy") as member:
                headers[name] = _read_header(name, member)
    common_length({name: header.shape for name, header in headers.items()})
    columns = [numpy_column(name, header.dtype, header.shape) for name, header in headers.items()]
    size = rows_per_batch(sum(math.prod(header.shape[1:]) for header in headers.values()))
    return Dataset(columns, _batches(path, columns, size))


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise bad_data(f"{path.name} is not a whole .npz file ({error}); save it again") from error


def _read_header(name: str, member: IO[bytes]) -> _Header:
    is_first_version = npy.read_magic(member) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    header = _Header(*read(member))
    if header.dtype.hasobject:
        raise bad_data(
            f'array "{name}" holds pickled Python objects, which could run code; '
            f"save it as numbers or with .astype(str), or name the others with {option('columns')}"
        )
    return header


def _batches(path: Path, columns: Sequence[Column], size: int) -> Iterator[Batch]:
    with _opened(path) as archive:
        for slices in zip(*(_slices(archive, column.name, size) for column in columns)):
            yield [numpy_values(column, rows) for column, rows in zip(columns, slices)]


def _slices(archive: zipfile.ZipFile, name: str, size: int) -> Iterator[NDArray[Any]]:
    with archive.open(name + ".npy") as member:
        shape, fortran_order, dtype = _read_header(name, member)
        if fortran_order:
            # A row is scattered over the whole member, so it cannot be streamed.
            whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F")
            yield from (whole[start : start + size] for start in range(0, shape[0], size))
            return
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        for start in range(0, shape[0], size):
            rows = min(size, shape[0] - start)
            yield np.frombuffer(member.read(rows * row_bytes), dtype).reshape(rows, *shape[1:])
