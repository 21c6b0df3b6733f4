"""What the PL/Python functions call.

The SQL that a database has stored constructs `Extension` before it can notice that it needs an
update. So that class keeps its place and its arguments in every release.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.db import api
from madgpu.db.coordinator.jobs import request_files, submission_ids
from madgpu.db.expressions.functions import Expressions
from madgpu.db.expressions.memo import Memos
from madgpu.db.runtime.call import ERROR_PREFIX, Call, storable
from madgpu.db.runtime.direct import DirectDriver
from madgpu.db.runtime.process import (
    Process,
    hold_interrupts,
    override_search_path,
    python_interruptible,
)
from madgpu.db.runtime.session import Row, Session
from madgpu.db.runtime.statements import DatabaseError, Result, Statement
from madgpu.db.segment import dispatch, feeder, function_source, packed, packets, result_rows
from madgpu.devices.host.installation import Installation
from madgpu.devices.placement.routing import destinations
from madgpu.model.allow_lists import packages


class _Latest(dict[str, Any]):
    """Keeps the state of a function that is called for each row. A new scan replaces it."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make

    def __missing__(self, key: str) -> Any:
        self.clear()
        self[key] = self._make(key)
        return self[key]


async def _raise(error: Exception) -> None:
    raise error


class Extension:
    def __init__(self, plpy: Any, installation_path: str) -> None:
        self._installation = Installation.read(installation_path)
        packages.allow(self._installation.packages)
        self._process = Process.this()
        self._direct = DirectDriver(plpy, self._process)
        self.interruptible = python_interruptible()
        # PL/Python starts the message with the class's name, and with its module unless built in.
        name = ERROR_PREFIX.rstrip(": ")
        self._sql_error = type(name, (plpy.SPIError,), {"__module__": "builtins"})
        # The calls under way. There are several if one call's source makes a call of its own.
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self.feeds = _Latest(self._open_feed)
        self.destinations = _Latest(lambda split: destinations(json.loads(split)[1]))
        self.memos = Memos(self._process)
        self._expressions = Expressions()
        self._unfinished: int | None = None

    def _session(self) -> Session:
        return Session(self._process, self._installation, self._direct.check_cancel)

    def _add_call(
        self,
        session: Session,
        function: Callable[[], Awaitable[Any]],
        awaited: Statement | None = None,
    ) -> int:
        for number in [number for number, call in self._calls.items() if call.is_abandoned]:
            self._calls.pop(number).close()
        number = next(self._numbers)
        self._calls[number] = Call(session, function, awaited)
        return number

    # In any process that evaluates an expression

    def _attempt(self, session: Session, work: Coroutine[Any, Any, str | None]) -> str | None:
        """Returns the work's result if it needs no statement.

        Otherwise the work is left unfinished, and the PL/pgSQL loop runs the rest of it.
        """
        self._unfinished = None
        try:
            awaited = work.send(None)
        except StopIteration as stop:
            value: str | None = stop.value
            return value
        except Exception as error:
            self._unfinished = self._add_call(session, functools.partial(_raise, error))
        else:
            self._unfinished = self._add_call(session, lambda: work, awaited)
        return None

    def unfinished(self) -> int | None:
        number, self._unfinished = self._unfinished, None
        return number

    def pin_path(self, pin: bool) -> None:
        if self._process.greenplum:
            override_search_path(pin)

    def provide(self, model: str, ticket: str | None, schemas: list[str]) -> str | None:
        session = self._session()
        return self._attempt(session, self._expressions.provide(session, model, ticket, schemas))

    def score(self, *arguments: Any) -> str | None:
        session, memo = self._session(), self.memos.current()
        return self._attempt(session, self._expressions.score(session, memo, *arguments))

    # On the coordinator

    def begin(self, name: str, arguments: str, data: bytes | None) -> int:
        session = self._session()
        return self._add_call(session, lambda: api.call(session, name, arguments, data))

    def step(self, number: int, text: str | None, blobs: list[bytes | None] | None) -> Row:
        self.hold_cancels(False)
        return self._calls[number].step(Result(text, blobs))

    def hold_cancels(self, hold: bool) -> None:
        if self._process.dispatches:
            hold_interrupts(hold)

    def fail(self, number: int, error: list[str], rolled_back: bool) -> None:
        self._calls[number].fail(DatabaseError(*error), rolled_back)

    def end(self, number: int) -> Row:
        self.hold_cancels(False)
        self.feeds.clear()
        with contextlib.closing(self._calls.pop(number)) as call:
            return call.outcome()

    def count_submission(self, highest: int) -> int:
        with self._errors_as_sql():
            return submission_ids.next_id(self._session(), highest)

    def own_requests(self, secret: str) -> str:
        with self._errors_as_sql():
            return self._direct.run(request_files.read(self._session(), secret))

    # On a segment

    @contextlib.contextmanager
    def _errors_as_sql(self) -> Iterator[None]:
        try:
            yield
        except (MadgpuError, DatabaseError) as error:
            converted = self._sql_error(storable(str(error)))
            converted.sqlstate = error.sqlstate
            raise converted from None

    def segment(self, envelope: str, payload: bytes | None) -> bytes | None:
        self.feeds.clear()
        with self._errors_as_sql():
            return self._direct.run(dispatch.serve(self._session(), envelope, payload or b""))

    def fill_outbox(self, envelope: str) -> str:
        with self._errors_as_sql():
            return self._direct.run(packets.fill_outbox(self._session(), envelope))

    def take_packet(self, secret: str, packet: str) -> bytes:
        with self._errors_as_sql():
            return self._direct.run(packets.take(self._session(), secret, packet))

    def deliver_packet(self, secret: str, data: bytes) -> None:
        with self._errors_as_sql():
            self._direct.run(packets.deliver(self._session(), secret, data))

    def _open_feed(self, stream: str) -> feeder.Feeder:
        with self._errors_as_sql():
            return feeder.Feeder(self._session(), self._direct, stream, self._errors_as_sql)

    def feed_from(self, stream: str, query: str) -> list[str] | None:
        """Feeds the query's rows. Its error is returned, because PL/Python would reword a raised
        one.
        """
        feed = self._open_feed(stream).feed
        try:
            with contextlib.closing(self._direct.batches(query)) as batches:
                for batch in batches:
                    feed(batch)
        except DatabaseError as error:
            return [error.sqlstate, str(error), error.detail, error.hint]
        return None

    def fetch_rows(self, secret: str, worker: int) -> list[str]:
        with self._errors_as_sql():
            return self._direct.run(result_rows.next_lines(self._session(), secret, worker))

    def define_function(self, secret: str, worker: int, oid: int) -> None:
        with self._errors_as_sql():
            self._direct.run(function_source.define(self._session(), secret, worker, oid))

    def unpack(self, data: bytes, shape: list[int], constant: float | None) -> Any:
        with self._errors_as_sql():
            return packed.unpack(data, shape, constant)

    def unpack_classes(self, data: bytes, shape: list[int], classes: list[str | None]) -> Any:
        with self._errors_as_sql():
            return packed.unpack_classes(data, shape, classes)
