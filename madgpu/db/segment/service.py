"""What a segment does when the coordinator asks: probe its host, and run its worker.

Whoever may call `fit` may also send these requests by hand, so none is trusted.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.options import integer
from madgpu.common.placement_options import PLACEMENT_RULES
from madgpu.db.runtime.session import Session
from madgpu.db.segment import model_permits, worker_lifetime
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.db.segment.gpu_service import GpuService
from madgpu.db.segment.host_settings import host_settings
from madgpu.devices.host import checks, monitors, workers
from madgpu.devices.host.inventory import is_withdrawn
from madgpu.devices.host.leases import Lease, Leases
from madgpu.devices.host.memory import Memory
from madgpu.devices.host.settings import HostSettings
from madgpu.devices.placement.cluster import Gpu
from madgpu.protocol import Launch, Program, replies, requests
from madgpu.protocol.replies import Done, Verdict
from madgpu.protocol.typed import Answer, Reply, Request, parse
from madgpu.scorer.model_cache import ModelCache

_INVENTORY_SECONDS = 10
_ID = integer(0, 2**63 - 1)

# The loans, by the worker that borrows.
Loans = Mapping[int, Sequence[requests.Loan]]


def require_allowed(kind: type) -> None:
    if not issubclass(kind, (requests.SegmentRequest, requests.WorkerRequest)):
        raise MadgpuError(f"{kind.__name__} cannot be sent to a worker", errors.NO_PRIVILEGE)


class SegmentService:
    """Serves this segment's workers. On PostgreSQL it serves all the workers."""

    def __init__(self, session: Session, owner: Owner, hostnames: Mapping[int, str | None]) -> None:
        self._session = session
        self._installation = session.installation
        self._owner = owner
        self._hostnames = hostnames
        self._gpus = GpuService(session)

    async def serve(self, asked: Mapping[int, Request[Reply]], loans: Loans) -> dict[int, Reply]:
        """Answers a request for each worker. All of them are of one class."""
        first = next(iter(asked.values()))
        require_allowed(type(first))
        if isinstance(first, requests.WorkerRequest):
            for worker, own in loans.items():
                for loan in own:
                    await self._borrow(worker, loan)
            return await self._forward(asked)
        if isinstance(first, requests.Stop):
            keep = first.keep and Memory.of_host().is_plentiful
            await self._stop([self._owner.address(worker) for worker in asked], keep)
            return dict.fromkeys(asked, Done())
        answers = {}
        for worker, request in asked.items():
            with blaming(worker, self._hostnames[worker]):
                if isinstance(request, requests.GpuRequest):
                    answers[worker] = await self._gpus.answer(request)
                else:
                    answers[worker] = await self._HANDLERS[type(request)](self, worker, request)
        return answers

    async def _borrow(self, worker: int, loan: requests.Loan) -> None:
        with blaming(loan.lender, self._hostnames[worker]):
            lend = requests.LendBuffer(loan.buffer)
            lent = await self._ask(self._owner.address(loan.lender), lend)
        try:
            with blaming(worker, self._hostnames[worker]):
                adopt = requests.AdoptBuffer(loan.into, lent.descriptors)
                await self._ask(self._owner.address(worker), adopt)
        finally:
            os.close(*lent.descriptors)

    async def _forward(self, asked: Mapping[int, Request[Reply]]) -> dict[int, Reply]:
        by_address = {self._owner.address(worker): worker for worker in asked}
        messages = {address: asked[worker].to_message() for address, worker in by_address.items()}
        try:
            received = await workers.exchange(messages, self._session.pause)
        except workers.WorkerLost as lost:
            worker = by_address[lost.address]
            with blaming(worker, self._hostnames[worker]):
                raise
        answers = {}
        for address, message in received.items():
            worker = by_address[address]
            with blaming(worker, self._hostnames[worker]):
                answers[worker] = parse(message, Reply)
        return answers

    async def _ask(self, address: str, request: Request[Answer]) -> Answer:
        return await workers.ask(address, request, self._session.pause)

    def _leases(self) -> Leases:
        return Leases.of(self._installation)

    async def _preload(self, worker: int, request: requests.Preload) -> Verdict:
        program = Program(request.workload, request.backend).checked()
        server = workers.fork_server(self._installation, program, bool(request.real_gpu))
        if not request.wait:
            return Verdict(server.start() is None)
        (await server.reach(self._session.pause)).close()
        return Verdict(True)

    async def _launch(
        self, address: str, launch: Launch, lease: Lease | None, descriptors: list[int]
    ) -> None:
        held, pause = lease.fileno() if lease else None, self._session.pause
        pid = await workers.start(self._installation, address, launch, pause, held, descriptors)
        if lease:
            lease.name_worker(pid)
            monitors.start(self._installation, address, lease, pid, workers.log_of(address))

    async def _start(self, worker: int, request: requests.Start) -> Verdict:
        settings = await host_settings(self._session, request.hostname)
        launch = Launch(
            *Program(request.workload, request.backend).checked(),
            threads=integer(1, os.cpu_count() or 1)("threads", request.threads),
            cache_dir=self._installation.cache_dir,
            cache_mb=Memory.of_host().cache_mb(settings),
            idle_seconds=settings.idle_seconds,
        )
        address, descriptors = self._owner.address(worker), []
        if request.job_id is not None:
            descriptors = worker_lifetime.tie(
                address, self._session.process, settings.orphan_seconds
            )
        if request.gpu_uuid:
            return Verdict(await self._start_on_gpu(address, launch, request, descriptors))
        if workers.is_outdated(
            address, workers.fork_server(self._installation, launch.program, real_gpu=False)
        ):
            workers.stop([address])
        with contextlib.suppress(workers.WorkerLost):
            for threads in filter(None, (launch.threads, request.or_threads)):
                claim = requests.Claim({**asdict(launch), "threads": threads}, descriptors)
                if (await self._ask(address, claim)).yes:
                    return Verdict(True)
        await self._launch(address, launch, None, descriptors)
        return Verdict(True)

    async def _usable_gpu(self, hostname: str, uuid: str) -> Gpu | None:
        """Returns None if the GPU has been withdrawn since the job planned."""
        # The first inventory may be from before the GPU was repaired.
        for max_age in (_INVENTORY_SECONDS, 0):
            host = await self._gpus.host(hostname, max_age)
            if gpu := next((each for each in host.gpus if each.usable and each.uuid == uuid), None):
                return gpu
        if is_withdrawn(host, uuid):
            return None
        raise MadgpuError(
            f"{uuid} is not among this segment's usable GPUs; see madgpu.gpus, "
            "and give all the segments of a host the same CUDA_VISIBLE_DEVICES",
            errors.NO_RESOURCES,
        )

    async def _start_on_gpu(
        self, address: str, launch: Launch, request: requests.Start, descriptors: list[int]
    ) -> bool:
        gpu = await self._usable_gpu(request.hostname, request.gpu_uuid or "")
        if gpu is None:
            return False
        fraction = PLACEMENT_RULES["gpu_fraction"]("gpu_fraction", request.fraction)
        most = int(fraction * gpu.memory_mb)
        launch = replace(
            launch,
            gpu_uuid=gpu.uuid,
            simulated=gpu.simulated,
            shares_memory=gpu.shares_memory,
            memory_mb=gpu.memory_mb,
            share_mb=most,
            memory_limit_mb=integer(1, most)("memory_limit_mb", request.memory_limit_mb),
        )
        job_id, pid = _ID("job_id", request.job_id), _ID("pid", request.pid)
        holder = {"username": self._owner.role, "pid": pid, "hostname": request.hostname}
        lease = self._leases().take_of(gpu, fraction, job_id, **holder)
        if lease is None:
            return False
        with contextlib.closing(lease):
            await self._launch(address, launch, lease, descriptors)
        return True

    async def _stop(self, addresses: list[str], keep: bool) -> None:
        kept = set()
        try:
            with contextlib.suppress(workers.WorkerLost):
                release = dict.fromkeys(addresses if keep else (), requests.Release().to_message())
                verdicts = await workers.exchange(release, self._session.pause)
                kept = {address for address in verdicts if parse(verdicts[address], Verdict).yes}
        finally:
            workers.stop(set(addresses) - kept)
            monitors.wait_for(addresses)
            for address in addresses:
                worker_lifetime.untie(address)
            self._leases().sweep()

    async def _hold(self, worker: int, request: requests.Hold) -> Done:
        worker_lifetime.hold(self._owner.address(worker), bool(request.past_commit))
        return Done()

    async def _share(self, worker: int, request: requests.Share) -> Done:
        lent = await self._ask(self._owner.address(request.lender), requests.Lend(request.dataset))
        try:
            adopt = requests.Adopt(request.dataset, lent.layout, lent.spilled, lent.descriptors)
            return await self._ask(self._owner.address(worker), adopt)
        finally:
            for descriptor in lent.descriptors:
                os.close(descriptor)

    async def _offer_model(self, worker: int, request: requests.OfferModel) -> Verdict:
        cache = ModelCache(self._installation.cache_dir)
        cache.keep_received(self._owner.address(worker))
        if has_it := cache.has_model(request.digest):
            await model_permits.issue(
                self._session, request.hostname, request.ticket, request.digest
            )
        return Verdict(has_it)

    async def _send_model(self, worker: int, request: requests.SendModel) -> Done:
        cache = ModelCache(self._installation.cache_dir)
        cache.receive(self._owner.address(worker), request.offset, request.payload)
        return Done()

    async def _examine(self, worker: int, request: requests.Examine) -> replies.Checks:
        async def try_worker(launch: Launch, lease: Lease | None) -> replies.Tested:
            address = f"madgpu-{secrets.token_hex(16)}"
            try:
                tied = worker_lifetime.tie(
                    address, self._session.process, HostSettings.orphan_seconds
                )
                await self._launch(address, launch, lease, tied)
                return await self._ask(address, requests.SelfTest())
            finally:
                workers.stop([address])
                monitors.wait_for([address])
                worker_lifetime.untie(address)

        host = None if request.hostname is None else await self._gpus.host(request.hostname)
        found = await checks.examine(
            self._installation,
            host,
            Program(request.workload, request.backend).checked(),
            request.needed,
            try_worker,
            self._session.pause,
            username=self._owner.role,
        )
        return replies.Checks([asdict(check) for check in found])

    _HANDLERS: ClassVar[dict[type, Callable[[SegmentService, int, Any], Awaitable[Reply]]]] = {
        requests.Preload: _preload,
        requests.Start: _start,
        requests.Hold: _hold,
        requests.Share: _share,
        requests.Examine: _examine,
        requests.OfferModel: _offer_model,
        requests.SendModel: _send_model,
    }
