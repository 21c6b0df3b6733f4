"""Holds GPUs through a connection that does nothing else, and notices if they are lost."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import make_conninfo

from madgpu.client.connections import CONNECTION_FAILURE, open_connection
from madgpu.client.progress import Reporter
from madgpu.client.results import Result, Row
from madgpu.client.session import Session, explained_errors, message_of, to_json
from madgpu.client.statements import execute
from madgpu.common.errors import MadgpuError

_COLUMNS = ["hostname", "gpu_index", "gpu_uuid", "gpu_fraction"]
_CONFIRM_EVERY_SECONDS = 1.0
# A DO block does not wait for a slot in a resource queue of Greenplum.
_CONFIRM = "DO 'BEGIN PERFORM madgpu._confirm_reservations(); END'"
_RELEASE = "DO 'BEGIN PERFORM madgpu._release_reservations(); END'"


class _Caller(NamedTuple):
    pid: int
    session_user: str
    current_user: str


class Reservation:
    """It lasts until `release`, or until its connection closes."""

    def __init__(
        self,
        connection: psycopg.Connection[Any],
        reporter: Reporter,
        options: Mapping[str, Any],
        caller: _Caller | None = None,
    ) -> None:
        """Waits for the GPUs. `caller` is the connection that the program goes on using."""
        self._connection = connection
        # A pooler lends its server connection only for a transaction, so there one stays open.
        is_direct = Session(connection).is_direct()
        with reporter.listening(connection), explained_errors(connection):
            scope = "SESSION" if is_direct else "LOCAL"
            execute(connection, "BEGIN ISOLATION LEVEL READ COMMITTED")
            execute(connection, f"SET {scope} statement_timeout = 0")
            if caller:
                become = f"SET {scope} SESSION AUTHORIZATION {{}}; SET {scope} ROLE {{}}"
                roles = map(sql.Identifier, (caller.session_user, caller.current_user))
                execute(connection, sql.SQL(become).format(*roles))
            held_for = caller.pid if caller and is_direct else None
            reserve = "SELECT madgpu._reserve(%s::jsonb, %s, %s::integer)"
            self.gpus: list[Row]
            [(self.gpus,)] = execute(connection, reserve, [to_json(options), is_direct, held_for])
            # A host keeps a lease through an outage of the network that is shorter than this.
            self._patience = min(gpu["orphan_seconds"] for gpu in self.gpus) / 3
            if is_direct:
                execute(connection, "COMMIT")
                _leave_resource_group(connection)
        self._answered_at = time.monotonic()
        # When the confirmation that is under way was asked for.
        self._asked_at: float | None = None

    @property
    def result(self) -> Result:
        """The rows of madgpu.reserve."""
        return Result(_COLUMNS, [{name: gpu[name] for name in _COLUMNS} for gpu in self.gpus])

    def check(self) -> None:
        """Raises an error if the reservation is lost. It never waits, so call it often."""
        server, now = self._connection.pgconn, time.monotonic()
        with _as_loss():
            server.consume_input()
            if self._asked_at is None:
                if now - self._answered_at >= _CONFIRM_EVERY_SECONDS:
                    server.send_query(_CONFIRM.encode())
                    self._asked_at = now
            elif not server.is_busy():
                result = server.get_result()
                if result is None:
                    self._asked_at, self._answered_at = None, now
                elif result.status == pq.ExecStatus.FATAL_ERROR:
                    raise psycopg.errors.error_from_result(result)
            elif now - self._asked_at > self._patience:
                raise psycopg.OperationalError(
                    f"the server has not answered for {self._patience:.0f} s"
                )

    def release(self) -> None:
        """Frees the GPUs. Raises an error if they were lost earlier."""
        self._confirm_now()
        with _as_loss():
            execute(self._connection, _RELEASE)
            self._connection.commit()

    def _confirm_now(self) -> None:
        self._answered_at = -math.inf
        self.check()
        while self._asked_at is not None:
            time.sleep(0.005)
            self.check()


@contextmanager
def beside(session: Session, reporter: Reporter, options: Mapping[str, Any]) -> Iterator[Result]:
    """Reserves GPUs as the session's role, on a second connection to the same server.

    The session's own transactions then neither end the reservation, nor have to stay open for it.
    """
    who = "SELECT pg_catalog.pg_backend_pid() AS pid, session_user::text, current_user::text"
    [row] = session.query(who, binary=True).rows
    info = session.connection.info
    dsn = make_conninfo(
        info.dsn, host=info.host, hostaddr=info.hostaddr, port=info.port, password=info.password
    )
    with closing(open_connection(dsn)) as connection:
        reservation = Reservation(connection, reporter, options, _Caller(*row.values()))
        try:
            yield reservation.result
        except BaseException:
            with suppress(MadgpuError):
                reservation.release()
            raise
        reservation.release()


def _leave_resource_group(connection: psycopg.Connection[Any]) -> None:
    """A confirmation that queued in a resource group of Greenplum would look like an outage."""
    with suppress(psycopg.errors.UndefinedObject):
        execute(connection, "SET gp_resource_group_bypass = on")


@contextmanager
def _as_loss() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        cause = message_of(error).partition("\n")[0]
        raise MadgpuError(
            f"the reservation was lost, so other jobs may now get its GPUs ({cause})",
            error.sqlstate or CONNECTION_FAILURE,
        ) from error
