"""Averages the workers' copies of a model. No copy passes through the coordinator."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.transfers import State, by_host
from madgpu.protocol import Header, requests
from madgpu.protocol.requests import Loan
from madgpu.worker.workloads.keras.messages.training import MERGED, Reduce, Scatter, lent_state


async def merge(
    cluster: Cluster, rows: Mapping[int, int], size: int, layout: Header, to: Collection[int]
) -> State:
    """Averages the states that the workers in `rows` have put out, weighted by their rows.

    The result goes to the hosts of the workers in `to`. The first worker of each host merges its
    host's states. Each of those workers then merges one slice of all the hosts' results, and sends
    it to the other hosts. So a host sends less than twice the state's size.
    """
    hosts = {own[0]: own for own in by_host(cluster, {*rows, *to}).values()}
    mergers = list(hosts)
    lenders = {merger: [w for w in own if rows.get(w)] for merger, own in hosts.items()}
    shares = {merger: [rows[worker] for worker in own] for merger, own in lenders.items()}
    scatters = {m: Scatter(mergers, layout, size, m, shares[m]) for m in mergers}
    loans = {
        merger: [Loan(w, requests.OUTGOING, lent_state(n)) for n, w in enumerate(own)]
        for merger, own in lenders.items()
    }
    if len(mergers) == 1:
        await cluster.call(scatters, loans)
        return State(mergers, MERGED)
    await cluster.relay(scatters, mergers, loans)
    totals = [math.fsum(shares[merger]) for merger in mergers]
    holders = [merger for merger, own in hosts.items() if any(worker in to for worker in own)]
    reduces = {m: Reduce(mergers, layout, size, m, totals, holders) for m in mergers}
    await cluster.relay(reduces, holders)
    return State(holders, MERGED)
