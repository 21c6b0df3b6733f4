"""Sets the server's formats, so that values that are sent as text lose nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import sql
from psycopg.rows import tuple_row

# From PostgreSQL 12 on, any positive extra_float_digits prints floats exactly.
SHORTEST_FLOATS_VERSION = 120000
_NAMES = ("extra_float_digits", "DateStyle", "IntervalStyle", "array_nulls", "client_encoding")


@contextmanager
def exact_text(
    connection: psycopg.Connection[Any], *, sends_arrays: bool, restore: bool
) -> Iterator[None]:
    """Change the settings that would lose something. The caller holds a transaction.

    They are set with SET LOCAL, so they end with that transaction, also behind a pooler. If the
    transaction goes on after the block, `restore` puts the earlier values back.
    """
    before = _show(connection, _NAMES)
    changes = {}
    enough_digits = 1 if connection.info.server_version >= SHORTEST_FLOATS_VERSION else 3
    if int(before["extra_float_digits"]) < enough_digits:
        changes["extra_float_digits"] = "3"
    style, _, field_order = before["DateStyle"].partition(", ")
    if style != "ISO":
        changes["DateStyle"] = f"ISO, {field_order}"
    if before["IntervalStyle"] != "postgres":
        changes["IntervalStyle"] = "postgres"
    if sends_arrays and before["array_nulls"] == "off":
        changes["array_nulls"] = "on"
    # JSON and arrays of text are always sent as UTF-8. SQL_ASCII converts nothing.
    if before["client_encoding"] not in ("UTF8", "SQL_ASCII"):
        changes["client_encoding"] = "UTF8"
    _set_local(connection, changes)
    # After an error, the rollback undoes the changes.
    yield
    if restore and changes:
        # The statement may have changed a setting itself, and that change stays.
        after = _show(connection, changes)
        _set_local(connection, {n: before[n] for n in changes if after[n] == changes[n]})


def _show(connection: psycopg.Connection[Any], names: Iterable[str]) -> dict[str, str]:
    # Unlike a SELECT, SHOW does not wait in a resource queue of Greenplum.
    values = {}
    with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
        cursor.execute("; ".join(f"SHOW {name}" for name in names), prepare=False)
        for name in names:
            [(value,)] = cursor.fetchall()
            # With the client encoding SQL_ASCII, psycopg returns text as bytes.
            values[name] = value.decode() if isinstance(value, bytes) else value
            cursor.nextset()
    return values


def _set_local(connection: psycopg.Connection[Any], values: Mapping[str, str]) -> None:
    if values:
        statements = (sql.SQL(f"SET LOCAL {name} = {{}}").format(values[name]) for name in values)
        with psycopg.Cursor(connection) as cursor:
            cursor.execute(sql.SQL("; ").join(statements), prepare=False)
