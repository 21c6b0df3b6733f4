"""Runs the client's own statements, whatever cursor settings the caller's connection has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import sql
from psycopg.rows import tuple_row


def execute(
    connection: psycopg.Connection[Any],
    statement: str | sql.Composed,
    parameters: Sequence[Any] | None = None,
) -> list[tuple[Any, ...]]:
    """The statement's rows, if it has any."""
    with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
        # psycopg would prepare a repeated statement, and a pooler would then lose it.
        cursor.execute(statement, parameters, prepare=False)
        return [] if cursor.description is None else cursor.fetchall()
