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

from madgpu import memory_file, protocol
from madgpu.errors import WORKER_FAILED, MadgpuError
from madgpu.host.installation import Installation, child_environment
from madgpu.model import packages

Pause = Callable[[], Awaitable[None]]

POLL_MS = 100
# A server may exit just as it is asked, or fail for another connection that started it.
_ATTEMPTS = 3
# Room for a worker's command line, which replaces the server's.
_TITLE_BYTES = 640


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
    """The end of a sentence about a process."""
    if status is None or log is None:
        return "is gone; run the statement again, and madgpu.doctor() if this repeats"
    if status == -signal.SIGKILL:
        return (
            "was killed (SIGKILL), by someone or because the host ran out of memory; if memory "
            "is short, lower cache_mb, batch_size or the size of the model"
        )
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), 600, max(0, size - 600)).decode(errors="replace")
    last_words = " ".join(tail.replace("\0", "").strip().splitlines()[-2:]) or "none"
    how = f"exited with status {status}"
    if status < 0:
        how = f"crashed ({signal.strsignal(-status)})"
    return f"{how}; its last output: {last_words}; run madgpu.doctor() to check this host"


def _environment(backend: str | None, real_gpu: bool) -> dict[str, str]:
    # The server's own variables differ between the segments of a host.
    environment = {k: v for k, v in child_environment().items() if not k.startswith("PG")}
    environment.update(CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="2")
    # A process with threads cannot be forked. Each worker gives its framework a number of its own.
    environment.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    if backend:
        environment["KERAS_BACKEND"] = backend
    if backend == "torch":
        environment["KERAS_TORCH_DEVICE"] = "cuda" if real_gpu else "cpu"
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # A keras.json in the server user's home must not change what a stored model computes.
    environment["KERAS_HOME"] = os.devnull
    # ONNX Runtime would otherwise report to its makers over the network.
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    return environment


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
    """Database processes share one only if a worker of either's own would be the same."""

    _MODULE: ClassVar[str] = "madgpu.worker.fork_server"
    _DESCRIBED: ClassVar[str] = "the worker"

    def __init__(
        self, installation: Installation, version: str, backend: str | None, real_gpu: bool
    ) -> None:
        self._installation, self._version, self._backend = installation, version, backend
        self._environment = _environment(backend, real_gpu)
        self._environment[packages.VARIABLE] = json.dumps(installation.packages)
        # A postmaster that is process 1 adopts orphans, and takes one that is killed for a crash.
        self._private = os.getppid() == 1
        # These change when pip installs anything.
        package = Path(installation.package_dir)
        libraries = Path(installation.python).parent.parent.glob("lib/python3*/site-packages")
        changed = [
            p.stat().st_mtime_ns for p in (package, package.parent, *libraries) if p.exists()
        ]
        self.identity = json.dumps(
            [installation.to_json(), version, changed, self._environment, _inheritance()],
            sort_keys=True,
        )

    def _address(self) -> str:
        identity = f"{self._MODULE} {self.identity} {self._private and os.getpid()}"
        return "madgpu-forks-" + hashlib.sha256(identity.encode()).hexdigest()[:32]

    async def reach(self, pause: Pause) -> socket.socket:
        """A connection to it, once it has imported the framework."""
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
        """Without waiting for it. None if it runs already."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                # Bound here, so that one process starts it, and others can queue meanwhile.
                listener.bind("\0" + self._address())
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return None
                raise
            listener.listen(128)
            orders = {
                "backend": self._backend,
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
                    # Out of the backend's process group, which every cancel is sent to.
                    start_new_session=True,
                )
            except OSError as error:
                raise MadgpuError(
                    f"cannot start {self._installation.python}: {error.strerror}; the server's "
                    "user must be able to run it, or run madgpu install again from another "
                    "environment",
                    WORKER_FAILED,
                ) from None
