"""Questions to every host of the cluster."""

from __future__ import annotations

from collections.abc import Callable

from madgpu.db.coordinator.jobs.cluster import Cluster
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


async def inventory(cluster: Cluster, placement: Placement, probe: bool = False) -> dict[str, Host]:
    cores_only = placement.device == "cpu" and not probe
    reports = await ask_hosts(cluster, lambda name: requests.Inventory(name, cores_only))
    return {hostname: Host.from_json(report.host) for hostname, report in reports.items()}
