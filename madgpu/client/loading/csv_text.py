"""From a CSV file's bytes to lines of text."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

from madgpu.client.loading.dataset import Note, bad_data
from madgpu.client.spelling import option

_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"": open,
}
_WESTERN = "cp1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN)
# Nearly any bytes pass for Windows-1252. Runs of accents, or a symbol inside a word, are not text.
_GARBLED = re.compile(
    r"[^\x00-\x7f]{3}|[A-Za-zÀ-ÿ][¡-¬®-³¶-¿ƒ†‡‰][A-Za-zÀ-ÿ]|[a-z][À-ÖØ-ÞŸŽŠ]|\wŸ|[ÂÃ][¡-¿]"
)
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")


@contextmanager
def _open(path: Path, mode: str, **options: str) -> Iterator[Any]:
    with path.open("rb") as file:
        start = file.read(8)
    opener = next(each for signature, each in _OPENERS.items() if start.startswith(signature))
    try:
        with opener(path, mode, **options) as file:
            yield file
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise bad_data(f"{path.name} is damaged ({error}); copy it again") from error


def guess_encoding(path: Path) -> str:
    with _open(path, "rb") as file:
        # The first accent may be far down.
        blocks = enumerate(iter(lambda: file.read(2**15), b""))
        sample = b"".join(islice((data for n, data in blocks if not (n and data.isascii())), 6))
    found = chardet.detect(sample, compat_names=False, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def read_lines(path: Path, encoding: str, guessed: bool, note: Note) -> Iterator[str]:
    doubtful, noted = guessed and encoding == _WESTERN, False
    try:
        with _open(path, "rt", encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if doubtful and not line.isascii() and (word := _ACCENTED_WORD.search(line)):
                    example = f'"{word[0]}" on line {number}'
                    if _GARBLED.search(line):
                        raise bad_data(f"{example} is neither UTF-8 nor Western text; {_hint()}")
                    if not noted:
                        note(
                            f"read the file as Windows-1252; if {example} is wrong, "
                            f"use {option('encoding')}"
                        )
                    noted = True
                if "\0" in line:
                    note("dropped NUL characters, which the database cannot store")
                yield line.lstrip("\ufeff").replace("\0", "")
    except UnicodeError as error:
        raise bad_data(f"{path.name} is not valid {encoding} ({error}); {_hint()}") from None


def _hint() -> str:
    return (
        f"name its encoding with {option('encoding')}, such as cp1252, cp1250, cp1251, cp932 or gbk"
    )
