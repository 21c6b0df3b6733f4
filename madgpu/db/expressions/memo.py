"""What a statement finds out for its first row, and need not find out again for the others."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from madgpu.db.runtime.process import Process, statement_identity

_MOST_ENTRIES = 10_000


class Memo(dict[Hashable, Any]):
    def is_new(self, subject: Hashable) -> bool:
        """True once."""
        new, self[subject] = subject not in self, True
        return new

    def table(self, subject: Hashable) -> dict[Any, Any]:
        """One that does not grow with the statement's rows for ever."""
        table: dict[Any, Any] = self.setdefault(subject, {})
        if len(table) > _MOST_ENTRIES:
            table.clear()
        return table


class Memos:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._statement: object = None
        self._in_trigger = False
        self._memo = Memo()

    def current(self) -> Memo:
        """Ask before the driver takes over: with its search path, it seems another statement."""
        statement = statement_identity(self._process, self._in_trigger)
        if statement is None or statement != self._statement:
            self._statement, self._memo = statement, Memo()
        return self._memo

    def exchange(self, subject: str, trigger_depth: int, answer: str | None) -> str | None:
        """See madgpu._memo."""
        self._in_trigger = trigger_depth > 0
        memo = self.current()
        if answer is not None:
            memo[subject] = answer
        return memo.get(subject)
