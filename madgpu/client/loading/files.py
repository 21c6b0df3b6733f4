"""Chooses the reader for a file by its content, because extensions are often wrong."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from madgpu.client.loading.csv_options import CsvOptions
from madgpu.client.loading.dataset import Dataset, Note, bad_data
from madgpu.common.errors import MadgpuError

# chardet also gives this type to text that has many control characters.
_UNKNOWN_TYPE = "application/octet-stream"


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
    if path.suffix == ".npy":
        raise bad_data(
            f"{path.name} is a single .npy array; save it under a column name with numpy.savez"
        )
    # These imports are late, so that a call waits only for the libraries that it needs.
    from madgpu.client.loading.file_contents import identify

    detected = identify(path)
    file_type = detected["mime_type"] or _UNKNOWN_TYPE
    if file_type == "application/vnd.apache.parquet":
        from madgpu.client.loading.parquet_file import read_parquet

        options.require_unused()
        return read_parquet(path, wanted, restore_index=restore_index)
    if file_type == "application/zip":
        from madgpu.client.loading.npz_file import read_npz

        options.require_unused()
        return read_npz(path, wanted)
    if not (options.encoding or file_type.startswith("text/") or file_type == _UNKNOWN_TYPE):
        raise bad_data(f"{path.name} is a file of type {file_type}; save it as CSV or Parquet")
    from madgpu.client.loading.csv_file import read_csv

    return read_csv(path, detected, wanted, options, note)
