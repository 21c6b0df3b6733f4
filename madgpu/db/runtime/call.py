"""A call of a public function: a coroutine that the loop in `sql/10-driver.sql` steps.

An error that the server raises inside PL/Python's own queries can jump out through the interpreter
on Greenplum's coordinator, and corrupt it. So there PL/pgSQL runs every statement.
"""

from __future__ import annotations

import json
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.runtime.process import AbortPipe
from madgpu.db.runtime.session import Row, Session
from madgpu.db.runtime.statements import Action, DatabaseError, Result, Statement

ERROR_PREFIX = "madgpu: "
_TOO_DEEP = "the input has JSON that is nested too deeply; flatten that value, or leave it out"


def storable(text: str) -> str:
    return text.replace("\0", "").encode(errors="replace").decode()


class Call:
    def __init__(
        self,
        session: Session,
        function: Callable[[], Awaitable[Any]],
        awaited: Statement | None = None,
    ) -> None:
        """`awaited` is given if the coroutine has already run as far as that statement."""
        self._session = session
        self._coroutine = function().__await__()
        self._abort_pipe = AbortPipe()
        # The statement that the coroutine waits for, and whether the loop has been given it.
        self._awaited = awaited
        self._sent = False
        self._thrown: DatabaseError | None = None
        self._finished = False
        self._value: Any = None
        self._failure: DatabaseError | None = None

    @property
    def is_abandoned(self) -> bool:
        """Whether the call has been ended by an error that the loop could not catch."""
        return self._abort_pipe.is_cut

    def fail(self, error: DatabaseError, rolled_back: bool) -> None:
        """Has the next step raise the error in the coroutine, which can only tidy up after a
        rollback.
        """
        self._thrown = error
        if rolled_back:
            self._session.note_rollback()
            self._record(error)

    def _record(self, failure: DatabaseError) -> None:
        # The first error is the one to report, unless a cancel comes during the clean-up.
        if self._failure is None or (
            failure.sqlstate == errors.CANCELLED != self._failure.sqlstate
        ):
            self._failure = failure

    def step(self, result: Result) -> Row:
        """Takes the last step's result, and gives the row of madgpu._step: all NULL at the end."""
        if not self._finished and (self._sent or self._thrown or self._awaited is None):
            self._resume(result if self._sent else None)
        messages = self._session.messages
        statement = messages.popleft() if messages else self._awaited
        self._sent = statement is self._awaited
        row: Row = dict.fromkeys([*(action.value for action in Action), "texts", "data"])
        if statement:
            row[statement.action.value] = storable(statement.text)
            row.update(texts=list(statement.texts), data=statement.data)
        return row

    def _resume(self, result: Result | None) -> None:
        thrown, self._thrown, self._awaited = self._thrown, None, None
        try:
            coroutine = self._coroutine
            self._awaited = coroutine.throw(thrown) if thrown else coroutine.send(result)
        except StopIteration as stop:
            self._value = stop.value
        except DatabaseError as error:
            self._record(error)
        except MadgpuError as error:
            detail = ""
            if self._failure and error.__cause__ is self._failure:
                # The coroutine has put the server's error into words that say more.
                detail, self._failure = self._failure.detail, None
            self._record(DatabaseError(error.sqlstate, f"{ERROR_PREFIX}{error}", detail))
        except RecursionError:
            self._record(DatabaseError(errors.LIMIT_EXCEEDED, f"{ERROR_PREFIX}{_TOO_DEEP}"))
        except Exception as error:
            message = f"{ERROR_PREFIX}unexpected {type(error).__name__}: {error}"
            self._record(DatabaseError(errors.INTERNAL_ERROR, message, traceback.format_exc()))
        self._finished = self._awaited is None

    def outcome(self) -> Row:
        """The row of madgpu._end."""
        row: Row = dict.fromkeys(["value", "data", "code", "message", "detail", "hint"])
        value, failure = self._value, self._failure
        if failure:
            row.update(code=failure.sqlstate, message=storable(str(failure)))
            row.update(detail=storable(failure.detail) or None, hint=failure.hint or None)
        elif isinstance(value, bytes):
            row["data"] = value
        elif isinstance(value, list):
            row["value"] = json.dumps(value, ensure_ascii=False)
        else:
            row["value"] = value
        return row

    def close(self) -> None:
        """Ends the coroutine at once. Clean-up that needs a statement is skipped."""
        try:
            self._coroutine.close()
        finally:
            self._abort_pipe.close()
