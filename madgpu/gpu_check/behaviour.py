"""Checks one backend on the GPU: placement, learning, sharing, failures and freeing memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import dataclass

import psycopg

from madgpu.common.errors import CANCELLED, OUT_OF_MEMORY
from madgpu.gpu_check import agreement
from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Failed, Report
from madgpu.gpu_check.workloads import CLASSES, CONVOLUTION, LEARNED, Workload

# NVML's figure for the used memory drifts by less than this.
SETTLED_MB = 64
_SMALL = LEARNED[0]


@dataclass
class _EndlessJob:
    database: Database
    ended: Future[Row]

    def cancel(self) -> str | None:
        """Cancels the job, and returns the SQLSTATE of its error."""
        while not self.ended.done():
            self.database.connection.cancel_safe()
            with contextlib.suppress(FutureTimeout):
                self.ended.exception(5)
        return getattr(self.ended.exception(), "sqlstate", None)


class Behaviour:
    def __init__(
        self, database: Database, report: Report, backend: str, gpu: Row, networks: dict[str, Row]
    ) -> None:
        self._database, self._report, self._backend = database, report, backend
        self._gpu, self._uuid, self._networks = gpu, gpu["gpu_uuid"], networks
        self._before = self._used_mb()

    def run(self) -> bool:
        """Runs the checks, and returns whether the backend can use the GPU at all."""
        report, opens = self._report, False
        with report.attempt("doctor"):
            opens = self._doctor()
        if not opens:
            return False
        with report.attempt("device_map"):
            self._device_map()
        for workload in LEARNED:
            with report.attempt(workload.name):
                self._learns(workload)
        with report.attempt("predict and expressions"):
            agreement.with_expressions(self._database, report, self._backend)
        with report.attempt("convolutions on both devices"):
            network = self._networks[CONVOLUTION.name]
            agreement.of_convolutions(self._database, report, self._backend, network)
        with report.attempt("sharing"):
            self._sharing()
        with report.attempt("out of memory"):
            self._out_of_memory()
        with report.attempt("memory's return"):
            self._memory_returns()
        return True

    def _used_mb(self) -> dict[str, int]:
        gpus = self._database.rows("SELECT * FROM madgpu.gpus")
        return {gpu["gpu_uuid"]: gpu["memory_used_mb"] or 0 for gpu in gpus}

    def _growth(self) -> dict[str, int]:
        return {uuid: mb - self._before[uuid] for uuid, mb in self._used_mb().items()}

    def _doctor(self) -> bool:
        opens = False
        for row in self._database.rows(
            "SELECT * FROM madgpu.doctor(%s)", {"backend": self._backend}
        ):
            detail = row["detail"] + (f"; {row['hint']}" if row["hint"] else "")
            if row["check_name"] == f"gpu {self._gpu['gpu_index']}" and self._uuid in detail:
                opens = self._report.check("pinning", bool(row["ok"]), detail)
            elif row["ok"] is not None:
                self._report.check(f"doctor, {row['check_name']}", row["ok"], detail)
        if not opens:
            raise Failed(
                f"{self._backend} cannot use {self._uuid}, so its other checks are skipped"
            )
        return opens

    def _device_map(self) -> None:
        sql, options = "SELECT * FROM madgpu.device_map(%s)", {"workers": 2}
        first, second = self._database.rows(sql, options)
        placed = (first["gpu_uuid"], second["device"]) == (self._uuid, "cpu")
        self._report.check("device_map", placed, f"{first['reason']}; then {second['device']}")

    def _learns(self, workload: Workload) -> None:
        database, name = self._database, workload.name
        database.fit(
            "model", name, self._networks[name], 5, workload.batch_size, backend=self._backend
        )
        (used,) = database.rows("SELECT * FROM madgpu.devices_used('model')")
        sql = "SELECT * FROM madgpu.evaluate('model', %s, options := %s)"
        (on_gpu,), (on_cpu,) = (
            database.rows(sql, name, {"backend": self._backend, "device": device})
            for device in ("gpu", "cpu")
        )
        accuracy = on_gpu["metrics"]["accuracy"]
        agree = abs(on_gpu["loss"] - on_cpu["loss"]) <= 1e-4 + 0.02 * on_cpu["loss"]
        self._report.check(
            name,
            used["gpu_uuid"] == self._uuid and accuracy > 0.95 and agree,
            f"accuracy {accuracy:.3f} on {used['device']}; "
            f"loss {on_gpu['loss']:.4g} there and {on_cpu['loss']:.4g} on the CPU",
        )

    @contextlib.contextmanager
    def _endless(self, model: str) -> Iterator[_EndlessJob]:
        own = Database(self._database.dsn, self._report)
        arguments = model, _SMALL.name, self._networks[_SMALL.name], 10**6, _SMALL.batch_size
        with contextlib.closing(own), ThreadPoolExecutor(1) as thread:
            ended = thread.submit(own.fit, *arguments, backend=self._backend, gpu_fraction=0.5)
            job = _EndlessJob(own, ended)
            try:
                yield job
            finally:
                job.cancel()

    def _wait_for(self, job: _EndlessJob, condition: str) -> float:
        def holds() -> list[Row]:
            if job.ended.done():
                raise Failed(f"a job ended by itself: {job.ended.exception()}")
            sql = f"SELECT 1 FROM madgpu.jobs WHERE pid = %s AND {condition}"
            return self._database.rows(sql, job.database.pid)

        return self._database.wait_until(holds, f"a job has {condition}")

    def _sharing(self) -> None:
        check = self._report.check
        with self._endless("first") as first, contextlib.ExitStack() as later:
            self._wait_for(first, "epoch > 1")
            # This includes the worker's CUDA context and libraries, which its cap does not cover.
            used, share = self._growth()[self._uuid], self._gpu["memory_mb"] // 2
            check("within its share", used <= share, f"{used} MB of {share} MB")
            self._wait_for(later.enter_context(self._endless("second")), "epoch > 1")
            sql = "SELECT * FROM madgpu.gpus WHERE gpu_uuid = %s"
            (gpu,), growth = self._database.rows(sql, self._uuid), self._growth()
            shared = [lease["fraction"] for lease in gpu["leases"]] == [0.5, 0.5]
            own = growth.pop(self._uuid)
            check("two at half", shared and (gpu["simulated"] or own > 0), f"they use {own} MB")
            if growth:
                check("other GPUs", max(growth.values()) < SETTLED_MB, f"grew by {growth} MB")
            with self._endless("third") as third:
                self._wait_for(third, "state = 'waiting' AND reason > ''")
                sqlstate = first.cancel()
                check("cancel", sqlstate == CANCELLED, f"SQLSTATE {sqlstate}")
                seconds = self._wait_for(third, "epoch > 0")
                self._report.note(
                    "ok",
                    "queue",
                    f"a third job waited, and trained {seconds:.1f} s after the cancel",
                )

    def _out_of_memory(self) -> None:
        """Trains a network in which one layer's output needs twice the worker's share of memory.

        A simulated GPU has no cap, so there the output is larger than any machine's memory.
        """
        wanted = 2**48 if self._gpu["simulated"] else self._gpu["memory_mb"] * 2**20 // 2
        units, batch_size = 64, 2**17
        rows = f"SELECT 1::real AS x, i % {CLASSES} AS y FROM generate_series(1, {batch_size}) i"
        self._database.rows(f"CREATE TABLE IF NOT EXISTS many AS {rows}")
        layers = [
            ("InputLayer", {"batch_shape": [None, 1]}),
            ("Dense", {"units": units}),
            ("RepeatVector", {"n": wanted // (4 * units * batch_size)}),
            # The noise and the matrix product keep a compiler from optimizing that output away.
            ("GaussianNoise", {"stddev": 1.0}),
            ("Dense", {"units": 16}),
            ("GlobalMaxPooling1D", {}),
            ("Dense", {"units": CLASSES, "activation": "softmax"}),
        ]
        listed = [{"class_name": name, "config": config} for name, config in layers]
        network = {"class_name": "Sequential", "config": {"layers": listed}}
        options = {"backend": self._backend, "gpu_fraction": 0.25}
        try:
            self._database.fit("model", "many", network, 1, batch_size, **options)
        except psycopg.Error as error:
            if error.sqlstate != OUT_OF_MEMORY:
                raise
            self._report.note("ok", "out of memory", f"{wanted // 2**20} MB are refused")
        else:
            raise Failed(f"a worker with a quarter of the GPU was granted {wanted // 2**20} MB")

    def _memory_returns(self) -> None:
        def is_free() -> bool:
            leased = self._database.rows("SELECT 1 FROM madgpu.gpus WHERE load > 0")
            return not leased and self._growth()[self._uuid] < SETTLED_MB

        seconds = self._database.wait_until(is_free, "the GPU is as free as before", 20)
        self._report.note("ok", "memory's return", f"no lease and no memory after {seconds:.1f} s")
