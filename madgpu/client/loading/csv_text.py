"""Decodes a CSV file into lines of text."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import Path

from chardet import DetectionDict

from madgpu.client.loading.dataset import Note, bad_data
from madgpu.client.loading.file_contents import unpacked
from madgpu.client.spelling import option

ASSUMED_CODE_PAGE = "cp1252"
# A table has too few words for chardet to tell these two apart.
_LATIN_CODE_PAGES = (ASSUMED_CODE_PAGE, "cp1250")
# Below this confidence, chardet often takes a Western accent for a letter of another script.
_LEAST_CONFIDENCE = 0.012
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")
# A Western word has its accents among plain letters. A word of another script, misread, has not.
_MISREAD_WORD = re.compile(r"[^\x00-\xa0]{4}|^[^a-zA-Z]*[^\x00-\xa0]{2}[^a-zA-Z]*$")
# In Big5 and Shift JIS a character's second byte may be a plain letter. When two such
# characters are misread, they have a sign where no Western word has one, as in "¥x¥_".
_SIGN, _HIGH = r"[^\x00-\xa1«»\xbf-\xff\u0150-\u017f\u2013-\u201e]", r"[^\x00-\xa0]"
_SECOND = r"[^\x00-\x3f]"
_MISREAD_PAIRS = re.compile(f"({_SIGN}{_SECOND}{_HIGH}|{_HIGH}{_SECOND}{_SIGN}){_SECOND}")


def chosen_encoding(path: Path, detected: DetectionDict) -> str:
    """Accept Unicode, assume Windows-1252 for Latin letters, and ask about other scripts."""
    encoding = detected["encoding"]
    if encoding is None or encoding == "ascii":
        return "utf-8"
    if encoding.startswith("utf"):
        return encoding
    if encoding in _LATIN_CODE_PAGES or detected["confidence"] < _LEAST_CONFIDENCE:
        return ASSUMED_CODE_PAGE
    raise bad_data(
        f"{path.name} is not UTF-8, and seems to be in the code page {encoding}; confirm that "
        f"with {option('encoding', encoding)}, or name another, such as cp1252"
    )


def _misread_text(line: str, word: str) -> str | None:
    pairs = _MISREAD_PAIRS.search(line)
    text = word if _MISREAD_WORD.search(word) else pairs and pairs[0]
    return text if text and len(set(text)) > 1 else None


def read_lines(path: Path, encoding: str, note: Note, *, is_assumed: bool) -> Iterator[str]:
    """If the encoding is only assumed, a note quotes the first word that depends on it."""
    needs_note = is_assumed
    try:
        with unpacked(path) as file:
            for number, line in enumerate(io.TextIOWrapper(file, encoding), 1):
                if needs_note and not line.isascii() and (word := _ACCENTED_WORD.search(line)):
                    if misread := _misread_text(line, word[0]):
                        raise bad_data(
                            f'{path.name} is not UTF-8, and "{misread}" on line {number} does not '
                            f"look like Windows-1252; name its encoding with {option('encoding')}, "
                            "such as cp1252, cp1251, cp932, gbk, big5 or cp949"
                        )
                    note(
                        f'read the file as Windows-1252; if "{word[0]}" on line {number} is '
                        f"wrong, name the right encoding with {option('encoding')}"
                    )
                    needs_note = False
                if "\0" in line:
                    note("dropped NUL characters, which the database cannot store")
                yield line.lstrip("\ufeff").replace("\0", "")
    except UnicodeError as error:
        raise bad_data(
            f"{path.name} is not valid {encoding} ({error}). If it is text, name its encoding with "
            f"{option('encoding')}, such as cp1252, cp1250, cp1251, cp932 or gbk. Otherwise it may "
            "be an Excel workbook; save it as CSV"
        ) from None
