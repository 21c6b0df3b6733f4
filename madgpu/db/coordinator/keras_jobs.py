"""Starts jobs of the Keras workload."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from madgpu.db.coordinator.jobs.cluster import Cluster, cluster_for
from madgpu.db.coordinator.jobs.hosts import ask_hosts
from madgpu.db.coordinator.jobs.worker_group import Threads, WorkerGroup, running_job
from madgpu.db.runtime.session import Session
from madgpu.devices.placement.options import Placement
from madgpu.protocol import requests
from madgpu.worker.workloads.keras import program_for


async def preload_early(cluster: Cluster, options: Mapping[str, Any]) -> bool:
    """Lets the hosts import the framework while the source is surveyed.

    Returns whether a host was cold, so that the job's workers will start late.
    """
    program = program_for(options)
    # PyTorch is imported differently for a GPU, and the devices are not known yet.
    if program.backend == "torch" and options.get("device") != "cpu":
        return False
    warm = await ask_hosts(cluster, lambda _: requests.Preload(*program, wait=False))
    return not all(each.yes for each in warm.values())


def keras_job(
    cluster: Cluster,
    options: Mapping[str, Any],
    model: str | None,
    epochs: int | None = None,
    threads: Threads = "share",
) -> contextlib.AbstractAsyncContextManager[WorkerGroup]:
    program = program_for(options)
    # Only TensorFlow is faster with fewer threads for a small network.
    threads = threads if program.backend == "tensorflow" else "share"
    return running_job(cluster, Placement.from_options(options), program, model, epochs, threads)


@contextlib.asynccontextmanager
async def cpu_worker(session: Session, model: str) -> AsyncIterator[tuple[WorkerGroup, int]]:
    """A job of one worker, for work on a model that takes no rows."""
    cluster = await cluster_for(session)
    first, *others = (segment.content for segment in cluster.segments)
    async with keras_job(cluster, {"device": "cpu"}, model, threads="either") as group:
        await group.start(idle=others)
        yield group, first
