"""The cluster's hosts and GPUs, as functions and views show them."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.options import parse_options
from madgpu.db.api.background import runner_check
from madgpu.db.api.model_info import models
from madgpu.db.coordinator.jobs.cluster import Cluster, cluster_for
from madgpu.db.coordinator.jobs.hosts import ask_hosts, inventory, known_hostnames
from madgpu.db.coordinator.jobs.registry import visible
from madgpu.db.coordinator.jobs.roles import require_superuser, within_cap
from madgpu.db.runtime import process
from madgpu.db.runtime.configuration import HOSTS, Settings
from madgpu.db.runtime.session import Row, Session
from madgpu.db.segment.addresses import HELPER
from madgpu.db.segment.host_settings import settings_json
from madgpu.devices.host.allow_lists import find_gpus, listed
from madgpu.devices.host.discovery import UNIDENTIFIED
from madgpu.devices.host.settings import HostSettings
from madgpu.devices.placement.cluster import Host
from madgpu.devices.placement.described import describe
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import plan
from madgpu.protocol import requests
from madgpu.worker.workloads.keras import BACKEND_RULE, JOB_RULES, program_for

_UNGUARDED_CANCELS = {
    "check_name": "cancels",
    "ok": False,
    "detail": "this server's plpython3u hides PLy_enter_python_intepreter, so a cancel can "
    "interrupt madgpu while it cleans up",
    "hint": "use a build of plpython3u that exports this variable, as Greenplum's does",
}
_HOST_KEYS = ("cores", "memory_mb", "cache_mb", "max_cpu_workers")
_LEASE_KEYS = ("job_id", "username", "pid", "worker_pid", "fraction")


async def device_map(session: Session, options: str | None) -> list[Row]:
    placement = Placement.from_options(parse_options(options, JOB_RULES))
    cluster = await cluster_for(session, placement.workers)
    hosts = await inventory(cluster, placement, probe=True)
    placement = await within_cap(session, placement)
    return [assignment.row() for assignment in plan(cluster.segments, hosts, placement)]


def plan_devices(cluster: str | None, options: str | None) -> list[Row]:
    """Plans devices for a cluster that is described in JSON.

    This function runs no query, so it may run on any segment.
    """
    placement = Placement.from_options(parse_options(options, JOB_RULES))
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
            "throttling": gpu.throttling or None,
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
    program = program_for(parse_options(options, BACKEND_RULE))
    cluster = await cluster_for(session)
    await cluster.lock_own_tables()
    needed = {
        name: row["model"] for row in await models(session) for name in row.get("packages", ())
    }
    reports = await ask_hosts(cluster, lambda name: requests.Examine(*program, name, needed))
    if cluster.coordinator not in reports:
        own = await cluster.call({HELPER: requests.Examine(*program, None, needed)})
        reports[cluster.coordinator] = own[HELPER]
    checks = [(hostname, check) for hostname, report in reports.items() for check in report.checks]
    checks.append((cluster.coordinator, await runner_check(session)))
    if process.hides_interrupt_switch():
        checks.append((cluster.coordinator, _UNGUARDED_CANCELS))
    return [{"hostname": hostname, **check} for hostname, check in checks]


async def configure_host(session: Session, hostname: str | None, settings: str | None) -> None:
    require_superuser("configure a host")
    HostSettings.parse(settings)
    given = {k: v for k, v in (json.loads(settings or "null") or {}).items() if v is not None}
    cluster = await cluster_for(session)
    known = ["*", *await known_hostnames(cluster)]
    if hostname is None or (given and hostname not in known):
        raise MadgpuError(f"the cluster has no host {hostname!r}{suggestion(str(hostname), known)}")
    if given.get("gpus"):
        await _require_listed_gpus(cluster, hostname, given)
    await HOSTS.store(session, hostname, given)


async def _require_listed_gpus(cluster: Cluster, hostname: str, given: Settings) -> None:
    """Refuses an allow-list that names a GPU which the host lacks, or which all lack for "*"."""
    stored = {**await HOSTS.latest(cluster.session), hostname: given}

    def trial(name: str) -> requests.TrySettings:
        return requests.TrySettings(name, settings_json(stored, name))

    reports = await ask_hosts(cluster, trial)
    # A host that has no acting primary cannot be asked.
    found = {n: Host.from_json(r.host) for n, r in reports.items() if hostname in ("*", n)}
    # Any UUID may be that of a card which does not answer.
    some_unidentified = any(g.uuid.startswith(UNIDENTIFIED) for h in found.values() for g in h.gpus)
    for entry in given["gpus"]:
        is_found = any(find_gpus(entry, host.gpus) for host in found.values())
        if found and not is_found and not (some_unidentified and isinstance(entry, str)):
            name, host = next(iter(found.items()))
            others = ", like every other host," if len(found) > 1 else ""
            raise MadgpuError(
                f'{name}{others} has no GPU {entry!r}, which "gpus" names; {listed(host)}'
            )
