"""How a process that the database starts behaves towards the server, and when it ends."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import signal
import sys
from pathlib import Path

from madgpu.common.version import VERSION

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def require_version(version: str) -> None:
    if version != VERSION:
        sys.exit(
            f"the worker has madgpu {VERSION} but the database process has {version}; "
            "run madgpu install on this host and reconnect"
        )


def spare_the_server() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.umask(0o077)
    # When the host runs out of memory the kernel should pick this process, not a backend.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    # SIGHUP's handler is C's _exit, which needs no interpreter lock and exits with the signal's
    # number, 1. That matters where the postmaster is process 1: it takes any higher status of an
    # orphan for a crash of the server.
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGHUP), libc._exit)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def exit_with_parent(parent_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGHUP))
    if os.getppid() != parent_pid:
        os._exit(0)


def exit_with_peer(connection: int) -> None:
    """Exits when the connection's other end is closed, by having the kernel send SIGHUP."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGHUP)
    fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | os.O_ASYNC)
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    if poller.poll(0):
        os._exit(0)


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends, daemons included."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def children_by_parent() -> dict[int, list[int]]:
    """The host's processes. Not every kernel lists a process's children by itself."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            status = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(status[1]), []).append(int(name))
    return children


def descendants(pid: int) -> list[int]:
    children = children_by_parent()
    found = children.get(pid, [])
    for each in found:
        found += children.get(each, [])
    return found
