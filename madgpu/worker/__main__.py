"""Entry point of a worker: `python -m madgpu.worker VERSION PARENT_PID ORDERS`."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
import socket
import sys

import madgpu
from madgpu.protocol import Launch

_PR_SET_PDEATHSIG = 1


def _exit_with_parent(parent_pid: int) -> None:
    # The handler is C's _exit, so it needs no interpreter lock, and the status is SIGHUP's
    # number, 1. A postmaster that is process 1 takes any higher status of an orphan for a crash.
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGHUP), libc._exit)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGHUP))
    if os.getppid() != parent_pid:
        os._exit(0)


def _spare_the_server() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.umask(0o077)
    # When the host runs out of memory the kernel should pick this process, not a backend.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def main(version: str, parent_pid: str, orders_json: str) -> None:
    if version != madgpu.__version__:
        sys.exit(
            f"the worker has madgpu {madgpu.__version__} but the database process has {version}; "
            "run madgpu install on this host and reconnect"
        )
    _exit_with_parent(int(parent_pid))
    _spare_the_server()
    # Imported last: NumPy takes a while, and the parent may die meanwhile.
    from madgpu.worker.server import Server

    orders = json.loads(orders_json)
    listener = socket.socket(fileno=orders["listener"])
    Server(Launch(**orders["launch"]), orders["lease"]).serve(listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
