"""Questions to every host of the cluster."""

from __future__ import annotations

from collections.abc import Callable

from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.segment.addresses import HELPER
from madgpu.devices.placement.cluster import Host
from madgpu.devices.placement.options import Placement
from madgpu.protocol import requests
from madgpu.protocol.typed import Answer, Request


async def ask_hosts(
    cluster: Cluster, request_for: Callable[[str], Request[Answer]]
) -> dict[str, Answer]:
    """Asks one segment of each host. Both `request_for` and the result go by hostname."""
    first = {segment.hostname: segment.content for segment in reversed(cluster.segments)}
    replies = await cluster.call({content: request_for(name) for name, content in first.items()})
    return {hostname: replies[content] for hostname, content in sorted(first.items())}


async def ask_host(cluster: Cluster, hostname: str, request: Request[Answer]) -> Answer:
    """Asks the host's first segment, or the coordinator if that is all that the host has."""
    worker = next((each.content for each in cluster.segments if each.hostname == hostname), HELPER)
    return (await cluster.call({worker: request}))[worker]


async def known_hostnames(cluster: Cluster) -> list[str]:
    """The names of all hosts, including those that have only mirrors."""
    if not cluster.session.greenplum:
        return [cluster.coordinator]
    rows = await cluster.session.rows("SELECT DISTINCT hostname FROM gp_segment_configuration")
    return sorted(row["hostname"] for row in rows)


async def inventory(cluster: Cluster, placement: Placement, probe: bool = False) -> dict[str, Host]:
    cores_only = placement.device == "cpu" and not probe
    reports = await ask_hosts(cluster, lambda name: requests.Inventory(name, cores_only))
    return {hostname: Host.from_json(report.host) for hostname, report in reports.items()}
