"""Finds out whether a job has failed because it lost a GPU, to a fault or to an eviction."""

from __future__ import annotations

import contextlib
import time

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.submissions import MOVES
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.hosts import ask_hosts
from madgpu.db.coordinator.jobs.roles import Submission
from madgpu.db.runtime.statements import DatabaseError
from madgpu.devices.host.jobs import Job
from madgpu.devices.host.leases import SUSPECT_SECONDS
from madgpu.devices.host.monitors import SELF_TEST_SECONDS
from madgpu.protocol import requests

# A user who is waiting for the error waits at most this long for a self-test.
_FOREGROUND_SECONDS = 5
_POLL_SECONDS = 0.1


async def report(cluster: Cluster, job: Job, real_gpus: list[str], error: Exception) -> None:
    """Tells the caller of a lost GPU. A runner that is told so starts the job again elsewhere.

    For an evicted job it raises a cancel, which replaces the error about its killed workers.
    """
    session, is_background = cluster.session, Submission.this() is not None
    cause = eviction = None
    with contextlib.suppress(MadgpuError, DatabaseError):
        cause = eviction = job.eviction()
        if eviction:
            # If the eviction's cancel is still pending, it must interrupt this query, and not the
            # message below.
            await session.value("SELECT 1")
        elif real_gpus and getattr(error, "sqlstate", None) != errors.CANCELLED:
            seconds = SUSPECT_SECONDS + SELF_TEST_SECONDS if is_background else _FOREGROUND_SECONDS
            cause = await _faults(cluster, requests.AskFaults(job.job_id, real_gpus), seconds)
    if cause and is_background:
        session.notice(f"this job moves, because {cause}", progress=MOVES)
    elif cause:
        session.warning(f"this job has ended because {cause}")
    if eviction:
        raise DatabaseError(errors.CANCELLED, f"canceling statement because {eviction}")


async def _faults(cluster: Cluster, request: requests.AskFaults, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while True:
        replies = await ask_hosts(cluster, lambda _: request)
        faults = [
            f"{uuid} on {hostname} is faulty: {reason}"
            for hostname, reply in replies.items()
            for uuid, reason in reply.by_uuid.items()
        ]
        is_pending = any(reply.is_pending for reply in replies.values())
        if faults or not is_pending or time.monotonic() > deadline:
            return "; ".join(faults)
        time.sleep(_POLL_SECONDS)
