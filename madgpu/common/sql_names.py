"""SQL's rules for names."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

from madgpu.common.errors import MadgpuError

# An error about several columns names at most this many of them.
ALL_NAMED = 100

_NAME = re.compile(r'\s*(?:"((?:[^"]|"")+)"|([^\s".,;()\']+))\s*')
_FOLD = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def quote(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def literal(text: str) -> str:
    """A string constant that is right under either value of standard_conforming_strings."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def some_of(names: Sequence[object], most: int = 12) -> str:
    listed = ", ".join(quote(str(name)) for name in names[:most])
    return listed + (f" and {len(names) - most} more" if len(names) > most else "")


def parse_name(text: str) -> str | None:
    """Reads one identifier, in lower case unless it is quoted. Gives None for any other text."""
    match = _NAME.fullmatch(text)
    if match is None:
        return None
    return match[1].replace('""', '"') if match[1] else match[2].translate(_FOLD)


def split(text: str, separator: str) -> list[str]:
    """Splits at each separator outside double quotes."""
    parts, quoted = [""], False
    for piece in re.split(f'("|{re.escape(separator)})', text):
        quoted ^= piece == '"'
        if piece == separator and not quoted:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def parse_table_name(text: str | None, what: str) -> tuple[str | None, str]:
    """The schema, if one is given, and the table."""
    if text is None:
        raise MadgpuError(f"{what} must be a table's name, not NULL")
    parts = [parse_name(part) for part in split(text, ".")]
    if None in parts or len(parts) > 2:
        raise MadgpuError(
            f"{what} must be a name such as my_table or my_schema.my_table, not {text[:80]!r}; "
            "put double quotes around a name with spaces or punctuation"
        )
    return parts[0] if len(parts) == 2 else None, str(parts[-1])
