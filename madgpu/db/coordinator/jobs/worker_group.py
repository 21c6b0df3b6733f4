"""A job's workers, from the queue to their end."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Union, cast

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.jobs import lost_gpus, registry, roles, transfers
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.hosts import ask_hosts, inventory
from madgpu.db.coordinator.jobs.roles import Caller, Submission
from madgpu.db.coordinator.jobs.transfers import State
from madgpu.db.runtime.configuration import HOSTS, ROLES, Configuration
from madgpu.db.runtime.session import Row
from madgpu.db.segment.addresses import HELPER
from madgpu.devices.host.jobs import Job
from madgpu.devices.host.queue import admit
from madgpu.devices.placement.admission import Admission, Demand, gpu_shares
from madgpu.devices.placement.cluster import Host, segment_of
from madgpu.devices.placement.fairness import Claim, Line
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import Assignment, plan
from madgpu.protocol import Program, requests
from madgpu.protocol.replies import Piece
from madgpu.protocol.typed import Answer, Request

# While a job waits its leases are read on every poll, but NVML is asked only this often.
_PROBE_SECONDS = 10
_STOP_ATTEMPTS = 3

# How many threads a worker on the CPU gets. "share" is its share of the host's cores. "either" is
# one thread, but reuses an idle worker that has the whole share. A function is given the share, and
# returns the number.
Threads = Union[Literal["share", "either"], Callable[[int], int]]
# A value that is too large for one message. It comes from the coordinator in pieces, or from other
# workers.
Payload = Union[AsyncIterable[bytes], State, None]


class WorkerGroup:
    def __init__(
        self,
        cluster: Cluster,
        placement: Placement,
        program: Program,
        job: Job,
        caller: Caller,
        threads: Threads,
    ) -> None:
        self.cluster = cluster
        self.session = cluster.session
        self.placement = placement
        self.job = job
        self._program = program
        self._threads = threads
        self.workers: dict[int, Assignment] = {}
        # The device that each worker has really opened.
        self.devices: dict[int, Row] = {}
        self._started: set[int] = set()
        self._hosts: dict[str, Host] = {}
        self._probed = 0.0
        self._caller = caller
        # The versions of the hosts' and the roles' settings that the job last read.
        self._versions: dict[Configuration, str] = {}

    async def _has_changed(self, settings: Configuration) -> bool:
        known, self._versions[settings] = (
            self._versions.get(settings),
            await settings.version(self.session),
        )
        return known != self._versions[settings]

    async def heed_role(self) -> None:
        """Takes the limits and the priority that the job's roles have now."""
        if await self._has_changed(ROLES):
            allowance = await self._caller.allowance(self.session)
            self.placement = allowance.applied_to(self.placement)
            self.job.update(priority=roles.job_priority(allowance))

    async def hosts_now(self) -> Mapping[str, Host]:
        is_old = not self._hosts or time.monotonic() - self._probed > _PROBE_SECONDS
        if await self._has_changed(HOSTS) or is_old or not await self._update_loads():
            self._hosts = await inventory(self.cluster, self.placement)
            await self._preload()
            self._probed = time.monotonic()
        return self._hosts

    async def _update_loads(self) -> bool:
        """Returns False if that is not enough, because a GPU has left service or returned to it."""
        if any(host.gpus for host in self._hosts.values()):
            for name, loads in (await ask_hosts(self.cluster, lambda _: requests.Loads())).items():
                host = self._hosts[name]
                if host.gpus and loads.outages != host.outages:
                    return False
                self._hosts[name] = host.with_loads(loads.by_uuid)
        return True

    async def _preload(self) -> None:
        """Has the hosts import the framework before a lease is taken, so no GPU waits for that."""
        if any(host.gpus for host in self._hosts.values()):
            real = {
                name: any(gpu.usable and not gpu.simulated for gpu in host.gpus)
                for name, host in self._hosts.items()
            }
            await ask_hosts(self.cluster, lambda name: requests.Preload(*self._program, real[name]))

    async def start(self, idle: Collection[int] = (), may_receive: bool = False) -> None:
        """Waits for the devices, and starts a worker on each.

        `idle` segments have no rows, and get no worker. With `may_receive` they do get one if the
        job demands GPUs, and a segment that has rows cannot have one.
        """
        if idle and may_receive and self.placement.device == "gpu":
            with_rows, hosts = len(self.cluster.segments) - len(idle), await self.hosts_now()
            try:
                trial = plan(self.cluster.segments, hosts, self.placement, idle)
                idle = idle if sum(bool(each.gpu) for each in trial) == with_rows else ()
            except MadgpuError:
                idle = ()
        await self.start_for(lambda placement: Demand(self.cluster.segments, placement, idle))

    async def start_for(self, demand_under: Callable[[Placement], Demand]) -> None:
        """Like `start`, for any demand. The role's limits may change while the job waits."""

        async def demand_now() -> Demand:
            await self.heed_role()
            return demand_under(self.placement)

        session = self.session
        assignments = await admit(
            self.job,
            demand_now,
            self.hosts_now,
            self._launch,
            session.pause,
            session.notice,
            outwaits_drains=Submission.this() is not None,
        )
        if self.placement.roles_gpu_limit is not None:
            self._notice_cap(demand_under)
        for reason in {each.reason for each in assignments if each.held_back}:
            session.notice(f"this job shrinks to fit: a segment {reason}")
        self.workers = {a.segment.content: a for a in assignments if a.device != "none"}
        if any(each.gpu and each.gpu.simulated for each in assignments):
            self.session.notice("this job uses simulated GPUs: the arithmetic runs on the CPU")

    async def add(self, more: list[Assignment], demand: Demand) -> bool:
        """Starts further workers on free GPUs, unless that breaks a limit of the role or a host.

        Call `confirm_devices` afterwards.
        """
        every, before = [*self.workers.values(), *more], self.job.entry
        on_hosts = Counter(each.segment.hostname for each in every)
        claim = replace(before.claim, gpus=gpu_shares(every), workers=dict(on_hosts))

        def keeps_limits(line: Line) -> bool:
            return Admission(before, line, self._hosts, demand).keeps_limits(every)

        if self.job.claim(claim, keeps_limits) and await self._launch(more):
            self.workers.update({each.segment.content: each for each in more})
            return True
        self.job.claim(before.claim)
        return False

    def _notice_cap(self, demand_under: Callable[[Placement], Demand]) -> None:
        free_hosts = {name: host.with_loads({}) for name, host in self._hosts.items()}
        uncapped = replace(self.placement, role_max_gpus=None, acting_max_gpus=None)
        asked, given = (
            len(gpu_shares(demand_under(placement).plan(free_hosts)))
            for placement in (uncapped, self.placement)
        )
        if given < asked:
            self.session.notice(
                f"this job shrinks from {asked} {'GPUs' if asked > 1 else 'GPU'} to {given}, to "
                "fit its role's max_gpus; see madgpu.configure_role"
            )

    def _threads_of(self, assignment: Assignment) -> int:
        if assignment.gpu or self._threads == "share":
            return assignment.cpu_threads
        return 1 if self._threads == "either" else self._threads(assignment.cpu_threads)

    async def _launch(self, assignments: list[Assignment]) -> bool:
        starts = {
            each.segment.content: requests.Start(
                each.segment.hostname,
                *self._program,
                threads=self._threads_of(each),
                or_threads=each.cpu_threads if self._threads == "either" else None,
                gpu_uuid=each.gpu.uuid if each.gpu else None,
                fraction=each.gpu_fraction,
                memory_limit_mb=each.memory_limit_mb,
                job_id=self.job.job_id,
                pid=os.getpid(),
            )
            for each in assignments
            if each.device != "none"
        }
        self._started.update(starts)
        if all(verdict.yes for verdict in (await self.cluster.call(starts)).values()):
            return True
        await self.ask(requests.Stop(keep=False), starts)
        return False

    async def start_helper(self, program: Program) -> None:
        """Starts the coordinator's own worker, which never has a GPU."""
        self._started.add(HELPER)
        await self.ask_helper(
            requests.Start(self.cluster.coordinator, *program, job_id=self.job.job_id)
        )

    async def start_readers(self, program: Program, idle: Collection[int]) -> list[int]:
        """Starts a worker without a device on each segment that `start` would now give a worker.

        These can take the rows in before the job has its devices. A job that would have to queue
        gets none, since they would hold its rows all the while.
        """
        hosts = await inventory(self.cluster, self.placement)
        try:
            expected = plan(self.cluster.segments, hosts, self.placement, idle)
        except MadgpuError:
            return []
        if any(each.waits for each in expected):
            return []
        starts = {
            each.segment.worker(1).content: requests.Start(
                each.segment.hostname, *program, threads=each.cpu_threads, job_id=self.job.job_id
            )
            for each in expected
            if each.device != "none"
        }
        self._started.update(starts)
        await self.cluster.call(starts)
        return sorted(starts)

    async def stop_readers(self, readers: Collection[int]) -> None:
        await self.ask(requests.Stop(keep=False), readers)
        self._started.difference_update(readers)

    async def replace_failed_gpus(self) -> None:
        """Gives each segment whose GPU does not open a new worker on the CPU.

        Call it before any rows are sent. A framework that has failed on a GPU cannot start again.
        """
        for worker, assignment in sorted(self.workers.items()):
            gpu = assignment.gpu
            if gpu is None or gpu.simulated or worker in self.devices:
                continue
            try:
                problem = (await self.ask_one(worker, requests.Device())).problem
            except MadgpuError as error:
                # Some faults of CUDA end the whole process.
                if error.sqlstate != errors.WORKER_FAILED:
                    raise
                problem = str(error).removeprefix(f"{self.cluster.describe(worker)}: ")
            if not problem:
                continue
            fault = f"{self.cluster.describe(worker)} cannot use {gpu.uuid}: {problem}"
            if self.placement.device == "gpu":
                raise MadgpuError(fault, errors.NO_RESOURCES)
            self.session.warning(f"{fault}. It uses the CPU instead")
            await self.ask_one(worker, requests.Stop(keep=False))
            self.workers[worker] = replace(
                assignment, device="cpu", gpu=None, gpu_fraction=None, memory_limit_mb=None
            )
            await self._launch([self.workers[worker]])

    async def confirm_devices(self) -> None:
        """Waits for the frameworks to load, and records the device of each worker."""
        new = self.workers.keys() - self.devices.keys()
        for worker, opened in sorted((await self.ask(requests.Device(), new)).items()):
            gpu = self.workers[worker].gpu
            self.devices[worker] = {
                "segment_id": segment_of(worker),
                "hostname": self.workers[worker].segment.hostname,
                "device": opened.device,
                "gpu_uuid": opened.gpu_uuid,
                "gpu_name": gpu.name if gpu and opened.gpu_uuid else None,
            }
        self._publish_holdings()

    def _publish_holdings(self) -> None:
        on_gpus = {w for w in self.workers if self.devices[w]["gpu_uuid"]}
        gpus = gpu_shares([self.workers[worker] for worker in on_gpus])
        cpus = Counter(self.cluster.hostnames[worker] for worker in self.workers.keys() - on_gpus)
        every = Counter(self.cluster.hostnames[worker] for worker in self.workers)
        claim = replace(self.job.entry.claim, gpus=gpus, cpus=dict(cpus), workers=dict(every))
        self.job.claim(claim)
        self.job.update(gpu_uuids=sorted(gpus))

    async def release(self, workers: Collection[int]) -> None:
        """Ends these workers and frees their devices. The other workers go on."""
        await self.ask(requests.Stop(keep=False), workers)
        for worker in workers:
            del self.workers[worker]
        self._publish_holdings()

    async def hold(self, past_commit: bool) -> None:
        """Leaves the workers running after the call, until the transaction ends."""
        await self.ask(requests.Hold(past_commit))
        self._started.clear()

    async def give_way(self) -> None:
        """Ends all workers, so that the job can be placed afresh."""
        await self.stop(keep=False)
        self.workers, self.devices, self._started, self._hosts = {}, {}, set(), {}
        self.job.claim(Claim())
        self.job.forget_eviction()
        self.job.update(state="waiting", gpu_uuids=[])
        # wait_seconds limits only the first start.
        self.placement = replace(self.placement, wait_seconds=None)

    def real_cards(self) -> list[str]:
        """The UUIDs of the physical GPUs that the job's workers have."""
        gpus = (each.gpu for each in self.workers.values())
        return sorted({gpu.card for gpu in gpus if gpu and not gpu.simulated})

    def count(self, device: str) -> int:
        return sum(each["device"] == device for each in self.devices.values())

    async def ask_each(
        self, asked: Mapping[int, Request[Answer]], payload: Payload = None
    ) -> dict[int, Answer]:
        """Sends each worker its own request. All get the same payload."""
        if isinstance(payload, State):
            return await self.cluster.call(
                asked, await transfers.bring(self.cluster, payload, asked)
            )
        last = b""
        if payload:
            async for piece in payload:
                if last:
                    await self.ask(requests.Put(payload=last), asked)
                last = piece
        if last:
            asked = {w: replace(cast(Any, request), payload=last) for w, request in asked.items()}
        return await self.cluster.call(asked)

    async def ask(
        self, request: Request[Answer], to: Iterable[int] | None = None, payload: Payload = None
    ) -> dict[int, Answer]:
        """Asks the workers in `to`, or all."""
        workers = self.workers if to is None else to
        return await self.ask_each(dict.fromkeys(workers, request), payload)

    async def ask_one(
        self, worker: int, request: Request[Answer], payload: Payload = None
    ) -> Answer:
        return (await self.ask(request, [worker], payload))[worker]

    async def ask_helper(self, request: Request[Answer]) -> Answer:
        return await self.ask_one(HELPER, request)

    async def download(
        self, worker: int, first: Piece, buffer: str = requests.OUTGOING
    ) -> AsyncIterator[bytes]:
        piece, offset = first.payload, 0
        while piece:
            yield piece
            offset += len(piece)
            if offset >= first.size:
                return
            piece = (await self.ask_one(worker, requests.Get(offset, buffer))).payload

    async def fetch(self, state: State) -> AsyncIterator[bytes]:
        first = await self.ask_one(state.holders[0], requests.Get(0, state.buffer))
        async for piece in self.download(state.holders[0], first, state.buffer):
            yield piece

    async def stop(self, keep: bool) -> None:
        """Stops all workers. It retries, since a second cancel must not leave a GPU held."""
        first_failure = None
        for workers in (self._started & {HELPER}, self._started - {HELPER}):
            for _ in range(_STOP_ATTEMPTS):
                try:
                    await self.ask(requests.Stop(keep), workers)
                    break
                except Exception as failure:
                    first_failure, keep = first_failure or failure, False
        if first_failure:
            raise first_failure


@contextlib.asynccontextmanager
async def running_job(
    cluster: Cluster,
    placement: Placement,
    program: Program,
    model: str | None,
    epochs: int | None = None,
    threads: Threads = "share",
) -> AsyncIterator[WorkerGroup]:
    await cluster.lock_own_tables()
    caller = await Caller.of(cluster.session)
    async with registry.registered(cluster.session, model, epochs, caller) as job:
        group = WorkerGroup(cluster, placement, program, job, caller, threads)
        if submission := Submission.this():
            job.update(submission_id=submission.id)
        await group.heed_role()
        try:
            yield group
        except Exception as error:
            # After a mistake in the request the workers are still sound, so they may be kept.
            sqlstate = error.sqlstate if isinstance(error, MadgpuError) else None
            with contextlib.suppress(Exception):
                await group.stop(keep=sqlstate in (errors.INVALID_PARAMETER, errors.BAD_DATA))
            await lost_gpus.report(cluster, job, group.real_cards(), error)
            raise
        await group.stop(keep=True)
