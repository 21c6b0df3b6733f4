"""Measures what checkpoints cost, and how soon a background job pauses for another job."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

import psycopg
from psycopg import sql

from benchmarks import harness
from benchmarks.harness import Bench, Connection, report, value
from benchmarks.workloads import WORKLOADS
from madgpu.common.submissions import SETTING

_IMAGES = WORKLOADS["images"]
_SETTINGS = {"architecture": _IMAGES.architecture, "batch_size": _IMAGES.batch_size}


def _fit(connection: Connection, checkpoints: bool) -> tuple[float, list[float]]:
    """Returns the seconds of the fit and of each checkpoint.

    A fit writes checkpoints when it sees the setting that a runner gives it, so no runner is
    needed.
    """
    spent = []

    def note(message: psycopg.errors.Diagnostic) -> None:
        _, found, seconds = (message.message_primary or "").partition("seconds for a checkpoint: ")
        if found:
            spent.append(float(seconds))

    submission = '{"id": 1}' if checkpoints else ""
    connection.execute("SELECT set_config(%s, %s, false)", [SETTING, submission])
    connection.add_notice_handler(note)
    result = harness.fit(connection, _IMAGES.table, epochs=_IMAGES.epochs, **_SETTINGS)
    connection.remove_notice_handler(note)
    return result["seconds"], spent


def checkpoints(bench: Bench) -> None:
    """The image workload's time with checkpoints, against its time without them."""
    bench.load(_IMAGES)
    with bench.connect() as connection:
        _fit(connection, False)
        pairs = []
        for order in [(False, True), (True, False)] * bench.runs:
            results = {kept: _fit(connection, kept) for kept in order}
            pairs.append((results[False], results[True]))
            connection.execute("SELECT madgpu._sweep('{}')")
    ratios = sorted(kept[0] / plain[0] for plain, kept in pairs)
    report("time with checkpoints", median(ratios), 1.03, f"{ratios[0]:.2f} to {ratios[-1]:.2f}")
    count = median(len(spent) for _, (_, spent) in pairs)
    share = median(sum(spent) / seconds for _, (seconds, spent) in pairs)
    report("share of that time spent on them", share, 0.03, f"{count:g} checkpoints a fit")


@contextlib.contextmanager
def _runner(bench: Bench) -> Iterator[None]:
    command = [sys.executable, "-m", "madgpu", "runner", "--dsn", bench.dsn]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as runner:
        try:
            yield
        finally:
            runner.terminate()


def yielding(bench: Bench) -> None:
    """How long a job waits for the GPU of a background job with a lower priority."""
    bench.load(_IMAGES)
    statement = sql.SQL(
        "SELECT * FROM madgpu.fit('bench_patient', {}, 'y', architecture := {}, batch_size := {},"
        """ epochs := 100000, options := '{{"device": "gpu"}}')"""
    ).format(_IMAGES.table, json.dumps(_IMAGES.architecture), _IMAGES.batch_size)
    state = "SELECT coalesce(max(epoch), 0) FROM madgpu.jobs WHERE state = 'running'"
    waits, rounds = [], []
    with bench.configured(simulated_gpus=1), _runner(bench), bench.connect() as connection:
        connection.execute(
            "CREATE TEMP TABLE few AS SELECT i, i > 9 y FROM generate_series(1, 99) i"
        )
        submit = "SELECT madgpu.submit(%s, '{\"priority\": -1}')"
        number, epoch = value(connection, submit, statement.as_string(connection)), 0
        for _ in range(bench.runs):
            while (now := value(connection, state)) < epoch + 3:
                time.sleep(0.2)
            epoch, asked = now, time.monotonic()
            result = harness.fit(connection, "few", epochs=1, device="gpu")
            waits.append(
                time.monotonic() - asked - sum(result["phases"][p] for p in ("train", "store"))
            )
            details = "SELECT (progress->>'seconds')::float8 FROM madgpu.submission_details"
            rounds.append(value(connection, details))
        value(connection, "SELECT madgpu.cancel(%s)", number)
    detail = f"a round takes {median(rounds):.2f} s"
    report("most seconds from asking to training", max(waits), median(rounds) + 5, detail)
