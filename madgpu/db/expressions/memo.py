"""A cache of what a statement looks up for its first row, and reuses for its other rows."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from madgpu.db.runtime.process import Process, statement_identity, statement_start

_MOST_ENTRIES = 10_000


class Memo(dict[Hashable, Any]):
    def __init__(self, reports: dict[Hashable, Any] | None = None) -> None:
        # The notices that the user has been given. They may outlive the memo: see `Memos.current`.
        self.reports = {} if reports is None else reports

    def is_new(self, subject: Hashable) -> bool:
        """Returns True the first time that it is asked about a subject, and False after that."""
        new, self.reports[subject] = subject not in self.reports, True
        return new

    def table(self, subject: Hashable) -> dict[Any, Any]:
        """Returns the subject's cache. A full cache is emptied, so that it cannot grow for ever."""
        table: dict[Any, Any] = self.setdefault(subject, {})
        if len(table) > _MOST_ENTRIES:
            table.clear()
        return table


class Memos:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._statement: object = None
        self._in_trigger = False
        self._started = 0
        self._memo = Memo()

    def current(self) -> Memo:
        """Returns the memo of the current statement.

        Call it before the driver takes over. The driver changes the search path, which makes the
        same statement look like a new one.
        """
        statement = statement_identity(self._process, self._in_trigger)
        if statement is None:
            # A lookup's result may change from row to row here, so nothing is cached. The record of
            # notices is kept for as long as the client's statement lasts.
            earlier, self._started = self._started, statement_start()
            reports = self._memo.reports if earlier == self._started else None
            self._statement, self._memo = None, Memo(reports)
        elif statement != self._statement:
            self._statement, self._memo = statement, Memo()
        return self._memo

    def exchange(self, subject: str, trigger_depth: int, answer: str | None) -> str | None:
        """Implements madgpu._memo: stores `answer` if it is given, and returns what is stored."""
        self._in_trigger = trigger_depth > 0
        memo = self.current()
        if answer is not None:
            memo[subject] = answer
        return memo.get(subject)
