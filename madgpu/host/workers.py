"""Start, reach and stop the worker processes of this database process."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import IO, cast

import madgpu
from madgpu import memory_file, protocol
from madgpu.errors import LIMIT_EXCEEDED, WORKER_FAILED, MadgpuError
from madgpu.host.installation import Installation, child_environment
from madgpu.model import limits
from madgpu.protocol import Launch, Message, requests
from madgpu.protocol.typed import Answer, Reply, Request, parse

Pause = Callable[[], Awaitable[None]]

_POLL_MS = 100
_EXIT_SECONDS = 4


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    log: IO[bytes]


_children: dict[str, _Child] = {}


class WorkerLost(MadgpuError):
    """A worker that cannot be reached. The message says how it ended."""

    def __init__(self, address: str) -> None:
        super().__init__(f"the worker {_how_it_ended(address)}", WORKER_FAILED)
        self.address = address


def _how_it_ended(address: str) -> str:
    child = _children.get(address)
    status = None
    if child:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = child.process.wait(1)
    if child is None or status is None:
        return "is gone; run the statement again, and madgpu.doctor() if this repeats"
    if status == -signal.SIGKILL:
        return (
            "was killed (SIGKILL), by someone or because the host ran out of memory; if memory "
            "is short, lower cache_mb, batch_size or the size of the model"
        )
    size = os.fstat(child.log.fileno()).st_size
    tail = os.pread(child.log.fileno(), 600, max(0, size - 600)).decode(errors="replace")
    last_words = " ".join(tail.replace("\0", "").strip().splitlines()[-2:]) or "none"
    how = f"exited with status {status}"
    if status < 0:
        how = f"crashed ({signal.strsignal(-status)})"
    return f"{how}; its last output: {last_words}; run madgpu.doctor() to check this host"


def _environment(launch: Launch) -> dict[str, str]:
    real_gpu = "" if launch.simulated else launch.gpu_uuid
    environment = child_environment()
    environment.update(CUDA_VISIBLE_DEVICES=real_gpu, TF_CPP_MIN_LOG_LEVEL="2")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"):
        environment[name] = str(launch.threads)
    if launch.backend:
        environment["KERAS_BACKEND"] = launch.backend
    # A keras.json in the server user's home must not change what a stored model computes.
    environment["KERAS_HOME"] = os.devnull
    return environment


def start(
    installation: Installation,
    address: str,
    launch: Launch,
    lease: int | None = None,
    lifelines: Sequence[int] = (),
) -> int:
    """Starts a worker without waiting for it, and returns its process id.

    It inherits the lease's descriptor, and exits if one of the `lifelines` hangs up.
    """
    stop([address, *(a for a, child in _children.items() if child.process.poll() is not None)])
    if len(_children) >= 2 * limits.WORKERS:
        raise MadgpuError("this connection has too many workers; reconnect", LIMIT_EXCEEDED)
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as on_failure:
        # Bound here, so that requests can queue while the worker's interpreter starts.
        listener.bind("\0" + address)
        listener.listen(128)
        log = on_failure.enter_context(open(memory_file.create("madgpu-log"), "w+b"))
        orders = {"launch": asdict(launch), "listener": listener.fileno(), "lease": lease}
        arguments = (madgpu.__version__, str(os.getpid()), json.dumps(orders))
        try:
            process = subprocess.Popen(
                installation.command("madgpu.worker", *arguments),
                env=_environment(launch),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno(), *([] if lease is None else [lease])],
                # Out of the backend's process group, which every cancel is sent to.
                start_new_session=True,
            )
        except OSError as error:
            raise MadgpuError(
                f"cannot start {installation.python}: {error.strerror}; the server's user must "
                "be able to run it, or run madgpu install again from another environment",
                WORKER_FAILED,
            ) from None
        _children[address] = _Child(process, log)
        on_failure.pop_all()
        with _connect(address) as connection:
            protocol.send(connection, requests.Claim(asdict(launch), lifelines).to_message())
    return process.pid


def stop(addresses: Iterable[str]) -> None:
    """Ends these workers, and returns once their GPUs are free."""
    killed = []
    for address in addresses:
        child = _children.pop(address, None)
        if child:
            child.process.kill()
            child.log.close()
            killed.append(child.process)
        else:
            # Another process of this connection may have started it.
            with contextlib.suppress(OSError), _connect(address) as connection:
                protocol.send(connection, requests.Quit().to_message())
                connection.settimeout(_EXIT_SECONDS)
                connection.recv(1)
    for process in killed:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)


def _connect(address: str) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect("\0" + address)
        if not protocol.same_user(connection):
            raise PermissionError("the socket belongs to another user")
        on_failure.pop_all()
    return connection


async def exchange(messages: Mapping[str, Message], pause: Pause) -> dict[str, Message]:
    """Asks several workers at once. Returns early, with fewer replies, when one is an error."""
    replies: dict[str, Message] = {}
    waiting: dict[int, tuple[str, socket.socket]] = {}
    poller = select.poll()
    address = ""
    with contextlib.ExitStack() as connections:
        try:
            for address, message in messages.items():
                connection = connections.enter_context(_connect(address))
                protocol.send(connection, message)
                waiting[connection.fileno()] = (address, connection)
                poller.register(connection, select.POLLIN)
            while waiting:
                ready = poller.poll(_POLL_MS)
                if not ready:
                    await pause()
                for descriptor, _ in ready:
                    poller.unregister(descriptor)
                    address, connection = waiting.pop(descriptor)
                    replies[address] = protocol.receive(connection)
                    if "error" in replies[address].header:
                        return replies
        except OSError:
            raise WorkerLost(address) from None
    return replies


async def ask(address: str, request: Request[Answer], pause: Pause) -> Answer:
    replies = await exchange({address: request.to_message()}, pause)
    return cast(Answer, parse(replies[address], Reply))
