"""A child process that watches a real GPU for as long as one worker runs on it.

It shares the worker's lease. So when the worker ends, no other job gets the card before the monitor
has read its health once more, and has looked for a CUDA error in the worker's output. After such an
error it keeps new jobs off the card, and runs the self-test as soon as the card is idle.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pynvml

from madgpu.common.cuda_errors import find_cuda_error
from madgpu.devices.host import health, nvml_health
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.leases import Leases
from madgpu.devices.host.monitors import LAST_READING_SECONDS, SELF_TEST_SECONDS
from madgpu.devices.host.outages import Outages
from madgpu.devices.placement.cluster import FAULTY, Gpu

_WORKER_POLL_SECONDS, _EVENT_POLL_SECONDS = 0.02, 0.2
# The card's counters are read at every tenth poll for events.
_POLLS_FOR_A_READING = 10
_OUTPUT_BYTES = 2**16


class Monitor:
    def __init__(self, installation: Installation, gpu: Gpu) -> None:
        self._installation, self._gpu = installation, gpu
        self._outages, self._leases = Outages(installation), Leases.of(installation)
        self._worker_has_ended = threading.Event()

    def run(self, worker_pid: int, lease: int, output: int) -> None:
        # NVML has a thread of its own, because a call may hang on a broken card.
        watching = threading.Thread(target=self._watch_card, daemon=True)
        watching.start()
        while _is_running(worker_pid):
            time.sleep(_WORKER_POLL_SECONDS)
        self._worker_has_ended.set()
        watching.join(LAST_READING_SECONDS)
        start = max(0, os.fstat(output).st_size - _OUTPUT_BYTES)
        error = find_cuda_error(os.pread(output, _OUTPUT_BYTES, start).decode(errors="replace"))
        if not error or self._is_faulty():
            return
        with contextlib.closing(self._leases.suspect(self._gpu)):
            os.close(lease)
            # This tells the database process that the lease has ended.
            os.close(sys.stdout.fileno())
            while self._gpu.uuid in self._leases.holders():
                time.sleep(_EVENT_POLL_SECONDS)
            if not self._is_faulty() and (failure := self._self_test()):
                self._take_out(f"a job died of a CUDA error, and then the self-test {failure}")

    def _watch_card(self) -> None:
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByIndex(self._gpu.index)
            events = nvml_health.XidEvents(handle)
            for polls in itertools.count(1):
                is_last = self._worker_has_ended.wait(_EVENT_POLL_SECONDS)
                if fault := events.fault():
                    self._take_out(fault)
                if is_last or polls % _POLLS_FOR_A_READING == 0:
                    reading = replace(self._gpu, **nvml_health.read(handle))
                    self._outages.update(functools.partial(health.judge, gpu=reading))
                if is_last:
                    return
        except pynvml.NVMLError as error:
            if error.value in nvml_health.FAULTS:
                self._take_out(nvml_health.FAULTS[error.value])

    def _self_test(self) -> str | None:
        """Says how the test failed, or returns None if it gave no sign of a broken card."""
        mode = "exclusive" if self._gpu.exclusive else "shared"
        process = subprocess.Popen(
            self._installation.command("madgpu.devices.host.cuda_self_test", mode),
            env={**os.environ, "CUDA_VISIBLE_DEVICES": self._gpu.uuid},
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            printed, _ = process.communicate(timeout=SELF_TEST_SECONDS)
        except subprocess.TimeoutExpired:
            # It is not waited for, because a process that is stuck in the driver may never end.
            process.kill()
            return f"hung for {SELF_TEST_SECONDS} s"
        if -process.returncode in (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV):
            return f"crashed ({signal.strsignal(-process.returncode)})"
        return printed.strip() or None

    def _is_faulty(self) -> bool:
        outage = self._outages.read().outage_of(self._gpu.card)
        return outage is not None and outage["state"] == FAULTY

    def _take_out(self, fault: str) -> None:
        self._outages.update(lambda state: state.take_out(self._gpu.card, FAULTY, fault))


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False


def main(installation: str, gpu: str, *numbers: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        monitor = Monitor(Installation(**json.loads(installation)), Gpu(**json.loads(gpu)))
        monitor.run(*map(int, numbers))
    finally:
        # The status is 0, because a postmaster that is process 1 restarts when an orphan fails.
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
