"""Start, reach and stop the worker processes of this database process."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import IO, cast

from madgpu import protocol
from madgpu.common import limits
from madgpu.common.errors import LIMIT_EXCEEDED, WORKER_FAILED, MadgpuError
from madgpu.common.version import VERSION
from madgpu.devices.host.fork_servers import (
    POLL_MS,
    ForkServer,
    Pause,
    connect,
    how_it_ended,
    new_log,
)
from madgpu.devices.host.installation import Installation
from madgpu.protocol import Launch, Message, Program, replies, requests
from madgpu.protocol.typed import Answer, Reply, Request, parse

_EXIT_SECONDS = 4


@dataclass
class _Child:
    pid: int
    # The worker exits when this socket closes. The socket becomes readable when the worker has
    # exited.
    connection: socket.socket
    log: IO[bytes]
    # The `ForkServer.identity` of the fork server that started the worker.
    origin: str
    status: int | None = None

    def has_ended(self, within_seconds: float = 0) -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        if self.status is not None or not poller.poll(1000 * within_seconds):
            return self.status is not None
        # No status comes if the fork server has died.
        with contextlib.suppress(OSError):
            self.status = parse(protocol.receive(self.connection), replies.Exited).status
        return True


_children: dict[str, _Child] = {}


class WorkerLost(MadgpuError):
    """A worker that cannot be reached. The message says how it ended."""

    def __init__(self, address: str) -> None:
        child = _children.get(address)
        ending = (child.status, child.log) if child and child.has_ended(1) else (None, None)
        super().__init__(f"the worker {how_it_ended(*ending)}", WORKER_FAILED)
        self.address = address


def fork_server(installation: Installation, program: Program, real_gpu: bool) -> ForkServer:
    return ForkServer(installation, VERSION, program, real_gpu)


def is_outdated(address: str, server: ForkServer) -> bool:
    """Whether a new worker would differ from this one, as when the backend has changed cgroups."""
    return address in _children and _children[address].origin != server.identity


def log_of(address: str) -> int:
    """The descriptor of the file that receives this worker's output."""
    return _children[address].log.fileno()


async def start(
    installation: Installation,
    address: str,
    launch: Launch,
    pause: Pause,
    lease: int | None = None,
    exit_descriptors: Sequence[int] = (),
) -> int:
    """Starts a worker, and returns its process id.

    It inherits the lease's descriptor, and exits if one of the `exit_descriptors` hangs up.
    """
    stop([address, *(other for other, child in _children.items() if child.has_ended())])
    if len(_children) >= 2 * limits.WORKERS:
        raise MadgpuError("this connection has too many workers; reconnect", LIMIT_EXCEEDED)
    # A worker without a workload only holds its lease, for a program outside the database.
    real_gpu = "" if launch.simulated or launch.workload is None else launch.gpu_uuid
    environment = dict.fromkeys(("OMP_NUM_THREADS", "NPROC"), str(launch.threads))
    environment["CUDA_VISIBLE_DEVICES"] = real_gpu
    server = fork_server(installation, launch.program, bool(real_gpu))
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(await server.reach(pause))
        log = on_failure.enter_context(new_log())
        with socket.socket(socket.AF_UNIX) as listener:
            # The socket is bound here, so that requests can queue while the worker starts.
            listener.bind("\0" + address)
            listener.listen(128)
            descriptors = [listener.fileno(), log.fileno(), *([] if lease is None else [lease])]
            fork = requests.Fork(asdict(launch), environment, os.getpid(), descriptors)
            try:
                protocol.send(connection, fork.to_message())
                pid = parse(protocol.receive(connection), replies.Forked).pid
            except OSError:
                raise MadgpuError(
                    "the host could not start a worker; check its free memory, and the limit on "
                    "the server user's processes",
                    WORKER_FAILED,
                ) from None
            _children[address] = _Child(pid, connection, log, server.identity)
            on_failure.pop_all()
            with connect(address) as first:
                protocol.send(first, requests.Claim(asdict(launch), exit_descriptors).to_message())
    return pid


def stop(addresses: Iterable[str]) -> None:
    """Ends these workers, and returns once their GPUs are free."""
    killed = []
    for address in addresses:
        child = _children.pop(address, None)
        if child:
            killed.append(child)
            if not child.has_ended():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGKILL)
        else:
            # Another process of this connection may have started it.
            with contextlib.suppress(OSError), connect(address) as connection:
                protocol.send(connection, requests.Quit().to_message())
                connection.settimeout(_EXIT_SECONDS)
                connection.recv(1)
    for child in killed:
        with child.connection, child.log:
            child.has_ended(_EXIT_SECONDS)


async def exchange(messages: Mapping[str, Message], pause: Pause) -> dict[str, Message]:
    """Asks several workers at once. Returns early, with fewer replies, when one is an error."""
    received: dict[str, Message] = {}
    waiting: dict[int, tuple[str, socket.socket]] = {}
    poller = select.poll()
    address = ""
    with contextlib.ExitStack() as connections:
        try:
            for address, message in messages.items():
                connection = connections.enter_context(connect(address))
                protocol.send(connection, message)
                waiting[connection.fileno()] = (address, connection)
                poller.register(connection, select.POLLIN)
            while waiting:
                ready = poller.poll(POLL_MS)
                if not ready:
                    await pause()
                for descriptor, _ in ready:
                    poller.unregister(descriptor)
                    address, connection = waiting.pop(descriptor)
                    received[address] = protocol.receive(connection)
                    if "error" in received[address].header:
                        return received
        except OSError:
            raise WorkerLost(address) from None
    return received


async def ask(address: str, request: Request[Answer], pause: Pause) -> Answer:
    received = await exchange({address: request.to_message()}, pause)
    return cast(Answer, parse(received[address], Reply))
