"""Entry point of a worker: `python -m madgpu.worker VERSION BACKEND_PID ORDERS`."""

from __future__ import annotations

import contextlib
import ctypes
import json
import socket
import sys
from typing import NoReturn

from madgpu.protocol import Launch
from madgpu.worker import lifetime
from madgpu.worker.runtime import runtime_of
from madgpu.worker.server import Server

_M_ARENA_MAX = -8


def main(version: str, backend_pid: str, orders_json: str) -> NoReturn:
    """`backend_pid` is not used. It is on the command line so that `ps` shows it."""
    orders = json.loads(orders_json)
    lifetime.spare_the_server()
    lifetime.exit_with_peer(orders["backend"])
    lifetime.require_version(version)
    launch = Launch(**orders["launch"])
    # By default each thread gets a heap of its own, and each heap keeps the chunks of rows that
    # were freed in it. Only the threads that compute gain from heaps of their own.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, launch.threads)
    try:
        runtime_of(launch.workload)
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is missing, so install madgpu on this host with its dependencies")
    listener = socket.socket(fileno=orders["listener"])
    Server(launch, orders["lease"]).serve(listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
