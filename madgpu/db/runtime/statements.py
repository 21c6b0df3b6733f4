"""What a coroutine asks its driver to do, and what it gets back."""

from __future__ import annotations

import enum
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Action(enum.Enum):
    """The values are columns of madgpu._step."""

    # A query runs under the call's snapshot. If it fails, the whole call is rolled back.
    QUERY = "query"
    # A guarded query's failure rolls back nothing else.
    GUARDED = "guarded"
    # A write may change the database. Its result is the number of rows that it touched.
    WRITE = "write"
    NOTICE = "notice"
    WARNING = "warning"
    DEBUG = "debug"
    NEW_SNAPSHOT = "new_snapshot"


class Result(NamedTuple):
    text: str | None = None
    blobs: Sequence[bytes | None] | None = None


@dataclass(frozen=True)
class Statement:
    """A query gives one row: a text and a bytea[]. In it $1 to $3 are `texts` and $4 is `data`."""

    action: Action
    text: str = ""
    texts: Sequence[str | None] = ()
    data: bytes | None = None

    def __await__(self) -> Generator[Statement, Result, Result]:
        return (yield self)


class DatabaseError(Exception):
    """An error that the server raised, here or on a segment."""

    def __init__(self, sqlstate: str, message: str, detail: str = "", hint: str = "") -> None:
        super().__init__(message)
        self.sqlstate, self.detail, self.hint = sqlstate, detail, hint
