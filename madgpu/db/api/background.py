"""The SQL functions for submissions: statements that `madgpu runner` runs in the background."""

from __future__ import annotations

import json
import math
import time

from madgpu.common import errors, submissions
from madgpu.common.errors import MadgpuError
from madgpu.common.options import parse_options
from madgpu.db.coordinator.jobs import submitting
from madgpu.db.coordinator.jobs.roles import Caller, charge_to, require_superuser
from madgpu.db.coordinator.training import checkpoints
from madgpu.db.runtime import process
from madgpu.db.runtime.session import Row, Session

_POLL_SECONDS = 0.02, 0.5
_NO_RUNNER = "no runner serves this database, so submissions stay queued"
_REMEDY = "have a superuser start one with: madgpu runner --dsn dbname=NAME"


async def _runners(session: Session) -> int:
    return len(await session.rows(submissions.RUNNERS))


async def submit(session: Session, statement: str | None, options: str | None) -> int:
    given = parse_options(options, submissions.SUBMIT_RULES)
    if not (statement or "").strip(" \t\r\n;"):
        raise MadgpuError("statement is empty; give one such as SELECT * FROM madgpu.fit(...)")
    caller = await Caller.of(session)
    most = (await caller.allowance(session)).priority
    if (priority := given.get("priority", most)) > most:
        raise MadgpuError(
            f"priority {priority} is above the role's, which is {most}; ask for at most that, or "
            "have a superuser raise it with madgpu.configure_role",
            errors.NO_PRIVILEGE,
        )
    (role,) = await session.rows(
        "SELECT rolname, rolcanlogin FROM pg_roles WHERE rolname = current_user"
    )
    if not role["rolcanlogin"]:
        raise MadgpuError(
            f'a submission runs in a login of its own, and role "{role["rolname"]}" cannot log in; '
            "submit as a role that can",
            errors.NO_PRIVILEGE,
        )
    await submitting.refuse_temporary_names(session, statement or "")
    retries = given.get("retries", submissions.DEFAULT_RETRIES)
    login = "NULL" if caller.login == caller.acting else caller.login_id
    number = await session.value(
        f"SELECT madgpu._enqueue({process.role_id()}, $1, $2, {retries}, {priority}, {login},"
        f" $3::json, {'priority' not in given})",
        statement,
        await session.callers_setting("search_path"),
        json.dumps(await submitting.callers_settings(session), ensure_ascii=False),
    )
    if not await _runners(session):
        session.warning(f"{_NO_RUNNER}; {_REMEDY}")
    return int(number)


async def _look_at(session: Session, number: int) -> Row:
    await session.new_snapshot()
    await session.rows("SELECT pg_stat_clear_snapshot()::text")
    found = await session.rows(
        "SELECT state, submitted_at = now() AS is_own FROM madgpu.submissions"
        f" WHERE id = {int(number)}"
    )
    if not found:
        raise MadgpuError(f"there is no submission {number}; see madgpu.submissions")
    return found[0]


async def wait(session: Session, number: int | None, seconds: str | None) -> str:
    patience = math.inf if seconds is None else float(seconds)
    if number is None or not patience >= 0:
        raise MadgpuError("wait needs a submission's id, and seconds that are NULL, 0 or more")
    started, (shortest, longest) = time.monotonic(), _POLL_SECONDS
    found = await _look_at(session, number)
    if found["state"] not in submissions.FINAL_STATES and patience:
        await _require_visible_end(session, number, found)
    while found["state"] not in submissions.FINAL_STATES:
        waited = time.monotonic() - started
        if waited >= patience:
            break
        if session.greenplum:
            # If this wait kept its slot in the resource queue, it could hold up the cancel that
            # would end it.
            process.free_resource_queue_slot()
        time.sleep(min(patience - waited, longest, max(shortest, waited / 10)))
        found = await _look_at(session, number)
    return str(found["state"])


async def _require_visible_end(session: Session, number: int, found: Row) -> None:
    if found["is_own"]:
        raise MadgpuError(
            f"submission {number} starts only after this transaction; commit, and then wait",
            errors.NOT_READY,
        )
    if not (await session.callers_setting("transaction_isolation")).startswith("read "):
        raise MadgpuError(
            "this transaction's snapshot would never show the end; wait in one that is READ "
            "COMMITTED",
            errors.NOT_READY,
        )
    if not await _runners(session):
        session.warning(f"{_NO_RUNNER}; {_REMEDY}")


async def cancel(session: Session, number: int | None) -> bool:
    if number is None:
        return False
    for found in await session.rows(
        "SELECT role_id::int8, pg_has_role(role_id, 'USAGE') AS is_allowed"
        f" FROM madgpu.submission_details WHERE id = {int(number)}"
    ):
        if not found["is_allowed"]:
            raise MadgpuError(
                f"submission {number} is another role's; ask that role or a superuser to cancel it",
                errors.NO_PRIVILEGE,
            )
        sql = f"SELECT madgpu._conclude({int(number)}, {int(found['role_id'])}, 'cancelled', NULL)"
        return bool(await session.value(sql))
    return False


async def begin_attempt(session: Session, number: int) -> None:
    """Prepares this connection to run a submission.

    It is refused unless the connection is recorded as that submission's, which only a runner can
    do.
    """
    login = await session.value(
        "SELECT login_id::int8 FROM madgpu.submission_details"
        f" WHERE id = {int(number)} AND pid = pg_backend_pid() AND role_id = {process.login_id()}"
    )
    if login is None:
        raise MadgpuError(
            f"this connection is not running submission {number}", errors.NO_PRIVILEGE
        )
    charge_to(int(login))
    if session.greenplum:
        # If the attempt needed a slot of the resource queue, it could keep its own role's cancel
        # waiting in that queue, or could itself be kept waiting by a call of `wait`.
        process.leave_resource_queue()


async def sweep(session: Session, unfinished: list[int]) -> None:
    require_superuser("remove checkpoints")
    checkpoints.sweep(session, unfinished)


async def runner_check(session: Session) -> Row:
    """Returns doctor()'s row about runners. A runner is needed only if submissions are queued."""
    if alive := await _runners(session):
        return {"check_name": "runner", "ok": True, "detail": f"{alive} alive", "hint": None}
    waiting = await session.value("SELECT count(*) FROM madgpu.submissions WHERE state = 'queued'")
    detail = f"{_NO_RUNNER} ({waiting} now)"
    return {"check_name": "runner", "ok": not waiting, "detail": detail, "hint": _REMEDY}
