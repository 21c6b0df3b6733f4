"""The runner's loop. All lasting state is in the database, so a runner may die at any moment."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator

import psycopg
from psycopg.conninfo import make_conninfo

from madgpu.client.session import message_of
from madgpu.runner.attempt import Attempt, Ending
from madgpu.runner.report import Report
from madgpu.runner.submissions import Submission, Submissions
from madgpu.runner.turns import to_start

_POLL_SECONDS = 0.25
_REPORT_SECONDS, _EXPIRY_SECONDS = 0.5, 600
_LONGEST_PAUSE_SECONDS, _CANCEL_SECONDS, _STOP_SECONDS = 60, 5, 10

_log = logging.getLogger("madgpu.runner")


class Runner:
    def __init__(self, dsn: str, max_jobs: int) -> None:
        self._dsn, self._max_jobs = dsn, max_jobs
        self.stopping = threading.Event()
        self._store: Submissions | None = None
        # These three are keyed by the submission's id.
        self._attempts: dict[int, Attempt] = {}
        self._noted: dict[int, tuple[int | None, Report]] = {}
        self._not_before: dict[int, float] = {}
        # The submissions whose checkpoints the last sweep left.
        self._spared: set[int] | None = None
        self._next_report = self._next_expiry = 0.0
        self._trouble: str | None = "starting"

    def serve(self, is_wanted: Callable[[], bool]) -> None:
        while is_wanted() and not self.stopping.is_set():
            self._guarded(self._tick)
            time.sleep(1 if self._trouble else _POLL_SECONDS)
        self.stopping.set()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._attempts and time.monotonic() < deadline:
            for attempt in self._attempts.values():
                attempt.stop()
            time.sleep(_POLL_SECONDS)
            self._guarded(self._collect)
        if self._store:
            self._store.connection.close()

    def _guarded(self, work: Callable[[Submissions], None]) -> None:
        """Does the work, and logs a database error instead of raising it.

        The runner thus survives a restart, a failover, or a database that does not have madgpu yet.
        """
        try:
            self._store = self._store or Submissions(self._dsn)
            work(self._store)
        except psycopg.Error as error:
            if self._store and self._store.connection.closed:
                self._store = None
            if self._trouble != (trouble := message_of(error)):
                _log.warning("waiting for the database: %s", trouble)
            self._trouble = trouble
        else:
            if self._trouble:
                _log.info("serving submissions")
            self._trouble = None

    def _tick(self, store: Submissions) -> None:
        self._collect(store)
        # The connections are read first, so that an attempt that commits between the two queries is
        # not mistaken for a lost one.
        connected = store.connected()
        unfinished = {each.id: each for each in store.unfinished()}
        for number in self._attempts.keys() - unfinished.keys():
            (attempt := self._attempts[number]).stop()
            # A statement can catch a cancel, so its connection is terminated if it goes on.
            if time.monotonic() - (attempt.stopped_at or 0) > _CANCEL_SECONDS:
                store.terminate(attempt.submission, attempt.pid)
        self._report(store)
        if not store.leads():
            return
        elsewhere = [each for each in unfinished.values() if f"{each.role}/{each.id}" in connected]
        busy = {
            each.id: each for each in (*elsewhere, *(a.submission for a in self._attempts.values()))
        }
        queued = [each for each in unfinished.values() if each.id not in busy]
        self._start(store, queued, list(busy.values()))
        self._tidy(store, {*unfinished, *busy})

    def _report(self, store: Submissions) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            for attempt in self._attempts.values():
                self._note(store, attempt)

    def _note(self, store: Submissions, attempt: Attempt) -> None:
        if self._noted.get(attempt.submission.id) != (news := (attempt.pid, attempt.report)):
            with _unless_refused(attempt.submission):
                store.note(attempt.submission, *news)
            self._noted[attempt.submission.id] = news

    def _collect(self, store: Submissions) -> None:
        for number, attempt in list(self._attempts.items()):
            if attempt.ending:
                self._note(store, attempt)
                with _unless_refused(attempt.submission):
                    self._end(store, attempt.submission, attempt.ending)
                    del self._attempts[number], self._noted[number]

    def _end(self, store: Submissions, submission: Submission, ending: Ending) -> None:
        # The error is not logged, because only the submission's owner may see it.
        _log.info(
            "submission %d, attempt %d: %s", submission.id, submission.attempts + 1, ending[0]
        )
        if self.stopping.is_set() and ending.state in ("cancelled", "interrupted"):
            store.end_attempt(submission, "its runner was stopped", excused=True)
        elif ending.state == "moved":
            store.end_attempt(submission, ending.error, excused=True)
        elif ending.state == "interrupted":
            store.end_attempt(submission, ending.error, excused=False)
            pause = min(_LONGEST_PAUSE_SECONDS, 2 ** (submission.attempts - submission.excused) - 1)
            self._not_before[submission.id] = time.monotonic() + pause
        elif ending.state != "done":
            store.conclude(submission, ending.state, ending.error)

    def _start(self, store: Submissions, queued: list[Submission], busy: list[Submission]) -> None:
        now = time.monotonic()
        self._not_before = {number: at for number, at in self._not_before.items() if at > now}
        roles = store.roles({each.role for each in queued}) if queued else {}
        ready = []
        for each in queued:
            role, error = roles.get(each.role), None
            if not (role and role.can_log_in):
                error = "its role was dropped, or may not log in any more"
            elif each.is_exhausted:
                cause = each.error or "its runner or the server was lost"
                error = f"{cause}\nThat was attempt {each.attempts}, and retries is {each.retries}."
            elif role.has_room and each.id not in self._not_before:
                ready.append(each)
            if error:
                with _unless_refused(each):
                    store.conclude(each, "failed", error)
        for each in to_start(ready, busy, self._max_jobs, store.queues() if ready else {}):
            with _unless_refused(each):
                task = store.task_of(each)
                if store.begin_attempt(each):
                    # Without dbname, the attempt would connect to the database named after its
                    # role.
                    dsn = make_conninfo(self._dsn, dbname=store.connection.info.dbname)
                    announce = functools.partial(store.name_connection, each)
                    name = roles[each.role].name
                    self._attempts[each.id] = Attempt(dsn, each, name, task, announce)

    def _tidy(self, store: Submissions, needed: set[int]) -> None:
        if self._spared is None or self._spared - needed:
            store.sweep(sorted(needed))
        self._spared = needed
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS
            store.expire()


@contextlib.contextmanager
def _unless_refused(submission: Submission) -> Iterator[None]:
    """Logs a refused update of one submission, so that the others are still served.

    For example, a cancel that is not yet committed keeps the submission's outcome locked.
    """
    try:
        yield
    except (psycopg.errors.LockNotAvailable, psycopg.DataError) as error:
        _log.warning("submission %d cannot be updated: SQLSTATE %s", submission.id, error.sqlstate)
