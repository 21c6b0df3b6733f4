"""The coordinator's coroutines need no server: here a test plays the PL/pgSQL loop."""

import types

import pytest

from madgpu.common.errors import MadgpuError
from madgpu.db.runtime import statements
from madgpu.db.runtime.call import Call
from madgpu.db.runtime.process import Process
from madgpu.db.runtime.session import Session


@pytest.fixture
def session(monkeypatch):
    # A real abort pipe is one of the server's files.
    unused = types.SimpleNamespace(close=lambda: None)
    monkeypatch.setattr("madgpu.db.runtime.call.AbortPipe", lambda: unused)
    return Session(Process(150000), None, None)


def test_messages_precede_the_next_statement_and_rows_come_back(session):
    async def function():
        session.notice("first")
        return await session.rows("SELECT $1", "a")

    call = Call(session, function)
    assert call.step(statements.Result())["notice"] == "first"
    assert call.step(statements.Result())["texts"] == ["a"]
    assert not any(call.step(statements.Result('[{"x": 1}]')).values())
    assert call.outcome()["value"] == '[{"x": 1}]'


def test_a_cancel_outranks_the_error_that_was_being_cleaned_up(session):
    async def function():
        try:
            raise MadgpuError("a mistake")
        finally:
            await session.change("clean up")

    call = Call(session, function)
    assert call.step(statements.Result())["write"] == "clean up"
    call.fail(statements.DatabaseError("57014", "cancelled"), rolled_back=True)
    assert not any(call.step(statements.Result()).values())
    assert call.outcome()["code"] == "57014"


def test_no_result_outlives_a_rollback(session):
    async def function():
        session.notice("done")
        return "stored"

    call = Call(session, function)
    call.step(statements.Result())
    call.fail(statements.DatabaseError("57014", "cancelled"), rolled_back=True)
    call.step(statements.Result())
    assert (call.outcome()["value"], call.outcome()["code"]) == (None, "57014")
