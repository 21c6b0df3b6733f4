"""Ties a worker to its job, so that it exits even if nobody is left to stop it.

It exits when the job's transaction aborts, and when the network to the coordinator is lost.
"""

from __future__ import annotations

import contextlib

from madgpu.common.errors import WORKER_FAILED, MadgpuError
from madgpu.db.runtime.process import AbortPipe, Process, at_transaction_end, client_socket
from madgpu.devices.host import monitors, workers
from madgpu.devices.host.keepalive import hanging_up_within

# The pipe of each tied worker, by its address. Greenplum's reader processes have no pipe.
_ties: dict[str, AbortPipe | None] = {}
# All the workers share one socket to the coordinator, so its probes last until the last is untied.
_keepalive = contextlib.ExitStack()


def tie(address: str, process: Process, orphan_seconds: int) -> list[int]:
    """Returns the descriptors whose hang-up ends the worker."""
    untie(address)
    pipe = _ties[address] = AbortPipe() if process.keeps_transaction else None
    descriptors = [pipe.readable] if pipe else []
    if process.content >= 0:
        _keepalive.close()
        _keepalive.enter_context(hanging_up_within(client_socket(), orphan_seconds))
        descriptors.append(client_socket())
    return descriptors


def untie(address: str) -> None:
    if pipe := _ties.pop(address, None):
        pipe.close()
    if not _ties:
        _keepalive.close()


def hold(address: str, past_commit: bool) -> None:
    """Stops a tied worker when the transaction ends, so that its GPU is free when COMMIT returns.

    With `past_commit`, only a rollback stops it.
    """
    pipe = _ties.get(address)
    if pipe is None:
        raise MadgpuError(
            "this process cannot hold GPUs for the transaction; call reserve in a statement of "
            "its own",
            WORKER_FAILED,
        )

    def end(committed: bool) -> None:
        if _ties.get(address) is not pipe:
            return
        if committed and past_commit:
            pipe.outlive_transaction()
        else:
            workers.stop([address])
            monitors.wait_for([address])
            untie(address)

    at_transaction_end(end)
