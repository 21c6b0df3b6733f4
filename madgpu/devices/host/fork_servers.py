"""Finds or starts the process that workers are forked from: see `worker/fork_server.py`."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, ClassVar

from madgpu import protocol
from madgpu.common import memory_file
from madgpu.common.errors import WORKER_FAILED, MadgpuError
from madgpu.devices.host.installation import Installation, child_environment
from madgpu.protocol import Program

Pause = Callable[[], Awaitable[None]]

POLL_MS = 100
# A fork server may exit just as we connect. One that another connection started may also fail.
_ATTEMPTS = 3
# A worker overwrites the fork server's command line with its own, so this much room is reserved.
_TITLE_BYTES = 704


def connect(address: str) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect("\0" + address)
        if not protocol.same_user(connection):
            raise PermissionError("the socket belongs to another user")
        on_failure.pop_all()
    return connection


def new_log() -> IO[bytes]:
    return open(memory_file.create("madgpu-log"), "w+b")


def how_it_ended(status: int | None, log: IO[bytes] | None) -> str:
    """Describes how a process ended, in words that follow its name in a sentence."""
    if status is None or log is None:
        return "is gone; run the statement again, and madgpu.doctor() if this repeats"
    if status == -signal.SIGKILL:
        return (
            "was killed (SIGKILL), by someone or because the host ran out of memory; if memory "
            "is short, lower cache_mb, batch_size or the size of the model"
        )
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), 600, max(0, size - 600)).decode(errors="replace")
    last_output = " ".join(tail.replace("\0", "").strip().splitlines()[-2:]) or "none"
    how = f"exited with status {status}"
    if status < 0:
        how = f"crashed ({signal.strsignal(-status)})"
    return f"{how}; its last output: {last_output}; run madgpu.doctor() to check this host"


def _environment(installation: Installation, program: Program, real_gpu: bool) -> dict[str, str]:
    # The PG variables differ between the segments of a host, which should share one fork server.
    environment = {k: v for k, v in child_environment().items() if not k.startswith("PG")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    # A process with threads cannot be forked safely. Each worker sets its own thread count later.
    environment.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    return {**environment, **program.environment(real_gpu, installation.packages)}


def _inheritance() -> list[object]:
    """What a child of this process would get from it, besides its environment."""
    process = Path("/proc/self")
    return [
        [
            (process / name).read_text()
            for name in ("cgroup", "limits")
            if (process / name).exists()
        ],
        sorted(map(os.readlink, map(str, process.glob("ns/*")))),
        [os.geteuid(), os.getegid(), os.getgroups(), os.nice(0), sorted(os.sched_getaffinity(0))],
    ]


class ForkServer:
    """Database processes share a fork server only if they would start identical workers."""

    _MODULE: ClassVar[str] = "madgpu.worker.fork_server"
    _DESCRIBED: ClassVar[str] = "the worker"

    def __init__(
        self, installation: Installation, version: str, program: Program, real_gpu: bool
    ) -> None:
        self._installation, self._version, self._program = installation, version, program
        self._environment = _environment(installation, program, real_gpu)
        # A postmaster that is process 1 adopts orphans, and restarts the database if one of them is
        # killed. In that case each database process gets a fork server of its own.
        self._private = os.getppid() == 1
        # These directories' modification times change whenever pip installs anything.
        package = Path(installation.package_dir)
        libraries = Path(installation.python).parent.parent.glob("lib/python3*/site-packages")
        changed = [
            p.stat().st_mtime_ns for p in (package, package.parent, *libraries) if p.exists()
        ]
        self.identity = json.dumps(
            [installation.to_json(), version, program, changed, self._environment, _inheritance()],
            sort_keys=True,
        )

    def _address(self) -> str:
        identity = f"{self._MODULE} {self.identity} {self._private and os.getpid()}"
        return "madgpu-forks-" + hashlib.sha256(identity.encode()).hexdigest()[:32]

    async def reach(self, pause: Pause) -> socket.socket:
        """Connects to the fork server, starting it if needed, and waits until it is ready."""
        process = None
        with new_log() as log:
            for _ in range(_ATTEMPTS):
                try:
                    process = self.start(log)
                    with contextlib.ExitStack() as on_failure:
                        connection = on_failure.enter_context(connect(self._address()))
                        poller = select.poll()
                        poller.register(connection, select.POLLIN)
                        while not poller.poll(POLL_MS):
                            await pause()
                        protocol.receive(connection)
                        on_failure.pop_all()
                        return connection
                except PermissionError:
                    self._private = True
                except OSError:
                    if process:
                        break
            status = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(1) if process else None
            raise MadgpuError(f"{self._DESCRIBED} {how_it_ended(status, log)}", WORKER_FAILED)

    def start(self, log: IO[bytes] | None = None) -> subprocess.Popen[bytes] | None:
        """Starts the fork server without waiting for it. Returns None if it is already running."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                # Binding here lets only one process start the fork server, and lets the others
                # connect while it starts.
                listener.bind("\0" + self._address())
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return None
                raise
            listener.listen(128)
            orders = {
                "program": self._program,
                "cache_dir": self._installation.cache_dir,
                "listener": listener.fileno(),
                "owner": os.getpid() if self._private else os.getppid(),
                "private": self._private,
            }
            room = _TITLE_BYTES + len(json.dumps(self._installation.cache_dir))
            arguments = self._version, json.dumps(orders).ljust(room)
            try:
                return subprocess.Popen(
                    self._installation.command(self._MODULE, *arguments),
                    env=self._environment,
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=log or subprocess.DEVNULL,
                    stderr=subprocess.STDOUT,
                    pass_fds=[listener.fileno()],
                    # The fork server leaves the backend's process group, which every cancel
                    # signals.
                    start_new_session=True,
                )
            except OSError as error:
                raise MadgpuError(
                    f"cannot start {self._installation.python}: {error.strerror}; the server's "
                    "user must be able to run it, or run madgpu install again from another "
                    "environment",
                    WORKER_FAILED,
                ) from None
