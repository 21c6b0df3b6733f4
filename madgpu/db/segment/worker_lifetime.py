"""Ties a worker to its job, so that it exits even if nobody is left to stop it.

It exits when the job's transaction aborts, and when the network to the coordinator is lost.
"""

from __future__ import annotations

import contextlib

from madgpu.db.runtime.process import AbortPipe, Process, client_socket
from madgpu.devices.host.keepalive import hanging_up_within

_ties: dict[str, contextlib.ExitStack] = {}


def tie(address: str, process: Process, orphan_seconds: int) -> list[int]:
    """Returns the descriptors whose hang-up ends the worker."""
    untie(address)
    stack = _ties[address] = contextlib.ExitStack()
    descriptors = []
    if process.keeps_transaction:
        descriptors.append(stack.enter_context(contextlib.closing(AbortPipe())).readable)
    if process.content >= 0:
        stack.enter_context(hanging_up_within(client_socket(), orphan_seconds))
        descriptors.append(client_socket())
    return descriptors


def untie(address: str) -> None:
    if address in _ties:
        _ties.pop(address).close()
