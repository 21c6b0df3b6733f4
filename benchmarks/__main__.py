"""Runs the benchmark's sections in a scratch database."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from benchmarks import (
    autofit_workers,
    background,
    coordinator,
    dated_tables,
    expressions,
    functions,
    pictures,
    pretrained,
    raw_tables,
    rounds,
    scale,
    speed,
)
from benchmarks.harness import Bench
from benchmarks.workloads import WORKLOADS
from madgpu.devserver import server

_SECTIONS = {
    section.__name__: section
    for section in (
        speed.training,
        speed.loading,
        speed.prediction,
        speed.warm,
        expressions.expressions,
        expressions.expression_scan,
        functions.functions,
        functions.function_rows,
        background.checkpoints,
        background.yielding,
        scale.rows,
        scale.accuracy,
        scale.images,
        pictures.pictures,
        pretrained.pretrained,
        pretrained.refresh,
        rounds.rounds,
        coordinator.coordinator,
        scale.large,
        scale.placement,
        raw_tables.trees,
        raw_tables.design_tables,
        dated_tables.dated,
        autofit_workers.busy_gpus,
        autofit_workers.two_workers,
        autofit_workers.member_hopping,
        raw_tables.ids,
    )
}


@contextlib.contextmanager
def _private_server(directory: Path) -> Iterator[str]:
    directory.chmod(0o711)
    try:
        yield server.up(directory / "server")
    finally:
        server.down(directory / "server")


@contextlib.contextmanager
def _scratch_database(dsn: str) -> Iterator[str]:
    name = f"madgpu_bench_{int(time.time())}"
    with psycopg.connect(dsn, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            with psycopg.connect(dsn, dbname=name, autocommit=True) as connection:
                connection.execute("CREATE EXTENSION IF NOT EXISTS plpython3u")
                connection.execute("CREATE EXTENSION madgpu")
            yield make_conninfo(dsn, dbname=name)
        finally:
            admin.execute(f"DROP DATABASE {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3, help="runs for each median (default: 3)")
    parser.add_argument("--dsn", help="a superuser's connection (default: a private PostgreSQL)")
    parser.add_argument("--madlib-dsn", help="a database with MADlib in the schema madlib")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="madgpu-bench-")))
        dsn = arguments.dsn or stack.enter_context(_private_server(directory))
        dsn = stack.enter_context(_scratch_database(dsn))
        bench = Bench(dsn, arguments.madlib_dsn, arguments.runs, directory, arguments.workloads)
        for name in arguments.only:
            print(f"\n== {name}: {_SECTIONS[name].__doc__}", flush=True)
            _SECTIONS[name](bench)


if __name__ == "__main__":
    main()
