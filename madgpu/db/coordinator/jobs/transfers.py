"""Moves and merges models' states among the workers. None of it passes through the coordinator."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from madgpu.db.coordinator.cluster import Cluster
from madgpu.protocol import PIECE_BYTES, Header, requests
from madgpu.protocol.requests import Loan

_ARRIVED = "arrived"


@dataclass(frozen=True)
class State:
    """A model's state, which each of the holders has in a buffer of this name."""

    holders: Sequence[int]
    buffer: str = requests.OUTGOING


async def in_pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]


def _by_host(cluster: Cluster, workers: Iterable[int]) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for worker in sorted(workers):
        hosts[cluster.hostnames[worker]].append(worker)
    return hosts


async def bring(cluster: Cluster, state: State, to: Iterable[int]) -> dict[int, list[Loan]]:
    """Gets the state to these workers' hosts, once each, and says where each can borrow it."""
    held = {cluster.hostnames[holder]: Loan(holder, state.buffer) for holder in state.holders}
    hosts = _by_host(cluster, to)
    lacking = {host: Loan(own[0], _ARRIVED) for host, own in hosts.items() if host not in held}
    if lacking:
        receivers = [loan.lender for loan in lacking.values()]
        await cluster.relay(
            {state.holders[0]: requests.SendBuffer(state.buffer, receivers, _ARRIVED)}
        )
    sources = {**held, **lacking}
    return {worker: [sources[host]] for host, own in hosts.items() for worker in own}


async def merge(
    cluster: Cluster, rows: Mapping[int, int], size: int, layout: Header, to: Collection[int]
) -> State:
    """The row-weighted mean of the states that the workers in `rows` have put out, for those `to`.

    The first worker of each host merges its host's states. Each of those then merges one slice of
    all the hosts' results, and sends it round. So a host sends less than twice the state's size.
    """
    hosts = {own[0]: own for own in _by_host(cluster, {*rows, *to}).values()}
    mergers = list(hosts)
    lenders = {merger: [w for w in own if rows.get(w)] for merger, own in hosts.items()}
    shares = {merger: [rows[worker] for worker in own] for merger, own in lenders.items()}
    scatters = {m: requests.Scatter(mergers, layout, size, m, shares[m]) for m in mergers}
    loans = {
        merger: [Loan(w, requests.OUTGOING, requests.lent_state(n)) for n, w in enumerate(own)]
        for merger, own in lenders.items()
    }
    if len(mergers) == 1:
        await cluster.call(scatters, loans)
        return State(mergers, requests.MERGED)
    await cluster.relay(scatters, loans)
    totals = [math.fsum(shares[merger]) for merger in mergers]
    holders = [merger for merger, own in hosts.items() if any(worker in to for worker in own)]
    await cluster.relay(
        {m: requests.Reduce(mergers, layout, size, m, totals, holders) for m in mergers}
    )
    return State(holders, requests.MERGED)
