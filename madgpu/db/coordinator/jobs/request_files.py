"""How each of Greenplum's segments gets only its own request.

Greenplum sends a statement's text and parameters to every segment, but a row to only one. Rows can
leave the coordinator only from a second process there, so that process reads them from a file.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from madgpu.common.errors import DISK_FULL, MadgpuError
from madgpu.db.coordinator.jobs.server_files import path_of
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import HELPER, Owner


def _path(session: Session, owner: Owner) -> Path:
    """No other connection or role can name this file."""
    return Path(path_of(session, f"{owner.address(HELPER)}-requests"))


@contextlib.contextmanager
def offered(session: Session, owner: Owner, envelopes: Mapping[int, str]) -> Iterator[None]:
    """Keeps the file for the length of a statement. The envelopes go by their segments' keys."""
    path = _path(session, owner)
    try:
        try:
            path.write_text(json.dumps(list(envelopes.items())))
        except OSError as error:
            raise MadgpuError(
                f"the coordinator cannot write {path} ({error.strerror}); make room there, or give "
                "madgpu install another --cache-dir",
                DISK_FULL,
            ) from None
        yield
    finally:
        path.unlink(missing_ok=True)


async def read(session: Session, secret: str) -> str:
    """Returns a JSON array with a key and an envelope for each segment that has a request."""
    try:
        return _path(session, await Owner.of(session, secret)).read_text()
    except FileNotFoundError:
        raise MadgpuError("this connection has no requests for the segments") from None
