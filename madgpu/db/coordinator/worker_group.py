"""A job's workers, from the queue to their end."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

from madgpu import errors
from madgpu.db.api.hosts import ask_hosts, inventory
from madgpu.db.coordinator import jobs
from madgpu.db.coordinator.cluster import CREW, HELPER, Cluster
from madgpu.db.runtime import process as backend
from madgpu.db.runtime.session import Row
from madgpu.db.segment.service import Replies, addresses
from madgpu.errors import MadgpuError
from madgpu.host.jobs import Job
from madgpu.host.queue import admit
from madgpu.placement.cluster import Host
from madgpu.placement.options import Placement
from madgpu.placement.planner import Assignment, plan
from madgpu.protocol import PIECE_BYTES, Header, Message

# While a job waits its leases are read on every poll, but NVML is asked only this often.
_PROBE_SECONDS = 10
_STOP_ATTEMPTS = 3

# What a worker on the CPU computes with: its share of the host's cores; one thread; or one thread
# unless a worker with the whole share is already waiting.
Threads = Literal["share", "one", "either"]

# This connection's job, and how to release what it holds on the coordinator.
_running: list[tuple[backend.Watcher, contextlib.ExitStack]] = []


class Crew:
    def __init__(self, cluster: Cluster, placement: Placement, job: Job, threads: Threads) -> None:
        self.cluster = cluster
        self.session = cluster.session
        self.placement = placement
        self.job = job
        self._threads = threads if placement.backend == "tensorflow" else "share"
        self.workers: dict[int, Assignment] = {}
        # What each worker says that it runs on.
        self.devices: dict[int, Row] = {}
        self._started: set[int] = set()
        self._hosts: dict[str, Host] = {}
        self._probed = 0.0

    def hosts(self) -> Mapping[str, Host]:
        if not self._hosts or time.monotonic() - self._probed > _PROBE_SECONDS:
            self._hosts = inventory(self.cluster, self.placement)
            self._probed = time.monotonic()
        elif any(host.gpus for host in self._hosts.values()):
            for name, reply in ask_hosts(self.cluster, "loads").items():
                self._hosts[name] = self._hosts[name].with_loads(reply["loads"])
        return self._hosts

    def start(self, idle: Collection[int] = (), may_receive: bool = False) -> None:
        """Waits for the devices and starts a worker on each. `idle` segments have no rows.

        With `may_receive`, they still compute if others have rows and no GPU to compute them on.
        """
        if idle and may_receive and self.placement.device == "gpu":
            with_rows = len(self.cluster.segments) - len(idle)
            try:
                trial = plan(self.cluster.segments, self.hosts(), self.placement, idle)
                idle = idle if sum(bool(each.gpu) for each in trial) == with_rows else ()
            except MadgpuError:
                idle = ()
        assignments = admit(
            self.job,
            jobs.registry(self.session),
            self.cluster.segments,
            self.placement,
            idle,
            self.hosts,
            self._launch,
            self.session.pause,
            self.session.notice,
        )
        self.workers = {a.segment.content: a for a in assignments if a.device != "none"}
        if any(each.gpu and each.gpu.simulated for each in assignments):
            self.session.notice("this job uses simulated GPUs: the arithmetic runs on the CPU")

    def _launch(self, assignments: list[Assignment]) -> bool:
        orders = {
            each.segment.content: {
                "hostname": each.segment.hostname,
                "threads": each.cpu_threads if each.gpu or self._threads == "share" else 1,
                "or_threads": each.cpu_threads if self._threads == "either" else None,
                "gpu_uuid": each.gpu and each.gpu.uuid,
                "fraction": each.gpu_fraction,
                "memory_limit_mb": each.memory_limit_mb,
            }
            for each in assignments
            if each.device != "none"
        }
        self._started.update(orders)
        common = {"backend": self.placement.backend, "job_id": self.job.job_id}
        if all(r.header["started"] for r in self.cluster.call("start", orders, common).values()):
            return True
        self.cluster.call("stop", {worker: {} for worker in orders}, {"keep": False})
        return False

    def start_helper(self) -> None:
        """The coordinator's own worker, which never has a GPU."""
        self._started.add(HELPER)
        order = {"hostname": self.cluster.coordinator, "threads": 1, "gpu_uuid": None}
        self.cluster.call("start", {HELPER: order}, {"backend": None})

    def confirm_devices(self) -> None:
        """Waits for the frameworks to load, and holds each worker to the device it was given."""
        for worker, reply in sorted(self.ask("device").items()):
            gpu, opened = self.workers[worker].gpu, reply.header
            if gpu and opened["problem"]:
                fault = (
                    f"{self.cluster.describe(worker)} cannot use {gpu.uuid}: {opened['problem']}"
                )
                if self.placement.device == "gpu":
                    raise MadgpuError(fault, errors.NO_RESOURCES)
                self.session.warning(f"{fault}. It uses the CPU instead")
            self.devices[worker] = {
                "segment_id": worker,
                "hostname": self.workers[worker].segment.hostname,
                "device": opened["device"],
                "gpu_uuid": opened["gpu_uuid"],
                "gpu_name": gpu.name if gpu and opened["gpu_uuid"] else None,
            }
        uuids = {device["gpu_uuid"] for device in self.devices.values()} - {None}
        self.job.update(gpu_uuids=sorted(uuids))

    def count(self, device: str) -> int:
        return sum(each["device"] == device for each in self.devices.values())

    def ask(
        self,
        op: str,
        to: Iterable[int] | None = None,
        payload: Iterable[bytes] = (),
        **arguments: Any,
    ) -> Replies:
        """Asks the workers in `to`, or all. The payload's last piece travels with the request."""
        orders: dict[int, Header] = {worker: {} for worker in (self.workers if to is None else to)}
        last = b""
        for piece in payload:
            if last:
                self.cluster.call("put", orders, {"buffer": "in"}, last)
            last = piece
        return self.cluster.call(op, orders, arguments, last)

    def ask_one(
        self, worker: int, op: str, payload: Iterable[bytes] = (), **arguments: Any
    ) -> Message:
        return self.ask(op, [worker], payload, **arguments)[worker]

    def download(self, worker: int, reply: Message, buffer: str = "out") -> Iterator[bytes]:
        """The whole of a payload, of which `reply` has the first piece."""
        piece, offset = reply.payload, 0
        while piece:
            yield piece
            offset += len(piece)
            if offset >= reply.header["size"]:
                return
            piece = self.ask_one(
                worker, "get", buffer=buffer, offset=offset, piece=PIECE_BYTES
            ).payload

    def stop(self, keep: bool) -> None:
        """Tries again after a failure: a second cancel must not leave a GPU held."""
        first_failure = None
        for group in (self._started & {HELPER}, self._started - {HELPER}):
            for _ in range(_STOP_ATTEMPTS):
                try:
                    self.cluster.call("stop", {worker: {} for worker in group}, {"keep": keep})
                    break
                except Exception as failure:
                    first_failure, keep = first_failure or failure, False
        if first_failure:
            raise first_failure


@contextlib.contextmanager
def running_job(
    cluster: Cluster,
    placement: Placement,
    model: str | None,
    epochs: int | None = None,
    threads: Threads = "share",
) -> Iterator[Crew]:
    session = cluster.session
    for watcher, abandoned in _running[:]:
        if not watcher.statement_aborted:
            raise MadgpuError(
                "the source of one madgpu call cannot make another; store that result in a table",
                errors.NOT_SUPPORTED,
            )
        abandoned.close()
    with cluster.naming_the_culprit(), contextlib.ExitStack() as stack:
        job = stack.enter_context(jobs.register(session, model, epochs))
        watcher = backend.Watcher(session.installation, job.path, addresses(session, CREW)(HELPER))
        stack.callback(watcher.close)
        _running.append((watcher, stack))
        stack.callback(_running.clear)
        crew = Crew(cluster, placement, job, threads)
        try:
            yield crew
        except BaseException as error:
            # A mistake in the request says nothing against the workers.
            sqlstate = error.sqlstate if isinstance(error, MadgpuError) else None
            with contextlib.suppress(Exception):
                crew.stop(keep=sqlstate in (errors.INVALID_PARAMETER, errors.BAD_DATA))
            raise
        crew.stop(keep=True)
