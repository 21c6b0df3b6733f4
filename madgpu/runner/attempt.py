"""One run of a submission, on a connection that logs in as the submitter.

SET ROLE would not be safe, because the statement could reset it and gain the runner's rights.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import psycopg
from psycopg.errors import Diagnostic

from madgpu.client.session import message_of
from madgpu.common import errors
from madgpu.common.submissions import MOVES, SETTING
from madgpu.runner import results
from madgpu.runner.report import Report
from madgpu.runner.submissions import Submission, Task

_LARGEST_RESULT = 16 * 2**20
_LOGIN_SECONDS = 30
# These SQLSTATEs mean a temporary fault: a lost connection, a rolled-back transaction, a server
# that is stopping, or a lost worker or segment.
_PASSING_FAULTS = ("08", "40", "57P", "58", errors.INTERNAL_ERROR)


class Ending(NamedTuple):
    state: Literal["done", "failed", "cancelled", "interrupted", "moved"]
    error: str = ""


class Attempt:
    def __init__(
        self,
        dsn: str,
        submission: Submission,
        role: str,
        task: Task,
        announce: Callable[[int], None],
    ) -> None:
        """`announce` is called with the process id of the attempt's connection, to record it."""
        self.submission = submission
        self.report = Report()
        self.pid: int | None = None
        self.ending: Ending | None = None
        self._dsn, self._role = dsn, role
        self._task, self._announce = task, announce
        self._connection: psycopg.Connection[Any] | None = None
        # The notice that has said that the attempt lost a GPU, if there was one.
        self._moves: str | None = None
        self.stopped_at: float | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        """Cancels the attempt and keeps it from committing.

        Call this repeatedly until the attempt has ended, because a cancel that arrives before the
        statement starts has no effect.
        """
        self.stopped_at = self.stopped_at or time.monotonic()
        if connection := self._connection:
            with contextlib.suppress(psycopg.Error):
                connection.cancel_safe(timeout=2)

    def _run(self) -> None:
        try:
            self.ending = self._log_in_and_execute()
        except Exception as error:
            self.ending = Ending("failed", f"the runner could not handle this statement: {error!r}")

    def _log_in_and_execute(self) -> Ending:
        try:
            connection = psycopg.connect(
                self._dsn,
                user=self._role,
                application_name=f"madgpu submission {self.submission.id}",
                client_encoding="utf8",
                connect_timeout=_LOGIN_SECONDS,
                autocommit=True,
                prepare_threshold=None,
            )
        except psycopg.Error as error:
            return Ending(
                "interrupted",
                f'the runner cannot log in as "{self._role}" ({str(error).strip()}); let it do so '
                "without a password, as docs/background.md shows",
            )
        with contextlib.closing(connection):
            self._connection, self.pid = connection, connection.info.backend_pid
            try:
                self._announce(self.pid)
            except psycopg.Error as error:
                return Ending("interrupted", f"the runner lost its connection: {message_of(error)}")
            try:
                return self._execute(connection)
            except psycopg.Error as error:
                code = error.sqlstate or ""
                if self._moves:
                    return Ending("moved", self._moves)
                if code == errors.CANCELLED:
                    return Ending("cancelled", message_of(error))
                passes = connection.broken or code.startswith(_PASSING_FAULTS)
                return Ending("interrupted" if passes else "failed", message_of(error))

    def _execute(self, connection: psycopg.Connection[Any]) -> Ending:
        own = self.submission
        connection.execute("SET ROLE NONE; SET client_min_messages = notice")
        if connection.info.parameter_status("session_authorization") != self._role:
            return Ending(
                "failed",
                "the runner was logged in as a role other than the submitter; connect the runner "
                "directly to the server, without a connection pooler",
            )
        connection.execute(f"DO 'BEGIN PERFORM madgpu._begin_attempt({own.id}); END'")
        self._take_settings(connection)
        connection.add_notice_handler(self._on_notice)
        connection.execute("BEGIN READ WRITE")
        result = None if self.stopped_at else self._result(connection)
        if self.stopped_at:
            return Ending("cancelled")
        # The outcome commits together with the statement's own effects. The primary key refuses it
        # if the submission has already ended.
        connection.execute("SET ROLE NONE")
        connection.execute(
            "INSERT INTO madgpu._outcomes"
            " (id, role, state, result, epoch, epochs, progress, notices, finished_at) VALUES"
            " (%s, %s::pg_catalog.oid, 'done', %s, %s, %s, %s, %s, pg_catalog.clock_timestamp())",
            [own.id, own.role, result, *self.report.columns()],
        )
        connection.execute("COMMIT")
        return Ending("done")

    def _take_settings(self, connection: psycopg.Connection[Any]) -> None:
        own, task = self.submission, self._task
        priority = {} if task.follows_role else {"priority": own.priority}
        context = {"id": own.id, "submitted_at": own.submitted_at, **priority}
        settings = {**json.loads(task.settings or "{}"), "search_path": task.search_path}
        settings[SETTING] = json.dumps(context)
        sql = "SELECT pg_catalog.set_config(%(name)s, %(value)s, false)"
        if connection.info.server_version >= 90600:
            # Unchanged values are skipped, because a value from the server's configuration files
            # may be one that only a superuser can set.
            sql += " WHERE pg_catalog.current_setting(%(name)s, true) IS DISTINCT FROM %(value)s"
        for name, value in settings.items():
            connection.execute(sql, {"name": name, "value": value})
        # Before version 12, the server rounds a float as it prints it, unless it is told otherwise.
        rounds = connection.info.server_version < 120000 and "extra_float_digits" not in settings
        if rounds and results.returns_floats(connection, task.statement):
            connection.execute("SET extra_float_digits = 3")

    def _on_notice(self, notice: Diagnostic) -> None:
        if notice.column_name == json.dumps(MOVES):
            self._moves = notice.message_primary
        self.report = self.report.after(notice)

    def _result(self, connection: psycopg.Connection[Any]) -> str:
        """A JSON array of the statement's rows."""
        kept, size = [], 0
        for row in results.json_rows(connection, self._task.statement):
            if (size := size + len(row)) <= _LARGEST_RESULT:
                kept.append(row)
        if size > _LARGEST_RESULT:
            cut = f"the result keeps only its first {len(kept)} rows; store them in a table"
            self.report = self.report.saying("warning", cut)
        return f"[{', '.join(kept)}]"
