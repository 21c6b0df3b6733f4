"""This server's entries in the host's registry of jobs."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import AsyncIterator, Sequence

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


class Registration:
    """A job's entry in the registry, and the process that watches it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._watching = contextlib.ExitStack()

    def watch(self, installation: Installation) -> None:
        """Runs `devices/host/watcher.py` beside the job, so that a lost client is noticed."""
        client, record = client_socket(), self.job.fileno()
        script = os.path.join(installation.package_dir, "devices", "host", "watcher.py")
        self.abort_pipe = self._watching.enter_context(contextlib.closing(AbortPipe()))
        # If the interpreter is missing, no worker starts either, and that error is the clearer one.
        with contextlib.suppress(OSError):
            watcher = subprocess.Popen(
                [installation.python, "-I", "-S", script, *map(str, (client, os.getpid(), record))],
                env=child_environment(),
                stdin=self.abort_pipe.readable,
                pass_fds=[each for each in (client, record) if each >= 0],
                start_new_session=True,
            )
            self._watching.callback(watcher.wait)
            self._watching.callback(watcher.kill)

    def close(self, state: str) -> OSError | None:
        """Ends the job. Returns the error if its usage could not be recorded."""
        self._watching.close()
        return self.job.close(state)


# The job of this connection's present call, if it has one.
_running: list[Registration] = []


def registry(session: Session) -> Jobs:
    return Jobs(run_directory(session.installation))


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
    state, registration = "failed", Registration(job)
    _running.append(registration)
    try:
        registration.watch(session.installation)
        yield job
        state = "done"
    except DatabaseError as error:
        state = "cancelled" if error.sqlstate == errors.CANCELLED else state
        raise
    except GeneratorExit:
        job.abandon()
        raise
    finally:
        if registration in _running and (unwritten := _running.pop().close(state)):
            session.warning(f"this job is missing from madgpu.usage: {unwritten}")


def take_over() -> Registration:
    """Lets the present call's job go on after the call. The caller must close it."""
    return _running.pop()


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
