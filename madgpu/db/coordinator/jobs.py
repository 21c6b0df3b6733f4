"""This server's entries in the host's registry of jobs."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import AsyncIterator, Iterator

from madgpu import errors
from madgpu.db.runtime.process import Lifeline, client_socket
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import MadgpuError
from madgpu.host.installation import Installation, child_environment
from madgpu.host.jobs import Job, Jobs
from madgpu.host.ledger import run_directory

_OWNER_ONLY = ("model", "epoch", "epochs", "loss", "reason")

# This connection's job, if it has one.
_running: list[Job] = []


def registry(session: Session) -> Jobs:
    return Jobs(run_directory(session.installation))


def _server() -> str:
    # A server process's working directory is its data directory.
    return os.getcwd()


@contextlib.contextmanager
def _watched(installation: Installation, job: Job) -> Iterator[None]:
    """See `host/watcher.py`."""
    client = client_socket()
    script = os.path.join(installation.package_dir, "host", "watcher.py")
    with contextlib.ExitStack() as stack:
        lifeline = stack.enter_context(contextlib.closing(Lifeline()))
        # Without an interpreter no worker starts either, and that error says more.
        with contextlib.suppress(OSError):
            watcher = subprocess.Popen(
                [installation.python, "-I", "-S", script, str(client), str(os.getpid()), job.path],
                env=child_environment(),
                stdin=lifeline.readable,
                pass_fds=[client] if client >= 0 else [],
                start_new_session=True,
            )
            stack.callback(watcher.wait)
            stack.callback(watcher.kill)
        yield


@contextlib.asynccontextmanager
async def registered(session: Session, model: str | None, epochs: int | None) -> AsyncIterator[Job]:
    if _running:
        raise MadgpuError(
            "the source of one madgpu call cannot make another; store that result in a table",
            errors.NOT_SUPPORTED,
        )
    (who,) = await session.rows("SELECT current_user AS name, current_database() AS database")
    job = registry(session).register(
        _server(), os.getpid(), who["name"], who["database"], model, epochs
    )
    with job, _watched(session.installation, job):
        _running.append(job)
        try:
            yield job
        finally:
            _running.clear()


async def visible(session: Session) -> list[Row]:
    """As in pg_stat_activity, all see who runs something, and only its role sees what."""
    roles = await session.rows("SELECT rolname FROM pg_roles WHERE pg_has_role(oid, 'USAGE')")
    own = {role["rolname"] for role in roles}
    return [
        job if job["username"] in own else {**job, **dict.fromkeys(_OWNER_ONLY)}
        for job in registry(session).live()
        if job["server"] == _server()
    ]
