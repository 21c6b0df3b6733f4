"""The SQL functions that take GPUs out of service, and put them back."""

from __future__ import annotations

import os
import time
from collections import defaultdict

from madgpu.common.errors import NOT_READY, MadgpuError, suggestion
from madgpu.common.options import boolean, parse_options, short_text
from madgpu.db.coordinator.jobs.cluster import Cluster, cluster_for
from madgpu.db.coordinator.jobs.hosts import ask_host, ask_hosts, known_hostnames
from madgpu.db.coordinator.jobs.registry import ended, registry
from madgpu.db.coordinator.jobs.roles import require_superuser
from madgpu.db.coordinator.jobs.server_files import server_name
from madgpu.db.runtime.session import Row, Session
from madgpu.devices.host import timeline
from madgpu.devices.placement.cluster import OK, Host
from madgpu.protocol import requests

# This is how long drain waits for the leases of the workers that it ends.
_EVICTION_SECONDS, _POLL_SECONDS = 5, 0.1


async def drain(
    session: Session, hostname: str | None, gpu: str | None, reason: str | None, options: str | None
) -> list[Row]:
    require_superuser("drain a GPU")
    evicts = parse_options(options, {"evict": boolean}).get("evict", False)
    reason = short_text("reason", reason) if reason else None
    cluster = await cluster_for(session)
    hostname = await _reachable(cluster, hostname)
    drained = await ask_host(cluster, hostname, requests.TakeOut(hostname, gpu, reason))
    holders = _holders(session, drained.leases)
    if evicts:
        cause = (
            f"a superuser has drained {'the GPUs' if gpu is None else f'GPU {gpu}'} of {hostname}"
        )
        await _evict(session, holders, cause + (f" ({reason})" if reason else ""))
        spared = [each["job_id"] for each in holders if each["yields"]]
        await _end_workers(cluster, hostname, requests.EndWorkers(drained.uuids, spared))
    return holders


async def undrain(session: Session, hostname: str | None, gpu: str | None) -> None:
    require_superuser("undrain a GPU")
    cluster = await cluster_for(session)
    hostname = await _reachable(cluster, hostname)
    uuids = (await ask_host(cluster, hostname, requests.PutBack(hostname, gpu))).uuids
    report = await ask_host(cluster, hostname, requests.Inventory(hostname))
    for each in Host.from_json(report.host).gpus:
        if each.uuid in uuids and each.state != OK:
            session.warning(f"GPU {each.index} of {hostname} is still {each.reason}")


async def gpu_timeline(session: Session) -> list[Row]:
    replies = await ask_hosts(await cluster_for(session), lambda _: requests.ListOutages())
    # Two hostnames of one machine report the same outages.
    outages = {
        (each["gpu_uuid"], each["started_at"]): each
        for reply in replies.values()
        for each in reply.outages
    }
    live = [job for job in registry(session).live() if job["server"] == server_name()]
    # A job that ends between the two readings is in both, and its later record is kept.
    jobs = {(job["job_id"], job["started_at"]): job for job in (*live, *await ended(session))}
    return [*outages.values(), *(row for job in jobs.values() for row in timeline.rows(job))]


async def _reachable(cluster: Cluster, hostname: str | None) -> str:
    if hostname in cluster.hostnames.values():
        return str(hostname)
    known = await known_hostnames(cluster)
    if hostname in known:
        raise MadgpuError(
            f"{hostname} has no acting primary, so madgpu cannot reach it and no job runs there; "
            "call this again once it has one",
            NOT_READY,
        )
    raise MadgpuError(f"the cluster has no host {hostname!r}{suggestion(str(hostname), known)}")


def _holders(session: Session, leases: list[Row]) -> list[Row]:
    """A row for each job that has one of the leases."""
    # A lease that was taken by hand may name any job, so that job must claim the GPU too.
    claimants = registry(session).claimants({lease["uuid"] for lease in leases})
    by_job = defaultdict(list)
    for lease in leases:
        by_job[lease["job_id"], lease.get("pid")].append(lease)
    holders = []
    for (job_id, pid), own in by_job.items():
        job = claimants.get(job_id)
        if job is None or job["pid"] != pid:
            job = {
                "job_id": job_id,
                "pid": pid,
                "username": own[0].get("username"),
                "yields": False,
            }
        holders.append({**job, "gpu_uuids": sorted({lease["uuid"] for lease in own})})
    return holders


async def _evict(session: Session, holders: list[Row], cause: str) -> None:
    """Asks the jobs that can checkpoint to move, and cancels the others. Sets their `action`."""
    registry(session).evict([job["job_id"] for job in holders if "server" in job], cause)
    for job in holders:
        job["action"] = "moves" if job.get("submission_id") else "cancelled"
        if not job["yields"] and job.get("server") == server_name() and job["pid"] != os.getpid():
            await session.value(f"SELECT pg_cancel_backend({int(job['pid'])})")


async def _end_workers(cluster: Cluster, hostname: str, request: requests.EndWorkers) -> None:
    """A cancel does not reach an idle connection, or one of another server."""
    deadline = time.monotonic() + _EVICTION_SECONDS
    while (await ask_host(cluster, hostname, request)).leases and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
