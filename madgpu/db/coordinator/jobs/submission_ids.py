"""The counter that numbers submissions on Greenplum 6: see madgpu._count_submission."""

from __future__ import annotations

import os

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.jobs.server_files import path_of
from madgpu.db.runtime.process import database_id
from madgpu.db.runtime.session import Session
from madgpu.devices.host.ledger import Ledger

# One call raises the counter by at most this much, so that a member who claims a huge id cannot use
# up the numbers.
_LONGEST_STEP = 1000


def next_id(session: Session, highest: int) -> int:
    """Advances the counter. The caller must ask again if the result is not above `highest`."""
    if not session.process.dispatches:
        raise MadgpuError("only the coordinator numbers submissions", errors.NOT_SUPPORTED)
    directory, name = os.path.split(path_of(session, f"submissions-{database_id()}"))
    with Ledger(directory, name).locked() as counter:
        return counter.next_number(highest, _LONGEST_STEP)
