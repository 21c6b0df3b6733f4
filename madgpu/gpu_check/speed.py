"""Compares madgpu's epochs, after the first, with those of plain Keras."""

from __future__ import annotations

import statistics
import subprocess

import psycopg

from madgpu.gpu_check import plain_keras
from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Report
from madgpu.gpu_check.workloads import Workload


def own_epochs(database: Database, backend: str, workload: Workload, network: Row) -> list[Row]:
    database.rows(workload.table_sql)
    epochs, batch_size = plain_keras.EPOCHS, workload.batch_size
    database.fit("model", workload.name, network, epochs, batch_size, backend=backend)
    return database.rows("SELECT * FROM madgpu.history('model') ORDER BY epoch")


def steady(epochs: list[Row]) -> float:
    return float(statistics.median(each["seconds"] for each in epochs[1:]))


def compare(
    database: Database, report: Report, backend: str, gpu: Row, workload: Workload, network: Row
) -> list[Row] | None:
    """Returns madgpu's epochs. Neither a missed target nor a lack of time fails the check."""
    name, uuid = f"{workload.name} on {backend}", "" if gpu["simulated"] else gpu["gpu_uuid"]
    try:
        if report.seconds_left < 10:
            raise TimeoutError
        epochs = own_epochs(database, backend, workload, network)
        plain = plain_keras.epoch_seconds(backend, uuid, workload.name, report.seconds_left)
    except (TimeoutError, subprocess.TimeoutExpired, psycopg.errors.QueryCanceled):
        report.note("skip", name, f"out of time; run it alone, with --time {workload.name}")
        return None
    ours, theirs = steady(epochs), statistics.median(plain[1:])
    target = f"target {workload.target:g}" if uuid else "no target for a rehearsal"
    report.note(
        "slow" if uuid and ours / theirs > workload.target else "time",
        name,
        f"{ours / theirs:.2f} of the time ({target}): {workload.rows / ours:,.0f} rows/s, plain "
        f"Keras {workload.rows / theirs:,.0f}; first epochs {epochs[0]['seconds']:.1f} s and "
        f"{plain[0]:.1f} s",
    )
    return epochs
