"""Tests madgpu on this machine's GPU, through SQL on a private server, and writes a report."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from madgpu.common.version import VERSION
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.inventory import take_inventory
from madgpu.devices.host.settings import HostSettings
from madgpu.devserver import server
from madgpu.gpu_check import embedder, functions, health, plain_keras, speed, workloads
from madgpu.gpu_check.behaviour import Behaviour
from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Report
from madgpu.gpu_check.reservation import check_reservations

# This limit keeps the whole run under eight minutes, including unpacking the bundle and stopping
# the server.
_SECONDS = 430


@contextlib.contextmanager
def _served(directory: Path, report: Report, **environment: str) -> Iterator[Database]:
    # The default run directory is used, so that the leases of this user's other servers are
    # respected.
    dsn = server.up(directory, environment=environment, settings={"fsync": "off"}, log=report.write)
    try:
        with contextlib.closing(Database(dsn, report)) as database:
            yield database
    finally:
        server.down(directory)


def _choose_gpu(database: Database, report: Report, simulated: bool) -> Row | None:
    configure = "SELECT madgpu.configure_host('*', %s)"
    settings = {"simulated_gpus": 1} if simulated else {}
    database.rows(configure, settings)
    gpus = database.rows("SELECT * FROM madgpu.gpus ORDER BY gpu_index")
    free = [gpu for gpu in gpus if gpu["usable"] and not gpu["load"]]
    listed = [(gpu["gpu_name"], gpu["gpu_uuid"], gpu["memory_mb"]) for gpu in free]
    if not free:
        # Root may see a GPU that the server's user does not.
        here = Installation(sys.executable, "")
        host = take_inventory(here, "", HostSettings(), {}, lambda: None)
        listed = [(gpu.name, gpu.uuid, gpu.memory_mb) for gpu in host.gpus if gpu.usable]
    reason = database.rows("SELECT reason FROM madgpu.device_map()")[0]["reason"]
    found = ", ".join("{} ({}, {} MB)".format(*each) for each in listed)
    if report.check("discovery", bool(found), found or reason) and not free:
        report.check("pinning", False, f"the server cannot use those GPUs: {reason}")
    if not free:
        return None
    # Among the least used GPUs, take the last. A framework that ignored the pinning would use the
    # first, and so be caught.
    gpu = min(reversed(free), key=lambda each: each["memory_used_mb"] // 256)
    database.rows(configure, {**settings, "gpus": [gpu["gpu_uuid"]]})
    return gpu


def _check(
    report: Report,
    directory: Path,
    backends: list[str],
    simulated: bool,
    to_time: list[str],
) -> None:
    timed = [each for each in workloads.timed(simulated) if each.name in to_time]
    with _served(directory, report) as database:
        gpu = _choose_gpu(database, report, simulated)
        if gpu is None:
            return
        health.check(database, report, gpu)
        functions.check(database, report, gpu, simulated)
        check_reservations(database, report, gpu)
        names = [each.name for each in (*workloads.LEARNED, *timed)]
        described = plain_keras.architectures(backends[0], simulated, names)
        networks = {name: json.loads(text) for name, text in described.items()}
        for workload in workloads.LEARNED:
            database.rows(workload.table_sql)
        working = []
        for backend in backends:
            report.write(backend)
            if Behaviour(database, report, backend, gpu, networks).run():
                working.append(backend)
        if embedder.NAME in to_time:
            with report.attempt(embedder.NAME):
                embedder.check(database, report, gpu)
    if not working:
        return
    for workload in timed:
        report.write(f"speed of {workload.name}")
        network, eager = networks[workload.name], None
        with _served(directory, report) as database:
            for backend in working:
                with report.attempt(f"{workload.name} on {backend}"):
                    epochs = speed.compare(database, report, backend, gpu, workload, network)
                    if backend == "torch":
                        eager = epochs
        if eager and workload.name == "perceptron" and not simulated:
            with (
                report.attempt("CUDA graphs"),
                _served(directory, report, MADGPU_CUDA_GRAPHS="1") as database,
            ):
                replayed = speed.own_epochs(database, "torch", workload, network)
                same = math.isclose(replayed[0]["loss"], eager[0]["loss"], rel_tol=0.01)
                ratio = speed.steady(replayed) / speed.steady(eager)
                losses = f"first loss {replayed[0]['loss']:.4g} against {eager[0]['loss']:.4g}"
                report.check("CUDA graphs", same, f"{ratio:.2f} of the time without; {losses}")


def main() -> int:
    installed = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    names = [embedder.NAME, *(each.name for each in workloads.timed(False))]
    parser = argparse.ArgumentParser(prog="python -m madgpu.gpu_check", description=__doc__)
    parser.add_argument("--backend", choices=installed, help="default: each one that is installed")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the CPU")
    parser.add_argument("--time", nargs="*", choices=names, default=names, help="default: all")
    parser.add_argument("--report", default="gpu-report.txt", help="default: %(default)s")
    arguments = parser.parse_args()
    if not (installed and all(map(importlib.util.find_spec, ("keras", "pynvml")))):
        parser.error("needs a Keras backend, and madgpu's own packages: see make gpu-bundle")
    backends = [arguments.backend] if arguments.backend else installed
    with open(arguments.report, "w") as file, tempfile.TemporaryDirectory(prefix="madgpu-") as root:
        Path(root).chmod(0o711)
        report = Report(file, _SECONDS)
        versions = f"madgpu {VERSION}, Python {platform.python_version()}"
        report.write(f"{versions}, {platform.platform()}")
        with report.attempt("set-up"):
            _check(report, Path(root, "server"), backends, arguments.simulated, arguments.time)
        report.write(f"{report.failures} failed")
    return int(report.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
