"""Checks `madgpu run` on the GPU: what its command sees, and that the GPU comes back."""

from __future__ import annotations

import contextlib
import json
import select
import subprocess
import sys
from collections.abc import Iterator

from madgpu.gpu_check.behaviour import SETTLED_MB
from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Failed, Report

_HELD_MB = 512
# The command fills some of the GPU's memory, says what it sees, and waits for the end of its input.
_PROGRAM = f"""
import json, os, sys
seen = {{name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "MADGPU_GPU_UUIDS")}}
if seen["CUDA_VISIBLE_DEVICES"]:
    import ctypes, uuid
    cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    context, memory = ctypes.c_void_p(), ctypes.c_void_p()
    identity, size = ctypes.create_string_buffer(16), ctypes.c_size_t({_HELD_MB} * 2**20)
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGetCount(ctypes.byref(count))
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetUuid_v2(identity, device)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemAlloc_v2(ctypes.byref(memory), size)
        or cuda.cuMemsetD8_v2(memory, 1, size)
        or cuda.cuCtxSynchronize()
    )
    if status:
        sys.exit(f"CUDA failed with error {{status}}")
    seen.update(count=count.value, uuid=str(uuid.UUID(bytes=identity.raw)))
print(json.dumps(seen), flush=True)
sys.stdin.read()
sys.exit(3)
"""


class _Runs:
    def __init__(self, database: Database, report: Report, gpu: Row) -> None:
        self._database, self._report = database, report
        self._uuid, self._is_real = gpu["gpu_uuid"], not gpu["simulated"]
        self._before_mb = self._now()["memory_used_mb"] or 0

    def _now(self) -> Row:
        (gpu,) = self._database.rows("SELECT * FROM madgpu.gpus WHERE gpu_uuid = %s", self._uuid)
        return gpu

    def _grown_mb(self) -> int:
        return int((self._now()["memory_used_mb"] or 0) - self._before_mb)

    @contextlib.contextmanager
    def _running(self) -> Iterator[tuple[subprocess.Popen[str], Row]]:
        """Gives `madgpu run` once its command holds the GPU, and what the command has seen."""
        flags = ["--dsn", self._database.dsn, "--wait-seconds", "20"]
        words = [
            sys.executable,
            "-m",
            "madgpu",
            "run",
            *flags,
            "--",
            sys.executable,
            "-c",
            _PROGRAM,
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as run:
            try:
                assert run.stdout and run.stderr
                output = run.stdout.fileno()
                self._database.wait_until(
                    lambda: select.select([output], [], [], 0)[0], "the command has started", 60
                )
                if not (line := run.stdout.readline()):
                    raise Failed(f"madgpu run has failed: {run.stderr.read().strip()}")
                yield run, json.loads(line)
            finally:
                run.kill()

    def _comes_back(self, name: str) -> None:
        def is_free() -> bool:
            return not self._now()["load"] and self._grown_mb() < SETTLED_MB

        seconds = self._database.wait_until(is_free, f"the GPU is free after {name}", 20)
        self._report.note("ok", name, f"no lease and no memory after {seconds:.1f} s")

    def holder(self) -> None:
        """A CUDA context would take hundreds of MB, and block a GPU in exclusive mode."""
        with self._database.connection.transaction():
            self._database.rows("SELECT * FROM madgpu.reserve(%s)", {"wait_seconds": 20})
            load, grown = self._now()["load"], self._grown_mb()
        self._report.check("reserve", load == 1 and grown < SETTLED_MB, f"load {load}, {grown} MB")

    def to_its_end(self) -> None:
        with self._running() as (run, seen):
            load, grown = self._now()["load"], self._grown_mb()
            run.communicate()
        sound = (seen["MADGPU_GPU_UUIDS"], load, run.returncode) == (self._uuid, 1, 3)
        if self._is_real:
            pinned = seen.get("count") == 1 and self._uuid.endswith(seen["uuid"])
            sound = sound and pinned and grown >= _HELD_MB
        else:
            sound = sound and not seen["CUDA_VISIBLE_DEVICES"]
        detail = f"saw {seen}, held {grown} MB at load {load}, and exited with {run.returncode}"
        self._report.check("madgpu run", sound, detail)
        self._comes_back("a command's end")

    def killed(self) -> None:
        with self._running() as (run, _):
            run.kill()
            self._comes_back("a kill of madgpu run")

    def lost(self) -> None:
        with self._running() as (run, _):
            self._database.rows("SELECT pg_terminate_backend(pid) FROM madgpu.jobs")
            self._database.wait_until(run.poll, "madgpu run has noticed the loss", 20)
            self._comes_back("a lost reservation")


def check_reservations(database: Database, report: Report, gpu: Row) -> None:
    """The server must offer only this GPU, and run no other job."""
    report.write("reservations")
    runs = _Runs(database, report, gpu)
    for check in (runs.holder, runs.to_its_end, runs.killed, runs.lost):
        with report.attempt("madgpu run"):
            check()
