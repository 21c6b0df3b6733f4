"""A worker's threads, and how long it lives."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import queue
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict
from typing import Any, NoReturn

from madgpu import protocol
from madgpu.common.errors import MadgpuError
from madgpu.protocol import Launch, Message, replies, requests
from madgpu.protocol.replies import Done, Verdict
from madgpu.protocol.typed import Reply, Request, parse
from madgpu.worker import device, failures
from madgpu.worker.handlers import Handler, at_once, in_turn
from madgpu.worker.job import Job
from madgpu.worker.runtime import runtime_of

# Frameworks do not give all memory back; a worker that has grown this much is not kept.
_LARGEST_IDLE_BYTES = 2 * 2**30


def _resident_bytes() -> int:
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Server:
    """Takes in rows and buffers in threads of their own, and computes in the main thread.

    That lets a table's scan overlap the import of the framework.
    """

    def __init__(self, launch: Launch, lease: int | None) -> None:
        self._launch = launch
        self._lease = lease
        self._new_job()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._posted: Future[Reply] | None = None
        self._claim: requests.Claim | None = None
        self._idle_until = math.inf
        self._claim_lock = threading.Lock()
        self._device: Future[replies.OpenedDevice] = self._in_turn(self._open_device)

    def _new_job(self) -> None:
        self.job = job = Job(self._launch)
        handlers = [
            at_once(requests.Claim, self.claim),
            at_once(requests.Release, self.release),
            at_once(requests.Quit, self.quit),
            at_once(requests.Device, self.device),
            at_once(requests.Post, self.post),
            at_once(requests.Collect, self.collect),
            at_once(requests.Drain, self.drain),
            in_turn(requests.SelfTest, self.self_test),
            *job.handlers(),
            *runtime_of(self._launch.workload)(job).handlers(),
        ]
        self._handlers = {each.kind: each for each in handlers}

    def serve(self, listener: socket.socket) -> NoReturn:
        sys.setswitchinterval(0.0005)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        while True:
            self._run_next_task()

    def _run_next_task(self) -> None:
        try:
            task, future = self._tasks.get(timeout=0.5)
        except queue.Empty:
            with self._claim_lock:
                if time.monotonic() > self._idle_until:
                    os._exit(0)
            return
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    def _in_turn(self, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((task, future))
        return future

    def _open_device(self) -> replies.OpenedDevice:
        opened = device.open_device(self._launch)
        failures.log_cuda_error(opened.problem)
        self.job.on_gpu = opened.device == "gpu"
        if not self.job.on_gpu and self._lease is not None:
            os.close(self._lease)
        return opened

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            if protocol.same_user(connection):
                threading.Thread(target=self._converse, args=(connection,), daemon=True).start()
            else:
                connection.close()

    def _converse(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                reply = self._answer(parse(protocol.receive(connection), Request)).to_message()
            except Exception as error:
                failures.log_cuda_error(error)
                reply = Message.of_error(failures.explain(error))
            protocol.send(connection, reply)

    def _handler(self, request: Request[Reply]) -> Handler:
        if type(request) not in self._handlers:
            raise MadgpuError(f"this worker has no operation {request.op}")
        return self._handlers[type(request)]

    def _answer(self, request: Request[Reply]) -> Reply:
        if self._handler(request).in_turn:
            return self._compute(request).result()
        return self._handler(request).answer(request)

    def _compute(self, request: Request[Reply]) -> Future[Reply]:
        def task() -> Reply:
            self._device.result()
            return self._handler(request).answer(request)

        return self._in_turn(task)

    def device(self, request: requests.Device) -> replies.OpenedDevice:
        return self._device.result()

    def self_test(self, request: requests.SelfTest) -> replies.Tested:
        tested = device.self_test(self._launch, self._device.result())
        failures.log_cuda_error(tested.problem)
        return tested

    def post(self, request: requests.Post) -> Done:
        posted = parse(Message(request.request, request.payload), requests.WorkerRequest)
        self._posted = self._compute(posted)
        return Done()

    def collect(self, request: requests.Collect) -> Reply:
        posted = self._posted
        if posted is None or not wait([posted], min(request.seconds, 1)).done:
            return replies.Pending()
        self._posted = None
        error = posted.exception()
        # After a CUDA error every later request would fail too, so that error ends the whole job.
        if error and not (self.job.on_gpu and failures.log_cuda_error(error)):
            return replies.Failed(str(failures.explain(error)))
        return posted.result()

    def drain(self, request: requests.Drain) -> Done:
        if self._posted and self._posted.done():
            # If the posted request has failed, as when a model does not build, the scan stops at
            # once.
            self._posted.result()
        self.job.input.drain(request.payload)
        return Done()

    def claim(self, request: requests.Claim) -> Verdict:
        with self._claim_lock:
            free = self._claim is None and request.launch == asdict(self._launch)
            if free:
                self._claim, self._idle_until = request, math.inf
        if not free:
            _close(request.descriptors)
        elif request.descriptors:
            threading.Thread(target=self._exit_on_hang_up, args=(request,), daemon=True).start()
        return Verdict(free)

    def _exit_on_hang_up(self, claim: requests.Claim) -> None:
        poller = select.poll()
        for descriptor in claim.descriptors:
            poller.register(descriptor, select.POLLRDHUP)
        poller.poll()
        if self._claim is claim:
            os._exit(0)
        _close(claim.descriptors)

    def release(self, request: requests.Release) -> Verdict:
        launch = self._launch
        if launch.gpu_uuid or not launch.idle_seconds:
            return Verdict(False)
        if not wait([self._in_turn(self._clear)], 1).done or self._device.exception():
            return Verdict(False)
        if _resident_bytes() > _LARGEST_IDLE_BYTES:
            return Verdict(False)
        with self._claim_lock:
            self._claim, self._idle_until = None, time.monotonic() + launch.idle_seconds
        return Verdict(True)

    def quit(self, request: requests.Quit) -> NoReturn:
        os._exit(0)

    def _clear(self) -> None:
        self.job.close()
        self._new_job()
        self._posted = None
        gc.collect()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
