"""Turns the names of tables and columns, as users write them, into safe SQL identifiers."""

from __future__ import annotations

import csv
import re
import string
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import sql

from madgpu.client.statements import execute
from madgpu.common.errors import MadgpuError

# Text with commas as in SQL, or a list of exact names.
Columns = str | Sequence[str]

_PART = r'\s*("(?:[^"\0]|"")+"|[^\W\d][\w$]*)\s*'
_TABLE_NAME = re.compile(rf"(?:{_PART}\.)?{_PART}")
# The server folds only ASCII letters.
_FOLD = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def column_list(columns: Columns | None) -> str | None:
    if columns is None or isinstance(columns, str):
        return columns
    return ", ".join(quoted(str(name)) for name in columns)


def exact_column_list(columns: Columns) -> str | None:
    """Quote every name. With no table to compare them to, the server would make them lower case."""
    if isinstance(columns, str):
        columns = [name.strip() for name in next(csv.reader([columns], skipinitialspace=True))]
    return column_list(columns)


def table_identifier(name: str) -> sql.Identifier:
    return sql.Identifier(*name_parts(name, "table"))


def name_parts(name: str, kind: str) -> list[str]:
    """Read a name by SQL's rules. Greenplum 6 has no parse_ident() to do it."""
    match = _TABLE_NAME.fullmatch(name)
    if not match:
        raise MadgpuError(
            f"{name!r} is not a {kind} name; write name or schema.name, with double quotes "
            "around a part that has spaces or punctuation"
        )
    return [_unquoted(part) for part in match.groups() if part]


def split_name(text: str) -> tuple[str, str]:
    """The name that the text starts with, or "" if there is none, and the rest of the text."""
    match = re.match(_PART, text)
    return (_unquoted(match[1]), text[match.end() :].strip()) if match else ("", text)


def existing_table(connection: psycopg.Connection[Any], name: str) -> sql.Identifier | None:
    """The relation that a name refers to on the search path, with its schema."""
    found = execute(
        connection,
        "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
        " WHERE c.oid = (SELECT to_regclass(%s))",
        [table_identifier(name).as_string(connection)],
    )
    return sql.Identifier(*found[0]) if found else None


def _unquoted(part: str) -> str:
    return part[1:-1].replace('""', '"') if part.startswith('"') else part.translate(_FOLD)
