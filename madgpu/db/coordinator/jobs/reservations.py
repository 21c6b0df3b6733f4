"""This connection's reservations: jobs that go on after their call, and only hold GPUs."""

from __future__ import annotations

import contextlib

from madgpu.db.coordinator.jobs import registry
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.runtime import process
from madgpu.devices.host.keepalive import hanging_up_within
from madgpu.devices.placement.cluster import WORKER_ID_STEP
from madgpu.protocol import requests

# No other job has this many workers on a segment, so a holder's address is never another worker's.
_FIRST_HOLDER = 1_000_000

# The ids of each reservation's holders.
_holders: dict[registry.Registration, list[int]] = {}
_keepalive = contextlib.ExitStack()


def next_holder() -> int:
    """The first number that is above those of all the connection's other workers."""
    numbers = (holder // WORKER_ID_STEP + 1 for each in _holders.values() for holder in each)
    return max(numbers, default=_FIRST_HOLDER)


async def keep(group: WorkerGroup, past_commit: bool, orphan_seconds: int) -> None:
    """Lets the group's job and its workers go on after the call, until the transaction ends.

    With `past_commit`, they last until `release`, a rollback or the end of the connection.
    """
    # A worker that has answered is also watching for the end of its transaction.
    await group.ask(requests.Device())
    await group.hold(past_commit)
    registration = registry.take_over()
    _holders[registration] = list(group.workers)

    def end(committed: bool) -> None:
        if not (committed and past_commit):
            return _close(registration, "done" if committed else "cancelled")
        if registration in _holders:
            registration.abort_pipe.outlive_transaction()
            # An idle backend would take hours to notice that the network to its client is lost.
            _keepalive.close()
            _keepalive.enter_context(hanging_up_within(process.client_socket(), orphan_seconds))

    process.at_transaction_end(end)


async def confirm(cluster: Cluster) -> None:
    """Raises an error if a holder has ended, because its lease has ended with it."""
    for holders in _holders.values():
        await cluster.call(dict.fromkeys(holders, requests.Device()))


async def release(cluster: Cluster) -> None:
    for registration, holders in list(_holders.items()):
        await cluster.call(dict.fromkeys(holders, requests.Stop(keep=False)))
        _close(registration, "done")


def _close(registration: registry.Registration, state: str) -> None:
    _holders.pop(registration, None)
    if not _holders:
        _keepalive.close()
    registration.close(state)
