"""The counter that numbers submissions on Greenplum 6: see madgpu._count_submission."""

from __future__ import annotations

import os

from madgpu import errors
from madgpu.db.coordinator.server_files import path_of
from madgpu.db.runtime.process import database_id
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.host.ledger import Ledger

# Any member can claim any highest id, and must not be able to use the numbers up.
_LONGEST_STEP = 1000


def next_id(session: Session, highest: int) -> int:
    """The result may be at most `highest`. Then ask again."""
    if not session.process.dispatches:
        raise MadgpuError("only the coordinator numbers submissions", errors.NOT_SUPPORTED)
    directory, name = os.path.split(path_of(session, f"submissions-{database_id()}"))
    with Ledger(directory, name).locked() as counter:
        return counter.next_number(highest, _LONGEST_STEP)
