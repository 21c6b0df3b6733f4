"""A job of one worker, for work on a model that takes no rows."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.worker_group import WorkerGroup, running_job
from madgpu.db.runtime.session import Session
from madgpu.placement.options import Placement


@contextlib.asynccontextmanager
async def cpu_worker(session: Session, model: str) -> AsyncIterator[tuple[WorkerGroup, int]]:
    cluster = await cluster_for(session)
    first, *others = (segment.content for segment in cluster.segments)
    async with running_job(cluster, Placement(device="cpu"), model, threads="either") as group:
        await group.start(idle=others)
        yield group, first
