"""Moves large values, such as a model's state, among the workers, past the coordinator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.protocol import PIECE_BYTES, requests
from madgpu.protocol.requests import Loan

_ARRIVED = "arrived"


@dataclass(frozen=True)
class State:
    """A large value, which each of the holders has in a buffer of this name."""

    holders: Sequence[int]
    buffer: str = requests.OUTGOING


async def in_pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]


def by_host(cluster: Cluster, workers: Iterable[int]) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for worker in sorted(workers):
        hosts[cluster.hostnames[worker]].append(worker)
    return hosts


async def bring(cluster: Cluster, state: State, to: Iterable[int]) -> dict[int, list[Loan]]:
    """Sends the value once to each of these workers' hosts, and says where each can borrow it."""
    held = {cluster.hostnames[holder]: Loan(holder, state.buffer) for holder in state.holders}
    hosts = by_host(cluster, to)
    lacking = {host: Loan(own[0], _ARRIVED) for host, own in hosts.items() if host not in held}
    if lacking:
        receivers = [loan.lender for loan in lacking.values()]
        send = requests.SendBuffer(state.buffer, receivers, _ARRIVED)
        await cluster.relay({state.holders[0]: send}, receivers)
    sources = {**held, **lacking}
    return {worker: [sources[host]] for host, own in hosts.items() for worker in own}
