"""This server's entries in the host's registry of jobs."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.jobs.roles import Caller, Submission
from madgpu.db.coordinator.jobs.server_files import path_of, server_name
from madgpu.db.runtime.process import AbortPipe, client_socket
from madgpu.db.runtime.session import Row, Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.devices.host.installation import Installation, child_environment
from madgpu.devices.host.jobs import Job, Jobs
from madgpu.devices.host.ledger import run_directory

_OWNER_ONLY = ("model", "epoch", "epochs", "loss", "reason")
_JOURNAL = "usage.jsonl"

# This connection's job, if it has one.
_running: list[Job] = []


def registry(session: Session) -> Jobs:
    return Jobs(run_directory(session.installation))


@contextlib.contextmanager
def _watched(installation: Installation, job: Job) -> Iterator[None]:
    """Runs `devices/host/watcher.py` beside the job, so that a lost client is noticed."""
    client = client_socket()
    script = os.path.join(installation.package_dir, "devices", "host", "watcher.py")
    arguments = client, os.getpid(), job.fileno()
    with contextlib.ExitStack() as stack:
        abort_pipe = stack.enter_context(contextlib.closing(AbortPipe()))
        # If the interpreter is missing, no worker starts either, and that error is the clearer one.
        with contextlib.suppress(OSError):
            watcher = subprocess.Popen(
                [installation.python, "-I", "-S", script, *map(str, arguments)],
                env=child_environment(),
                stdin=abort_pipe.readable,
                pass_fds=[each for each in (client, job.fileno()) if each >= 0],
                start_new_session=True,
            )
            stack.callback(watcher.wait)
            stack.callback(watcher.kill)
        yield


@contextlib.asynccontextmanager
async def registered(
    session: Session, model: str | None, epochs: int | None, caller: Caller
) -> AsyncIterator[Job]:
    if _running:
        raise MadgpuError(
            "the source of one madgpu call cannot make another; store that result in a table",
            errors.NOT_SUPPORTED,
        )
    database = await session.value("SELECT current_database()")
    submission, journal = Submission.this(), None
    try:
        journal = path_of(session, _JOURNAL)
    except MadgpuError as error:
        session.warning(f"this job will be missing from madgpu.usage: {error}")
    job = registry(session).register(
        server_name(),
        os.getpid(),
        caller.login,
        database,
        model,
        epochs,
        arrived=submission.submitted_at if submission else None,
        journal_path=journal,
        acting_role=None if caller.acting == caller.login else caller.acting,
    )
    state = "failed"
    try:
        with _watched(session.installation, job):
            _running.append(job)
            yield job
        state = "done"
    except DatabaseError as error:
        state = "cancelled" if error.sqlstate == errors.CANCELLED else state
        raise
    except GeneratorExit:
        job.abandon()
        raise
    finally:
        _running.clear()
        if unwritten := job.close(state):
            session.warning(f"this job is missing from madgpu.usage: {unwritten}")


async def _masked(session: Session, jobs: Sequence[Row]) -> list[Row]:
    """Hides the details of other roles' jobs. As in pg_stat_activity, all can see who runs one."""
    roles = await session.rows("SELECT rolname FROM pg_roles WHERE pg_has_role(oid, 'USAGE')")
    own, hidden = {role["rolname"] for role in roles}, dict.fromkeys(_OWNER_ONLY)
    return [
        job if own & {job["username"], job.get("acting_role")} else {**job, **hidden}
        for job in jobs
    ]


async def visible(session: Session) -> list[Row]:
    live = registry(session).live()
    return await _masked(session, [job for job in live if job["server"] == server_name()])


async def ended(session: Session) -> list[Row]:
    return await _masked(session, registry(session).ended(path_of(session, _JOURNAL)))
