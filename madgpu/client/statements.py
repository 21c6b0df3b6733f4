"""The client's own small statements, on a connection whose settings may be the caller's."""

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
        # psycopg prepares what is repeated, and behind a pooler the next transaction lacks it.
        cursor.execute(statement, parameters, prepare=False)
        return [] if cursor.description is None else cursor.fetchall()
