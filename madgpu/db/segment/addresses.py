"""Where a connection's workers listen, and how an error names one."""

from __future__ import annotations

import contextlib
import hashlib
import json
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.runtime.session import Session
from madgpu.devices.placement.cluster import segment_of

# The id of the coordinator's own worker, which samples a search's trials.
HELPER = -1

# These errors are about the request, so their messages do not name a segment.
USER_ERRORS = (
    errors.INVALID_PARAMETER,
    errors.BAD_DATA,
    errors.LIMIT_EXCEEDED,
    errors.FUNCTION_FAILED,
    errors.WRONG_TYPE,
)


@dataclass(frozen=True)
class Owner:
    """The connection and the role that a worker belongs to.

    Both are part of the worker's address, so no other connection or role can reach it.
    """

    # This keeps other users of the host from guessing an address.
    secret: str
    connection: object
    role: str

    @classmethod
    async def of(cls, session: Session, secret: str) -> Owner:
        number = "current_setting('gp_session_id')" if session.greenplum else "pg_backend_pid()"
        (row,) = await session.rows(f"SELECT pg_catalog.{number} AS number, current_user AS role")
        return cls(secret, row["number"], row["role"])

    def address(self, worker: int) -> str:
        identity = json.dumps([self.secret, self.connection, self.role, worker])
        return "madgpu-" + hashlib.sha256(identity.encode()).hexdigest()[:32]


def describe(worker: int, hostname: str | None = None) -> str:
    who = "the coordinator" if worker == HELPER else f"segment {segment_of(worker)}"
    return f"{who} on host {hostname or socket.gethostname()}"


@contextlib.contextmanager
def blaming(worker: int, hostname: str | None = None) -> Iterator[None]:
    try:
        yield
    except MadgpuError as error:
        if error.sqlstate in USER_ERRORS:
            raise
        raise MadgpuError(f"{describe(worker, hostname)}: {error}", error.sqlstate) from None
