"""Imports a workload's libraries once, and forks a host's workers from itself.

It never sees a row or a model, and opens no device. So a fork is as clean as a new process, and may
serve any role. Each connection is greeted, may send one `Fork`, and learns how that worker ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from madgpu import protocol
from madgpu.common.errors import MadgpuError
from madgpu.common.version import VERSION
from madgpu.protocol import replies, requests
from madgpu.protocol.typed import Reply, parse
from madgpu.worker import __main__ as worker
from madgpu.worker import device, lifetime
from madgpu.worker.runtime import Runtime, runtime_of

# A job that waits for a GPU connects more often than this.
_GREETED_SECONDS = 15


def _preload(program: protocol.Program) -> type[Runtime]:
    runtime = Runtime
    # A failure is ignored here, because each worker meets it again and reports it.
    with contextlib.suppress(Exception):
        runtime = runtime_of(program.workload)
        runtime.preload(program.backend)
    return runtime


def _can_be_copied() -> bool:
    """Whether forking is safe. An import may have started threads, which would not survive."""
    return len(os.listdir("/proc/self/task")) == 1


def _show_as(command: list[str]) -> None:
    """Overwrites this process's command line, so that `ps` tells a worker from its fork server."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    if start < end:
        title = os.fsencode("\0".join(command)).ljust(end - start)[: end - start - 1]
        ctypes.memmove(start, title + b"\0", end - start)


def _become_worker(request: requests.Fork, backend: socket.socket, fresh: bool) -> NoReturn:
    listener, log, *lease = request.descriptors
    for output in (1, 2):
        os.dup2(log, output)
    os.close(log)
    os.environ.update(request.environment)
    peer = backend.detach()
    orders = {
        "launch": request.launch,
        "backend": peer,
        "listener": listener,
        "lease": lease[0] if lease else None,
    }
    kept = [descriptor for descriptor in orders.values() if isinstance(descriptor, int)]
    arguments = [VERSION, str(request.pid), json.dumps(orders)]
    command = [sys.executable, "-I", "-m", "madgpu.worker", *arguments]
    if not fresh:
        # The check of the driver may hang, and the lease must not outlast the database process.
        lifetime.exit_with_peer(peer)
        fresh = device.inherited_driver_fails(protocol.Launch(**request.launch))
    for descriptor in kept:
        os.set_inheritable(descriptor, fresh)
    if fresh:
        os.execv(sys.executable, command)
    _show_as(command)
    worker.main(*arguments)


class ForkServer:
    def __init__(self, listener: socket.socket, owner: int, ends_strays: bool) -> None:
        self._listener, self._owner, self._ends_strays = listener, owner, ends_strays
        self._fresh = not _can_be_copied()
        lifetime.adopt_orphans()
        self._greeted: list[socket.socket] = []
        # For each worker's process id: the connection to its database process, and its
        # `idle_seconds`.
        self._workers: dict[int, tuple[socket.socket, float]] = {}
        self._idle_until = time.monotonic() + _GREETED_SECONDS
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def _is_needed(self) -> bool:
        if self._workers or self._greeted:
            return True
        return time.monotonic() < self._idle_until and os.path.exists(f"/proc/{self._owner}")

    def serve(self) -> None:
        while self._is_needed():
            sockets = {s.fileno(): s for s in (self._listener, self._woken, *self._greeted)}
            poller = select.poll()
            for descriptor in sockets:
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(200):
                if sockets[descriptor] is self._listener:
                    self._greet()
                elif sockets[descriptor] is self._woken:
                    self._reap()
                else:
                    self._fork(sockets[descriptor])

    def _greet(self) -> None:
        connection, _ = self._listener.accept()
        if not protocol.same_user(connection):
            return connection.close()
        self._greeted.append(connection)
        self._idle_until = max(self._idle_until, time.monotonic() + _GREETED_SECONDS)
        _tell(connection, replies.Done())

    def _fork(self, connection: socket.socket) -> None:
        self._greeted.remove(connection)
        try:
            request = parse(protocol.receive(connection), requests.Fork)
        except (OSError, MadgpuError):
            return connection.close()
        try:
            pid = os.fork()
            if pid == 0:
                self._in_child(request, connection)
        except OSError:
            return connection.close()
        finally:
            for descriptor in request.descriptors:
                os.close(descriptor)
        self._workers[pid] = connection, request.launch["idle_seconds"]
        _tell(connection, replies.Forked(pid))

    def _in_child(self, request: requests.Fork, connection: socket.socket) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            others = [other for other, _ in self._workers.values()]
            for each in (self._listener, self._woken, self._waker, *self._greeted, *others):
                each.close()
            _become_worker(request, connection, self._fresh)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        self._woken.recv(4096)
        exited = []
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._workers:
                    exited.append((*self._workers.pop(ended[0]), ended[1]))
        if self._ends_strays:
            self._end_strays()
        for connection, idle_seconds, status in exited:
            self._idle_until = time.monotonic() + idle_seconds
            with connection:
                _tell(connection, replies.Exited(os.waitstatus_to_exitcode(status)))

    def _end_strays(self) -> None:
        """A process that a worker has left behind may hold its lease, or memory of its GPU.

        This process inherits it, and then its children in turn.
        """
        strays = set(lifetime.children_by_parent().get(os.getpid(), ())) - self._workers.keys()
        for pid in strays:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _tell(connection: socket.socket, reply: Reply) -> None:
    with contextlib.suppress(OSError):
        protocol.send(connection, reply.to_message())


def main(version: str, orders_json: str) -> None:
    orders = json.loads(orders_json)
    lifetime.spare_the_server()
    if orders["private"]:
        lifetime.exit_with_parent(orders["owner"])
    lifetime.require_version(version)
    runtime = _preload(protocol.Program(*orders["program"]))
    listener = socket.socket(fileno=orders["listener"])
    ForkServer(listener, orders["owner"], runtime.leaves_children).serve()
    # Unloading a framework takes a second, and may crash.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
