"""A host's scoring service. It forks a scorer for each model, and stops idle or surplus ones.

The service never sees a row. It accepts a connection, reads which model is wanted, and hands the
connection to a scorer that has that model.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from madgpu import protocol
from madgpu.common.errors import OUT_OF_MEMORY, WORKER_FAILED, MadgpuError
from madgpu.devices.host.fork_servers import how_it_ended, new_log
from madgpu.protocol import Message, replies
from madgpu.protocol.typed import Reply, parse
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.networks import Converted
from madgpu.scorer.pretrained_scorer import PretrainedScorer
from madgpu.scorer.scorer import Scorer
from madgpu.scorer.serving import Activity
from madgpu.worker import failures, lifetime

# The service exits when it has had no scorer for this long.
_LINGER_SECONDS = 15
_MOST_COPIES = 8
# A scorer's memory grows while it loads its model, so it is checked more often then.
_TICK_MS, _TICK_WHILE_LOADING_MS = 500, 20


class _Client(NamedTuple):
    connection: socket.socket
    request: OpenScorer

    def refuse(self, error: MadgpuError) -> None:
        with self.connection, contextlib.suppress(OSError):
            protocol.send(self.connection, Message.of_error(error))


@dataclass(eq=False)
class _Child:
    pid: int
    model: object
    control: socket.socket
    log: IO[bytes]
    activity: Activity
    # Clients wait here until the scorer has loaded its model, so that they can be told if it fails.
    waiting: list[_Client] = field(default_factory=list)
    # This is None until the scorer has loaded its model.
    runtime: str | None = None
    handed: int = 0

    @property
    def connections(self) -> float:
        return self.handed - self.activity.closed + len(self.waiting)


def _private_mb(pid: int) -> float:
    """The process's resident memory without the libraries' code, which all processes share."""
    resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Service:
    def __init__(self, listener: socket.socket, owner: int, cache_dir: str) -> None:
        self._listener, self._owner, self._cache_dir = listener, owner, cache_dir
        self._greeted: list[socket.socket] = []
        self._children: list[_Child] = []
        # The latest request has the host's latest settings.
        self._most_mb, self._idle_seconds = math.inf, math.inf

    def serve(self) -> None:
        needed_until = time.monotonic() + _LINGER_SECONDS
        while time.monotonic() < needed_until and os.path.exists(f"/proc/{self._owner}"):
            children = {child.control: child for child in self._children}
            sockets = {each.fileno(): each for each in (self._listener, *self._greeted, *children)}
            poller = select.poll()
            for descriptor in sockets:
                poller.register(descriptor, select.POLLIN)
            loading = any(child.runtime is None for child in self._children)
            # Only one socket is handled in each pass, because handling it may close another.
            for descriptor, _ in poller.poll(_TICK_WHILE_LOADING_MS if loading else _TICK_MS)[:1]:
                ready = sockets[descriptor]
                if ready is self._listener:
                    self._greet()
                elif ready in children:
                    self._hear(children[ready])
                else:
                    self._admit(ready)
            self._drop_idle()
            self._make_room()
            if self._children or self._greeted:
                needed_until = time.monotonic() + _LINGER_SECONDS

    def _greet(self) -> None:
        connection, _ = self._listener.accept()
        if not protocol.same_user(connection):
            return connection.close()
        self._greeted.append(connection)
        with contextlib.suppress(OSError):
            protocol.send(connection, replies.Done().to_message())

    def _admit(self, connection: socket.socket) -> None:
        self._greeted.remove(connection)
        try:
            request = parse(protocol.receive(connection), OpenScorer)
        except (OSError, MadgpuError):
            return connection.close()
        self._most_mb, self._idle_seconds = request.scoring_mb, request.idle_seconds
        self._place(_Client(connection, request))

    def _place(self, client: _Client) -> None:
        request = client.request
        model = request.digest, request.shapes, request.pictures, request.sequences
        copies = [child for child in self._children if child.model == model]
        chosen = min(copies, key=lambda child: child.connections, default=None)
        if chosen is None or (chosen.connections and self._may_copy(copies)):
            try:
                chosen = self._fork(model, client)
            except OSError as error:
                remedy = (
                    "check the host's free memory, and the limit on the server user's processes"
                )
                cause = f"cannot start a scoring process ({error.strerror})"
                return client.refuse(MadgpuError(f"{cause}; {remedy}", WORKER_FAILED))
        if chosen.runtime is None:
            return chosen.waiting.append(client)
        chosen.handed += 1
        chosen.activity.last_used = max(chosen.activity.last_used, time.monotonic())
        message = replace(client.request.to_message(), descriptors=[client.connection.fileno()])
        # If the scorer has just died, the client finds its connection closed, and asks again.
        with client.connection, contextlib.suppress(OSError):
            protocol.send(chosen.control, message)

    def _may_copy(self, copies: list[_Child]) -> bool:
        """Whether to start another scorer for a model, since each scorer uses only one core.

        The copy must run on ONNX Runtime, which needs little memory, and leave room for other
        models.
        """
        if copies[0].runtime != "onnx":
            return False
        size = _private_mb(copies[0].pid)
        used = 0.0
        for child in self._children:
            if child.runtime is None:
                # A scorer that is still loading is expected to grow as large as this one.
                used += max(_private_mb(child.pid), size)
            else:
                used += _private_mb(child.pid)
        cores = min(_MOST_COPIES, len(os.sched_getaffinity(0)))
        return len(copies) < cores and used + size <= self._most_mb / 2

    def _fork(self, model: object, client: _Client) -> _Child:
        with contextlib.ExitStack() as on_failure:
            control, theirs = map(on_failure.enter_context, socket.socketpair())
            log, activity, service = on_failure.enter_context(new_log()), Activity(), os.getpid()
            if not (pid := os.fork()):
                self._become_scorer(service, client.request, theirs, log, activity)
            on_failure.pop_all()
        theirs.close()
        # A scorer that is stuck must not hold up the service.
        control.settimeout(1)
        self._children.append(child := _Child(pid, model, control, log, activity))
        return child

    def _become_scorer(
        self,
        service: int,
        request: OpenScorer,
        control: socket.socket,
        log: IO[bytes],
        activity: Activity,
    ) -> NoReturn:
        try:
            lifetime.exit_with_parent(service)
            for output in (1, 2):
                os.dup2(log.fileno(), output)
            # An inherited copy of another scorer's connection would keep that connection open.
            os.closerange(3, control.fileno())
            os.closerange(control.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            try:
                kind = PretrainedScorer if request.is_pretrained else Scorer
                scorer = kind(ModelCache(self._cache_dir), request)
            except Converted:
                protocol.send(control, replies.Done().to_message())
            except Exception as error:
                protocol.send(control, Message.of_error(failures.explain(error)))
            else:
                protocol.send(control, scorer.greeting)
                scorer.serve(control, activity)
        finally:
            os._exit(0)

    def _hear(self, child: _Child) -> None:
        """Handles a scorer's report that it has loaded its model, made its graph, or failed."""
        try:
            reply = parse(protocol.receive(child.control), Reply)
        except MadgpuError as error:
            return self._end(child, error)
        except OSError:
            return self._end(child)
        if isinstance(reply, ScorerOpened):
            self._make_room()
            child.runtime, child.activity.last_used = reply.runtime, time.monotonic()
        waiting, child.waiting = child.waiting, []
        if isinstance(reply, replies.Done):
            self._end(child)
        for client in waiting:
            self._place(client)

    def _end(self, child: _Child, error: MadgpuError | None = None) -> None:
        self._children.remove(child)
        os.kill(child.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        with child.control, child.log:
            ending = f"the model's scoring process {how_it_ended(status, child.log)}"
        while child.waiting:
            child.waiting.pop().refuse(error or MadgpuError(ending, WORKER_FAILED))

    def _drop_idle(self) -> None:
        for child in list(self._children):
            if child.runtime and time.monotonic() - child.activity.last_used > self._idle_seconds:
                self._end(child)

    def _make_room(self) -> None:
        """Stops scorers until the rest fit in scoring_mb.

        A loading scorer that is too large by itself is stopped first. The least recently used
        scorers are next, and then the other loading scorers, from the newest to the oldest.
        """
        sizes = {child: _private_mb(child.pid) for child in self._children}
        room = self._most_mb - _private_mb(os.getpid())
        loaded = sorted((c for c in sizes if c.runtime), key=lambda c: c.activity.last_used)
        loading = [child for child in reversed(sizes) if not child.runtime]
        too_large = [child for child in loading if sizes[child] > room]
        for child in dict.fromkeys(too_large + loaded + loading):
            if sum(sizes.values()) <= room:
                break
            del sizes[child]
            message = (
                f"loading the model takes more memory than the {self._most_mb} MB that this host "
                "has for scoring; raise its scoring_mb with madgpu.configure_host, or use "
                "madgpu.predict"
            )
            self._end(child, MadgpuError(message, OUT_OF_MEMORY))


def main(version: str, orders_json: str) -> None:
    orders = json.loads(orders_json)
    lifetime.spare_the_server()
    if orders["private"]:
        lifetime.exit_with_parent(orders["owner"])
    lifetime.require_version(version)
    Service(socket.socket(fileno=orders["listener"]), orders["owner"], orders["cache_dir"]).serve()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
