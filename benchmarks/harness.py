"""Connections, timing and memory sampling for the benchmark's sections."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psycopg

from benchmarks import workloads
from benchmarks.workloads import Workload

Connection = psycopg.Connection[Any]
Json = dict[str, Any]


@dataclass
class Bench:
    dsn: str
    madlib_dsn: str | None
    runs: int
    directory: Path
    chosen_workloads: Sequence[str]
    _loaded: set[str] = field(default_factory=set)

    def connect(self) -> Connection:
        return psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None)

    @property
    def greenplum(self) -> bool:
        with self.connect() as connection:
            return bool(value(connection, "SELECT to_regclass('gp_id') IS NOT NULL"))

    def load(self, workload: Workload) -> None:
        if workload.table not in self._loaded:
            with self.connect() as connection:
                for table, data in zip((workload.table, f"{workload.table}_test"), workload.data()):
                    workloads.load(connection, table, data, workload.scalar_columns)
            self._loaded.add(workload.table)

    @contextlib.contextmanager
    def configured(self, **settings: object) -> Iterator[None]:
        sql = "SELECT madgpu.configure_host('*', %s)"
        with self.connect() as connection:
            connection.execute(sql, [json.dumps(settings)])
            try:
                yield
            finally:
                connection.execute(sql, ["{}"])

    def cool_down(self) -> None:
        """Stops idle workers and fork servers, so that the next job starts cold.

        It can only wait for the processes on this machine.
        """
        with self.configured(idle_seconds=0), self.connect() as connection:
            connection.execute(
                "CREATE TEMP TABLE few AS SELECT i, i > 9 AS y FROM generate_series(1, 99) i"
            )
            fit(connection, "few", epochs=1)
        deadline = time.monotonic() + 30
        while any(b"madgpu.worker" in command for _, command in processes()):
            if time.monotonic() > deadline:
                raise RuntimeError("something else on this machine is using madgpu; stop it")
            time.sleep(0.1)

    def baseline(self, kind: str, name: str) -> Json:
        command = [sys.executable, "-m", "benchmarks.baselines", kind, name, self.dsn]
        done = subprocess.run([*command, self.directory], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the {kind} baseline failed:\n{done.stderr}")
        return dict(json.loads(done.stdout))


def value(connection: Connection, sql: str, *parameters: Any) -> Any:
    return connection.execute(sql, parameters or None).fetchall()[0][0]


def timed(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return time.monotonic() - started


def median_time(action: Callable[[], object], runs: int) -> float:
    return statistics.median(timed(action) for _ in range(runs))


def fit(connection: Connection, source: str, label: str = "y", /, **given: Any) -> Json:
    """Fits `bench_model`. Keywords that are not arguments of fit are passed as options.

    With `quiet` the result has no phases, and the segments send no debug messages over the network.
    """
    quiet = given.pop("quiet", False)
    names = ("features", "architecture", "compile_params", "epochs", "batch_size", "validation")
    arguments = {name: given.pop(name) for name in names if name in given}
    arguments["options"] = {"replace": True, **given}
    phases: Json = {}

    def note(message: psycopg.errors.Diagnostic) -> None:
        _, found, seconds = (message.message_primary or "").partition("seconds by phase: ")
        if found:
            phases.update(json.loads(seconds))

    connection.add_notice_handler(note)
    connection.execute(f"SET client_min_messages = {'notice' if quiet else 'debug2'}")
    started = time.monotonic()
    row = value(
        connection,
        "SELECT row_to_json(f) FROM madgpu.fit('bench_model', %s, %s,"
        f" {', '.join(f'{name} := %s' for name in arguments)}) AS f",
        source,
        label,
        *(json.dumps(each) if isinstance(each, dict) else each for each in arguments.values()),
    )
    seconds = time.monotonic() - started
    connection.remove_notice_handler(note)
    return {**row, "seconds": seconds, "phases": phases}


def processes() -> Iterator[tuple[Path, bytes]]:
    for process in (Path("/proc", pid) for pid in os.listdir("/proc") if pid.isdigit()):
        with contextlib.suppress(OSError):
            yield process, (process / "cmdline").read_bytes()


def megabytes(process: Path, key: str) -> float:
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return int(status[key].split()[0]) / 1024


@contextlib.contextmanager
def peak_memory() -> Iterator[dict[str, float]]:
    """The largest database process (private memory) and worker (resident) on this machine."""
    peaks = {"database_mb": 0.0, "worker_mb": 0.0}
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            for process, command in processes():
                with contextlib.suppress(OSError, KeyError):
                    if b"madgpu.worker\0" in command:
                        peaks["worker_mb"] = max(peaks["worker_mb"], megabytes(process, "VmHWM"))
                    elif command.startswith(b"postgres: ") and b"madgpu_bench" in command:
                        used = megabytes(process, "RssAnon")
                        peaks["database_mb"] = max(peaks["database_mb"], used)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()


def report(what: str, figure: float, target: float, detail: str) -> None:
    verdict = "met" if figure <= target else "MISSED"
    print(f"{what}: {figure:.3g} (at most {target:g}: {verdict}); {detail}", flush=True)
