"""The cluster's hosts and GPUs, as functions and views show them."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict

from madgpu import errors
from madgpu.db.coordinator.cluster import HELPER, Cluster, cluster_for
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import MadgpuError, suggestion
from madgpu.host.settings import HostSettings
from madgpu.model.options import parse_options
from madgpu.placement.cluster import Host
from madgpu.placement.described import describe
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.placement.planner import plan
from madgpu.protocol import Header


def ask_hosts(cluster: Cluster, op: str, **arguments: object) -> dict[str, Header]:
    """Asks one segment of each host."""
    first = {segment.hostname: segment.content for segment in reversed(cluster.segments)}
    orders = {content: {"hostname": hostname} for hostname, content in first.items()}
    replies = cluster.call(op, orders, arguments)
    return {hostname: replies[content].header for hostname, content in sorted(first.items())}


def inventory(cluster: Cluster, placement: Placement, probe: bool = False) -> dict[str, Host]:
    replies = ask_hosts(cluster, "inventory", cores_only=placement.device == "cpu" and not probe)
    return {hostname: Host.from_json(reply["host"]) for hostname, reply in replies.items()}


def device_map(session: Session, options: str | None) -> list[Row]:
    placement = Placement.from_options(parse_options(options, PLACEMENT_RULES))
    cluster = cluster_for(session, placement.workers)
    hosts = inventory(cluster, placement, probe=True)
    return [assignment.row() for assignment in plan(cluster.segments, hosts, placement)]


def plan_devices(described: str | None, options: str | None) -> list[Row]:
    placement = Placement.from_options(parse_options(options, PLACEMENT_RULES))
    return [assignment.row() for assignment in plan(*describe(described or "null"), placement)]


def gpus(session: Session) -> list[Row]:
    return [
        {
            **asdict(gpu),
            "hostname": hostname,
            "gpu_index": gpu.index,
            "gpu_uuid": gpu.uuid,
            "gpu_name": gpu.name,
            "reason": gpu.reason or None,
        }
        for hostname, host in inventory(cluster_for(session), Placement()).items()
        for gpu in host.gpus
    ]


def hosts(session: Session) -> list[Row]:
    cluster = cluster_for(session)
    segments = Counter(segment.hostname for segment in cluster.segments)
    return [
        {
            "hostname": hostname,
            "segments": segments[hostname],
            "gpus": sum(gpu["usable"] for gpu in reply["host"]["gpus"]),
            "cores": reply["host"]["cores"],
            "cpu_percent": reply["cpu_percent"],
        }
        for hostname, reply in ask_hosts(cluster, "inventory", cpu_percent=True).items()
    ]


def doctor(session: Session, options: str | None) -> list[Row]:
    rules = {"backend": PLACEMENT_RULES["backend"]}
    backend = Placement.from_options(parse_options(options, rules)).backend
    cluster = cluster_for(session)
    reports = ask_hosts(cluster, "examine", backend=backend, computes=True)
    if cluster.coordinator not in reports:
        order = {"backend": backend, "computes": False}
        reports[cluster.coordinator] = cluster.call("examine", {HELPER: order}, {})[HELPER].header
    return [
        {"hostname": hostname, **check}
        for hostname, report in reports.items()
        for check in report["checks"]
    ]


def configure_host(session: Session, hostname: str | None, settings: str | None) -> None:
    if session.setting("is_superuser") != "on":
        raise MadgpuError("only a superuser may configure a host", errors.NO_PRIVILEGE)
    HostSettings.parse(settings)
    given = {k: v for k, v in (json.loads(settings or "null") or {}).items() if v is not None}
    known = ["*", cluster_for(session).coordinator]
    if session.greenplum:
        known += [r["hostname"] for r in session.rows("SELECT * FROM gp_segment_configuration")]
    if hostname is None or (given and hostname not in known):
        raise MadgpuError(f"the cluster has no host {hostname!r}{suggestion(str(hostname), known)}")
    session.rows("LOCK madgpu.host_settings IN EXCLUSIVE MODE")
    session.rows("DELETE FROM madgpu.host_settings WHERE hostname = $1", hostname)
    if given:
        sql = "INSERT INTO madgpu.host_settings VALUES ($1, $2::jsonb)"
        session.rows(sql, hostname, json.dumps(given))
