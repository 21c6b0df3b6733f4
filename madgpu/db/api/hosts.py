"""The cluster's hosts and GPUs, as functions and views show them."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict

from madgpu.db.api.background import runner_check
from madgpu.db.api.reports import models
from madgpu.db.coordinator.cluster import cluster_for
from madgpu.db.coordinator.hosts import ask_hosts, inventory
from madgpu.db.coordinator.jobs import visible
from madgpu.db.coordinator.roles import require_superuser, within_cap
from madgpu.db.runtime.configuration import HOSTS
from madgpu.db.runtime.session import Row, Session
from madgpu.db.segment.addresses import HELPER
from madgpu.errors import MadgpuError, suggestion
from madgpu.host.settings import HostSettings
from madgpu.model.options import parse_options
from madgpu.placement.cluster import Host
from madgpu.placement.described import describe
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.placement.planner import plan
from madgpu.protocol import requests

_HOST_KEYS = ("cores", "memory_mb", "cache_mb", "max_cpu_workers")
_LEASE_KEYS = ("job_id", "username", "pid", "worker_pid", "fraction")


async def device_map(session: Session, options: str | None) -> list[Row]:
    placement = Placement.from_options(parse_options(options, PLACEMENT_RULES))
    cluster = await cluster_for(session, placement.workers)
    hosts = await inventory(cluster, placement, probe=True)
    placement = await within_cap(session, placement)
    return [assignment.row() for assignment in plan(cluster.segments, hosts, placement)]


def plan_devices(cluster: str | None, options: str | None) -> list[Row]:
    """It runs no query, so it may run on any segment."""
    placement = Placement.from_options(parse_options(options, PLACEMENT_RULES))
    return [assignment.row() for assignment in plan(*describe(cluster or "null"), placement)]


async def gpus(session: Session) -> list[Row]:
    reports = await ask_hosts(await cluster_for(session), requests.Inventory)
    return [
        {
            **asdict(gpu),
            "hostname": hostname,
            "gpu_index": gpu.index,
            "gpu_uuid": gpu.uuid,
            "gpu_name": gpu.name,
            "reason": gpu.reason or None,
            "leases": [
                {key: lease.get(key) for key in _LEASE_KEYS}
                for lease in report.leases
                if lease["uuid"] == gpu.uuid
            ],
        }
        for hostname, report in reports.items()
        for gpu in Host.from_json(report.host).gpus
    ]


async def hosts(session: Session) -> list[Row]:
    cluster = await cluster_for(session)
    segments = Counter(segment.hostname for segment in cluster.segments)
    reports = await ask_hosts(cluster, lambda name: requests.Inventory(name, cpu_percent=True))
    return [
        {
            "hostname": hostname,
            "segments": segments[hostname],
            "gpus": sum(gpu["usable"] for gpu in report.host["gpus"]),
            **{key: report.host[key] for key in _HOST_KEYS},
            "cpu_percent": report.cpu_percent,
        }
        for hostname, report in reports.items()
    ]


async def jobs(session: Session) -> list[Row]:
    return await visible(session)


async def doctor(session: Session, options: str | None) -> list[Row]:
    rules = {"backend": PLACEMENT_RULES["backend"]}
    backend = Placement.from_options(parse_options(options, rules)).backend
    cluster = await cluster_for(session)
    await cluster.lock_own_tables()
    needed = {
        name: row["model"] for row in await models(session) for name in row.get("packages", ())
    }
    reports = await ask_hosts(cluster, lambda name: requests.Examine(backend, name, needed))
    if cluster.coordinator not in reports:
        own = await cluster.call({HELPER: requests.Examine(backend, None, needed)})
        reports[cluster.coordinator] = own[HELPER]
    checks = [(hostname, check) for hostname, report in reports.items() for check in report.checks]
    checks.append((cluster.coordinator, await runner_check(session)))
    return [{"hostname": hostname, **check} for hostname, check in checks]


async def configure_host(session: Session, hostname: str | None, settings: str | None) -> None:
    require_superuser("configure a host")
    HostSettings.parse(settings)
    given = {k: v for k, v in (json.loads(settings or "null") or {}).items() if v is not None}
    known = ["*", (await cluster_for(session)).coordinator]
    if session.greenplum:
        rows = await session.rows("SELECT hostname FROM gp_segment_configuration")
        known += [row["hostname"] for row in rows]
    if hostname is None or (given and hostname not in known):
        raise MadgpuError(f"the cluster has no host {hostname!r}{suggestion(str(hostname), known)}")
    await HOSTS.store(session, hostname, given)
