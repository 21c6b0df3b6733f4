"""Runs a coroutine's queries through plpy. That is safe anywhere but on Greenplum's coordinator."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Awaitable, Generator, Iterator
from typing import Any, TypeVar

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.runtime.process import Process
from madgpu.db.runtime.statements import DatabaseError, Result, Statement

Value = TypeVar("Value")

_FETCHED_BYTES = 2**20
_FETCHED_ROWS = 2048


def _sqlstate_of(error: Any) -> str:
    """Greenplum 6 gives a database error's SQLSTATE only in its packed form."""
    packed = getattr(error, "spidata", None)
    if not packed:
        return errors.INTERNAL_ERROR
    return "".join(chr(48 + (packed[0] >> shift & 63)) for shift in range(0, 30, 6))


class DirectDriver:
    def __init__(self, plpy: Any, process: Process) -> None:
        self._plpy = plpy
        self._process = process

    @contextlib.contextmanager
    def _querying(self) -> Iterator[None]:
        if self._process.dispatches:
            raise MadgpuError(
                "Greenplum has planned a segment's work on the coordinator; copy the rows into a "
                "table with CREATE TABLE AS, and use that",
                errors.NOT_SUPPORTED,
            )
        try:
            yield
        except self._plpy.SPIError as error:
            detail, hint = (each or "" for each in getattr(error, "spidata", [""] * 3)[1:3])
            raise DatabaseError(_sqlstate_of(error), str(error), detail, hint) from None

    def _execute(self, sql: str) -> list[Any]:
        with self._querying():
            return list(self._plpy.execute(f"SELECT * FROM ({sql}) AS t(text, blobs)")[0].values())

    def batches(self, sql: str) -> Generator[bytes, None, None]:
        """Yields the values of the query's column "fields", joined into batches."""
        fields, count = operator.itemgetter("fields"), 1
        with self._querying():
            cursor = self._plpy.cursor(sql)
            try:
                while rows := cursor.fetch(count)[:]:
                    yield (batch := b"".join(map(fields, rows)))
                    count = min(_FETCHED_ROWS, 1 + _FETCHED_BYTES * len(rows) // len(batch))
            finally:
                # An open cursor would keep the caller from changing the table.
                with contextlib.suppress(ValueError):
                    cursor.close()

    def check_cancel(self) -> None:
        if not self._process.dispatches:
            self._execute("SELECT 1, 1")

    def run(self, work: Awaitable[Value]) -> Value:
        """Runs the coroutine to its end. Its statements must be queries without parameters."""
        coroutine = work.__await__()
        try:
            statement: Statement = next(coroutine)
            while True:
                try:
                    result = Result(*self._execute(statement.text))
                except (DatabaseError, MadgpuError) as error:
                    statement = coroutine.throw(error)
                else:
                    statement = coroutine.send(result)
        except StopIteration as stop:
            value: Value = stop.value
            return value
