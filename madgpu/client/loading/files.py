"""Choosing the reader for a file by its content, since extensions are often wrong."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import Dataset, Note, bad_data
from madgpu.errors import MadgpuError

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x93NUMPY": "a single .npy array; save it under a column name with numpy.savez",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"SQLite format": "an SQLite database; export the table as CSV",
    b'{"': "JSON; save it as CSV or Parquet",
    b"[{": "JSON; save it as CSV or Parquet",
    b"[\n": "JSON; save it as CSV or Parquet",
    b"{\n": "JSON; save it as CSV or Parquet",
    b"<!DOCTYPE": "a web page; download the data file itself",
}


def read_file(
    path: Path,
    wanted: Sequence[str] | None,
    options: CsvOptions,
    note: Note,
    *,
    restore_index: bool,
) -> Dataset:
    if not path.exists():
        raise MadgpuError(f"there is no file {path}; check the path")
    if not path.is_file():
        raise MadgpuError(f"{path} is a directory or a pipe; name one regular file")
    with path.open("rb") as file:
        start = file.read(16)
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise bad_data(f"{path.name} is {description}")
    # Imported late, so that each format waits only for its own libraries.
    if start.startswith(b"PAR1\x15"):
        from madgpu.client.loading.parquet_file import read_parquet

        options.require_unused()
        return read_parquet(path, wanted, restore_index=restore_index)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        from madgpu.client.loading.npz_file import read_npz

        options.require_unused()
        return read_npz(path, wanted)
    from madgpu.client.loading.csv_file import read_csv

    return read_csv(path, wanted, options, note)
