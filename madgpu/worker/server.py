"""A worker's requests: who answers them, in which thread, and how long the worker lives."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import gc
import importlib
import os
import queue
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import asdict
from typing import Any, NoReturn

from madgpu import errors, protocol
from madgpu.errors import MadgpuError
from madgpu.protocol import Header, Launch, Message
from madgpu.worker import device, job
from madgpu.worker.data import loading
from madgpu.worker.job import Job

# Imported before any thread starts: NumPy cannot be imported by two at once.
_AT_ONCE: dict[str, Callable[[Job, Message], Message]] = {
    handler.__name__: handler
    for handler in (
        job.put,
        job.get,
        job.forget,
        loading.open,
        loading.stream,
        loading.drain,
        loading.seal,
        loading.lend,
        loading.adopt,
    )
}
# By module. These are imported on first use, so that a helper never loads a framework.
_IN_TURN = {
    "keras.learner": ("build", "train", "evaluate", "report", "remember", "recall", "predict"),
    "keras.exchange": ("export", "import_keras", "import_madlib"),
    "merging": ("merge",),
    "sampling": ("study", "suggest", "prune", "conclude"),
}
# Frameworks do not give all memory back; a worker that has grown this much is not kept.
_LARGEST_IDLE_BYTES = 2 * 2**30


def failure(error: BaseException) -> Header:
    if isinstance(error, MadgpuError):
        return {"error": str(error), "sqlstate": error.sqlstate}
    text = " ".join(re.sub(r"\x1b\[\d+m|\0", "", str(error)).split())
    if len(text) > 900:
        text = f"{text[:300]} ... {text[-600:]}"
    kind = type(error).__name__
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return {
            "error": f"the worker's cache disk is full ({error.strerror}); free some space, "
            "raise cache_mb, or give madgpu install another --cache-dir",
            "sqlstate": errors.DISK_FULL,
        }
    if isinstance(error, MemoryError) or re.search(
        "ResourceExhausted|RESOURCE_EXHAUSTED|OutOfMemory|can't allocate memory", kind + text
    ):
        return {
            "error": "the worker ran out of memory; lower batch_size or the size of the model, "
            f"or raise gpu_fraction ({text[-200:]})",
            "sqlstate": errors.OUT_OF_MEMORY,
        }
    return {"error": f"the worker failed with {kind}: {text}", "sqlstate": errors.WORKER_FAILED}


def _resident_bytes() -> int:
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Server:
    """Rows and weights are taken in at once, in threads; computing waits for the main thread.

    That is what lets a table's scan overlap the framework's import.
    """

    def __init__(self, launch: Launch, lease: int | None) -> None:
        self._launch = launch
        self._lease = lease
        self._job = Job(launch)
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._posted: Future[Message] | None = None
        self._idle_since: float | None = None
        self._idle_lock = threading.Lock()
        self._device = self._in_turn(self._open_device)

    def serve(self, listener: socket.socket) -> NoReturn:
        sys.setswitchinterval(0.0005)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        while True:
            self._run_next_task()

    def _run_next_task(self) -> None:
        try:
            task, future = self._tasks.get(timeout=0.5)
        except queue.Empty:
            with self._idle_lock:
                since = self._idle_since
                if since is not None and time.monotonic() - since > self._launch.idle_seconds:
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

    def _open_device(self) -> Header:
        opened = device.open_device(self._launch)
        if opened["device"] == "cpu" and self._lease is not None:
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
                reply = self._answer(protocol.receive(connection))
            except Exception as error:
                reply = Message(failure(error))
            protocol.send(connection, reply)

    def _answer(self, request: Message) -> Message:
        op = request.header.get("op")
        if op == "quit":
            os._exit(0)
        if op == "claim":
            return Message({"claimed": self._claim(request.header["launch"])})
        if op == "release":
            return Message({"kept": self._release()})
        if op == "device":
            return Message(self._device.result())
        if op == "collect":
            return self._collect(request.header["seconds"])
        if op == "drain" and self._posted and self._posted.done():
            # A model that does not build stops the scan at once.
            self._posted.result()
        if op in _AT_ONCE:
            return _AT_ONCE[op](self._job, request)
        for module, names in _IN_TURN.items():
            if op in names:
                return self._compute(module, request)
        raise MadgpuError(f"a worker has no operation {op!r}")

    def _compute(self, module: str, request: Message) -> Message:
        def task() -> Message:
            self._device.result()
            handlers = importlib.import_module(f"madgpu.worker.{module}")
            reply: Message = getattr(handlers, request.header["op"])(self._job, request)
            return reply

        future: Future[Message] = self._in_turn(task)
        if request.header.get("post"):
            self._posted = future
            return Message({})
        return future.result()

    def _collect(self, seconds: float) -> Message:
        """The posted task's reply. Its failure is a value here: a search outlives its trials."""
        posted = self._posted
        if posted is None or not wait([posted], min(seconds, 1)).done:
            return Message({"pending": True})
        self._posted = None
        error = posted.exception()
        return Message({"failed": failure(error)}) if error else posted.result()

    def _claim(self, launch: Header) -> bool:
        with self._idle_lock:
            claimed = self._idle_since is not None and launch == asdict(self._launch)
            if claimed:
                self._idle_since = None
            return claimed

    def _release(self) -> bool:
        """Drops the job's rows, and says whether this worker may wait for the next job."""
        launch = self._launch
        if launch.gpu_uuid or not launch.idle_seconds:
            return False
        if not wait([self._in_turn(self._clear)], 1).done or self._device.exception():
            return False
        if _resident_bytes() > _LARGEST_IDLE_BYTES:
            return False
        self._idle_since = time.monotonic()
        return True

    def _clear(self) -> None:
        self._job.close()
        self._job, self._posted = Job(self._launch), None
        gc.collect()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
