"""The runner's own connection, and what it reads and writes through it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.rows import class_row

from madgpu.common.errors import NO_PRIVILEGE, MadgpuError
from madgpu.common.submissions import RUNNER, RUNNERS
from madgpu.runner.report import Report

KEPT_DAYS, KEPT_SUBMISSIONS = 30, 10_000

_SETTINGS = (
    "SET search_path = pg_catalog, pg_temp; SET default_transaction_isolation = 'read committed';"
    # A user's open transaction must not hold the runner up.
    " SET lock_timeout = '1s'; SET statement_timeout = '60s'"
)
_UNFINISHED = """
SELECT s.id, s.role, s.retries, s.priority,
    floor(extract(epoch FROM submitted_at))::int8 AS submitted_at,
    coalesce(p.attempts, 0) AS attempts, coalesce(p.excused, 0) AS excused, p.error
FROM madgpu._submissions s
LEFT JOIN madgpu._outcomes o ON (o.id, o.role) = (s.id, s.role)
LEFT JOIN madgpu._progress p ON p.id = s.id
WHERE o.id IS NULL ORDER BY s.id
"""
_ROLES = """
SELECT r.oid, rolname AS name, rolcanlogin AS can_log_in,
    (rolsuper OR rolconnlimit < 0
        OR rolconnlimit > (SELECT count(*) FROM pg_stat_activity WHERE usesysid = r.oid))
    AND (SELECT count(datid) FROM pg_stat_activity) < current_setting('max_connections')::int
        - current_setting('superuser_reserved_connections')::int AS has_room
FROM pg_roles r WHERE r.oid = ANY (%s::oid[])
"""
_QUEUES = """
SELECT r.oid, q.oid, rsqcountlimit::int FROM pg_roles r JOIN pg_resqueue q ON q.oid = rolresqueue
WHERE rsqcountlimit > 0 AND NOT rolsuper
"""
_HAS_QUEUES = """
SELECT 1 FROM pg_settings WHERE name = 'gp_resource_manager' AND setting = 'queue'
"""
# Submissions are counted for each role, so that one role's cannot push out another's.
_EXPIRED = """
SELECT id FROM (
    SELECT s.id, finished_at, row_number() OVER (PARTITION BY s.role ORDER BY s.id DESC) AS age
    FROM madgpu._submissions s JOIN madgpu._outcomes o ON (o.id, o.role) = (s.id, s.role)
) AS finished WHERE age > %s OR finished_at < now() - %s * interval '1 day'
"""


@dataclass(frozen=True)
class Submission:
    id: int
    role: int
    retries: int
    priority: int
    submitted_at: int
    attempts: int
    excused: int
    # The error of the last attempt.
    error: str | None

    @property
    def is_exhausted(self) -> bool:
        return self.attempts - self.excused > self.retries


@dataclass(frozen=True)
class Task:
    """What a submission runs. It is a user's input, so only the attempt's own thread parses it."""

    statement: str
    search_path: str
    # A JSON object of the server's settings.
    settings: str | None
    follows_role: bool | None


@dataclass(frozen=True)
class Role:
    oid: int
    name: str
    can_log_in: bool
    # Whether the server would accept one more connection from this role.
    has_room: bool


@dataclass(frozen=True)
class Queue:
    oid: int
    active_statements: int


class Submissions:
    def __init__(self, dsn: str) -> None:
        self.connection = psycopg.connect(
            dsn,
            autocommit=True,
            application_name=RUNNER,
            client_encoding="utf8",
            prepare_threshold=None,
        )
        if self.connection.info.parameter_status("is_superuser") != "on":
            self.connection.close()
            raise MadgpuError(
                "the runner must connect as a superuser; name one in --dsn", NO_PRIVILEGE
            )
        self.connection.execute(_SETTINGS)
        self._run("SELECT set_config(name, 'off', false) FROM pg_settings WHERE name = 'optimizer'")
        self._has_queues = bool(self._run(_HAS_QUEUES).rowcount)

    def _run(self, sql: str, *parameters: Any) -> psycopg.Cursor[Any]:
        return self.connection.execute(sql, parameters or None)

    def leads(self) -> bool:
        """Whether this is the oldest runner.

        Only that one starts attempts, and the others stand by.
        """
        (oldest,) = self._run(f"{RUNNERS} ORDER BY backend_start, pid LIMIT 1")
        return bool(oldest[0] == self.connection.info.backend_pid)

    def unfinished(self) -> list[Submission]:
        with self.connection.cursor(row_factory=class_row(Submission)) as cursor:
            return cursor.execute(_UNFINISHED).fetchall()

    def connected(self) -> set[str]:
        """The attempts that have a connection now, each as "role's oid/submission's id"."""
        return {row[0] for row in self._run("TABLE madgpu._attempts")}

    def roles(self, oids: set[int]) -> dict[int, Role]:
        with self.connection.cursor(row_factory=class_row(Role)) as cursor:
            return {role.oid: role for role in cursor.execute(_ROLES, [list(oids)])}

    def task_of(self, submission: Submission) -> Task:
        sql = (
            "SELECT statement, search_path, settings::text, follows_role FROM madgpu._submissions"
            " WHERE id = %s"
        )
        return Task(*next(self._run(sql, submission.id)))

    def queues(self) -> dict[int, Queue]:
        """Each role's resource queue on Greenplum, if that queue limits active statements."""
        if not self._has_queues:
            return {}
        return {role: Queue(*queue) for role, *queue in self._run(_QUEUES)}

    def begin_attempt(self, submission: Submission) -> bool:
        """Records a new attempt. Returns False if another runner has just begun one."""
        if submission.attempts:
            sql = (
                "UPDATE madgpu._progress SET attempts = attempts + 1, error = NULL"
                " WHERE id = %s AND attempts = %s"
            )
            return bool(self._run(sql, submission.id, submission.attempts).rowcount)
        sql = "INSERT INTO madgpu._progress (id, attempts, started_at) VALUES (%s, 1, now())"
        try:
            return bool(self._run(sql, submission.id).rowcount)
        except psycopg.errors.UniqueViolation:
            return False

    def name_connection(self, submission: Submission, pid: int) -> None:
        self._run("UPDATE madgpu._progress SET pid = %s WHERE id = %s", pid, submission.id)

    def note(self, submission: Submission, pid: int | None, report: Report) -> None:
        self._run(
            "UPDATE madgpu._progress SET pid = %s, epoch = coalesce(%s, epoch),"
            " epochs = coalesce(%s, epochs), progress = %s::json, notices = %s WHERE id = %s",
            pid,
            *report.columns(),
            submission.id,
        )

    def end_attempt(self, submission: Submission, error: str, excused: bool) -> None:
        sql = (
            "UPDATE madgpu._progress SET pid = NULL, error = %s, excused = excused + %s"
            " WHERE id = %s"
        )
        self._run(sql, error, int(excused), submission.id)

    def conclude(self, submission: Submission, state: str, error: str) -> None:
        sql = "SELECT madgpu._conclude(%s, %s::oid, %s, %s)"
        self._run(sql, submission.id, submission.role, state, error)

    def terminate(self, submission: Submission, pid: int | None) -> None:
        sql = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND usesysid = %s::oid"
        if self._run(sql, pid, submission.role).rowcount:
            self._run("SELECT pg_terminate_backend(%s)", pid)

    def sweep(self, unfinished: list[int]) -> None:
        self._run("SELECT madgpu._sweep(%s::int8[])", unfinished)

    def expire(self) -> None:
        if expired := [row[0] for row in self._run(_EXPIRED, KEPT_SUBMISSIONS, KEPT_DAYS)]:
            with self.connection.transaction():
                for table in ("_submissions", "_outcomes", "_progress"):
                    self._run(f"DELETE FROM madgpu.{table} WHERE id = ANY (%s)", expired)
        # Greenplum has no autovacuum.
        self._run("VACUUM madgpu._progress")
