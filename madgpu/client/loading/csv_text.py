"""From a CSV file's bytes to lines of text: compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from madgpu.client.loading.dataset import Note, bad_data

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What other code pages look like when read as Windows-1252: runs of accented letters,
# or a symbol or a capital inside a word.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{3}|[A-Za-zÀ-ÿ][¡-¬®-³¶-¿ƒ†‡‰][A-Za-zÀ-ÿ]|[a-z][À-ÖØ-ÞŸŽŠ]|\wŸ|[ÂÃ][¡-¿]"
)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")
_ENCODING_HINT = "name its encoding with --encoding, such as cp1252, cp1250, cp1251, cp932 or gbk"


def detect_encoding(path: Path, note: Note) -> str:
    with _opened(path) as file:
        start = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    if not any(map(_has_undecoded_bytes, _decode(path, "utf-8"))):
        return "utf-8"
    example = ""
    for number, line in enumerate(_decode(path, "cp1252"), 1):
        if _NOT_WESTERN.search(line) or _has_undecoded_bytes(line):
            raise bad_data(
                f"{path.name} is not UTF-8, and line {number} does not look like Windows-1252 "
                f"either; if it is a text file, {_ENCODING_HINT}"
            )
        if not example and (word := _ACCENTED_WORD.search(line)):
            example = f'"{word[0]}" on line {number}'
    note(f"read the file as Windows-1252; if {example} is wrong, use --encoding")
    return "cp1252"


def read_lines(path: Path, encoding: str, note: Note) -> Iterator[str]:
    for number, line in enumerate(_decode(path, encoding), 1):
        if not line.isascii():
            if _has_undecoded_bytes(line):
                raise bad_data(f"line {number} is not valid {encoding}; {_ENCODING_HINT}")
            line = line.lstrip("\ufeff")
        if "\0" in line:
            note("dropped NUL characters, which the database cannot store")
            line = line.replace("\0", "")
        yield line


def _has_undecoded_bytes(line: str) -> bool:
    return not line.isascii() and _UNDECODED_BYTE.search(line) is not None


def _decode(path: Path, encoding: str) -> Iterator[str]:
    # Bad bytes are kept as surrogates, so that a message can name their line.
    with _opened(path) as file, io.TextIOWrapper(file, encoding, "surrogateescape") as text:
        try:
            yield from text
        except UnicodeError as error:
            raise bad_data(f"{path.name} is not valid {encoding}; {_ENCODING_HINT}") from error


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        start = file.peek(8)
        for signature, decompress in _DECOMPRESSORS.items():
            if start.startswith(signature):
                try:
                    with decompress(file) as decompressed:
                        yield decompressed
                except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                    raise bad_data(f"{path.name} is damaged ({error}); copy it again") from error
                return
        yield file
