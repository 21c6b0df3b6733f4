"""Answers the messages of `madgpu.apply`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import threadpoolctl

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.protocol import Launch, replies, requests
from madgpu.protocol.function_code import DefineFunction
from madgpu.protocol.replies import Done
from madgpu.worker import failures, lifetime
from madgpu.worker.handlers import Handler, at_once, in_turn
from madgpu.worker.job import Job
from madgpu.worker.runtime import Framework, Runtime
from madgpu.worker.workloads.function import memory_caps, memory_watch, messages, rendezvous
from madgpu.worker.workloads.function.body import Body
from madgpu.worker.workloads.function.calls import Calls
from madgpu.worker.workloads.function.fields import fields_from
from madgpu.worker.workloads.function.progress import Progress
from madgpu.worker.workloads.function.row_store import RowStore
from madgpu.worker.workloads.function.task import Task

# What a function prints goes to a file in memory, whose end is quoted if the worker crashes.
_OUTPUT_BYTES = 2**20


class FunctionRuntime(Runtime):
    leaves_children = True

    @classmethod
    def preload(cls, backend: str | None) -> None:
        # Arrow imports its support for pandas when it is first given Python's values.
        pa.array([0])
        import pyarrow.pandas_compat  # noqa: F401

    @classmethod
    def open_device(cls, launch: Launch, use_gpu: bool, cache_root: Path | None) -> Framework:
        lifetime.adopt_orphans()
        # A function that signals its own process group must not reach other jobs' workers.
        os.setpgid(0, 0)
        threads = str(launch.threads)
        os.environ.update(OPENBLAS_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
        pa.set_cpu_count(launch.threads)
        if launch.threads > 1:
            threadpoolctl.threadpool_limits(launch.threads)
        if use_gpu:
            memory_caps.apply(launch)
        return super().open_device(launch, use_gpu, cache_root)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._progress = Progress()
        self._definition: DefineFunction | None = None
        self._opened: RowStore | None = None

    def handlers(self) -> Sequence[Handler]:
        return [
            at_once(DefineFunction, self.define),
            at_once(messages.OpenBatches, self.open),
            at_once(messages.CloseBatches, self.close),
            at_once(messages.ChooseRendezvous, self.choose_rendezvous),
            in_turn(messages.RunFunction, self.run),
            at_once(messages.ReportActivity, self.report),
            # The function holds the main thread, so this replaces the job's own handler.
            at_once(requests.FetchRows, self.fetch),
            at_once(messages.GiveGroups, self.give),
            at_once(messages.TakeGroups, self.take),
        ]

    @property
    def _function(self) -> DefineFunction:
        if self._definition is None:
            raise MadgpuError("the worker has not been given a function", NOT_READY)
        return self._definition

    @property
    def _store(self) -> RowStore:
        if self._opened is None:
            raise MadgpuError("the worker has not been given any rows", NOT_READY)
        return self._opened

    def define(self, request: DefineFunction) -> Done:
        self._definition = request
        return Done()

    def open(self, request: messages.OpenBatches) -> Done:
        columns, keys = fields_from(request.columns), fields_from(request.keys)
        self._opened = RowStore(self.job.cache, bytes.fromhex(request.marker), columns, keys)
        self.job.input.open(self._opened.add_scanned)
        return Done()

    def close(self, request: messages.CloseBatches) -> messages.Received:
        self.job.input.finish()
        groups = self._store.arrived()
        self._progress.enqueue(groups)
        return messages.Received(self._store.rows, len(groups), self._store.extents)

    def choose_rendezvous(self, request: messages.ChooseRendezvous) -> messages.Rendezvous:
        return rendezvous.choose(request.hostname, self._function.address)

    def _calls(self, request: messages.RunFunction) -> Calls:
        launch, function = self.job.launch, self._function
        has_real_gpu = self.job.on_gpu and not launch.simulated
        if has_real_gpu:
            memory_watch.start(launch, self._progress.fail)
        if request.rendezvous:
            address, port = request.rendezvous
            os.environ.update(rendezvous.variables(address, port, request.rank, request.world_size))
            os.environ.update({**rendezvous.default_variables(address, port), **os.environ})
        task = Task(
            device="cuda" if has_real_gpu else "cpu",
            gpu_uuid=launch.gpu_uuid or None,
            memory_mb=launch.memory_limit_mb or None,
            threads=launch.threads,
            hostname=request.hostname,
            segment_id=request.segment_id,
            rank=request.rank,
            world_size=request.world_size,
            notice=self._progress.notice,
        )
        body = Body(function.name, function.body, function.parameters)
        return Calls(body, task, self._store, self._progress, request)

    def run(self, request: messages.RunFunction) -> Done:
        try:
            calls = self._calls(request)
        except Exception as error:
            self._progress.fail(failures.explain(error))
            return Done()
        calls.run(self.job.launch.cache_dir)

    def report(self, request: messages.ReportActivity) -> messages.Activity:
        activity = self._progress.report(min(request.seconds, 1))
        with contextlib.suppress(OSError):
            if os.fstat(1).st_size > _OUTPUT_BYTES:
                os.ftruncate(1, 0)
                os.lseek(1, 0, os.SEEK_SET)
        return activity

    def fetch(self, request: requests.FetchRows) -> replies.Lines:
        return replies.Lines(self._progress.take_results()[:-1])

    def give(self, request: messages.GiveGroups) -> messages.GivenGroups:
        groups = self._progress.dequeue(request.count)
        part, is_last = self._store.give(groups)
        self.job.buffers.create(requests.OUTGOING, len(part))[:] = part
        return messages.GivenGroups(len(groups), is_last)

    def take(self, request: messages.TakeGroups) -> Done:
        self._store.take(self.job.buffers.incoming(request.payload))
        if request.is_last:
            self._progress.enqueue(self._store.arrived())
        return Done()


RUNTIME = FunctionRuntime
