"""This server's entries in the host's registry of jobs."""

from __future__ import annotations

import datetime
import os

from madgpu.db.runtime.session import Row, Session
from madgpu.host.jobs import Job, Jobs
from madgpu.host.ledger import run_directory

_OWNER_ONLY = ("model", "epoch", "epochs", "loss", "reason")


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat()


def registry(session: Session) -> Jobs:
    return Jobs(run_directory(session.installation))


def _server() -> str:
    # A backend's working directory is its server's data directory.
    return os.getcwd()


def register(session: Session, model: str | None, epochs: int | None) -> Job:
    (who,) = session.rows("SELECT current_user AS name, current_database() AS database")
    return registry(session).register(
        _server(), os.getpid(), who["name"], who["database"], model, epochs
    )


def jobs(session: Session) -> list[Row]:
    """As in pg_stat_activity, all see who runs something, and only its role sees what."""
    roles = session.rows("SELECT rolname FROM pg_roles WHERE pg_has_role(oid, 'USAGE')")
    own = {role["rolname"] for role in roles}
    return [
        {
            **job,
            **({} if job["username"] in own else dict.fromkeys(_OWNER_ONLY)),
            "started_at": timestamp(job["started_at"]),
        }
        for job in registry(session).live()
        if job["server"] == _server()
    ]
