"""Reads a file that may be compressed, and finds its format and its encoding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import chardet
from xopen import xopen

from madgpu.client.loading.dataset import bad_data

_EXAMINED_BYTES = 2**24
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp932", "cp949", "gb18030"),
)


@contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    """Open a file, and decompress it while it is read if it is compressed."""
    # Opened by its descriptor, the file has no name, so xopen goes by its content.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as unnamed:
        try:
            with xopen(unnamed, "rb", threads=0) as file:
                yield file
        except (MemoryError, UnicodeError):
            raise
        # Each decompression library that xopen may choose has its own class of errors.
        except Exception as error:
            raise bad_data(f"{path.name} is damaged ({error}); copy it again") from error


def identify(path: Path) -> chardet.DetectionDict:
    """Return chardet's opinion of the file: its `mime_type`, `encoding` and `confidence`."""
    with unpacked(path) as file:
        return chardet.detect(
            file.read(_EXAMINED_BYTES + 1),
            max_bytes=_EXAMINED_BYTES,
            compat_names=False,
            include_encodings=_ENCODINGS,
        )
