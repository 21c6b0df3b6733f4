"""Reads the GPU's health, and drains and undrains it. The drain affects only the check's server."""

from __future__ import annotations

import os
import subprocess
import sys

from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Report

_READINGS = ("temperature", "power_watts", "ecc_errors", "throttling")


def check(database: Database, report: Report, gpu: Row) -> None:
    with report.attempt("health"):
        _readings(database, report, gpu)
    if not gpu["simulated"]:
        _self_test(report, gpu)
    with report.attempt("drain"):
        _drain(database, report, gpu)


def _now(database: Database, gpu: Row) -> Row:
    return database.rows("SELECT * FROM madgpu.gpus WHERE gpu_uuid = %s", gpu["gpu_uuid"])[0]


def _readings(database: Database, report: Report, gpu: Row) -> None:
    now = _now(database, gpu)
    # A card need not support a reading, but one that it gives must be in the right unit.
    is_plausible = 0 <= (now["temperature"] or 0) < 120 and 0 <= (now["power_watts"] or 0) < 3000
    detail = ", ".join(f"{name} {now[name]}" for name in ("state", *_READINGS))
    report.check("health", now["state"] == "ok" and is_plausible, detail)


def _self_test(report: Report, gpu: Row) -> None:
    """Runs the test that follows a CUDA error. On a healthy card it must run to its end."""
    done = subprocess.run(
        [sys.executable, "-m", "madgpu.devices.host.cuda_self_test", "shared"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": gpu["gpu_uuid"]},
        capture_output=True,
        text=True,
    )
    problem = (done.stdout + done.stderr).strip()
    report.check("self-test", not (problem or done.returncode), problem or "it passes")


def _drain(database: Database, report: Report, gpu: Row) -> None:
    def placed() -> tuple[str, str]:
        (row,) = database.rows("SELECT device FROM madgpu.device_map()")
        return _now(database, gpu)["state"], row["device"]

    which = gpu["hostname"], gpu["gpu_uuid"]
    try:
        database.rows("SELECT * FROM madgpu.drain(%s, %s, 'make gpu-check')", *which)
        drained = placed()
    finally:
        database.rows("SELECT madgpu.undrain(%s, %s)", *which)
    for name, found, expected in (
        ("drain", drained, ("drained", "cpu")),
        ("undrain", placed(), ("ok", "gpu")),
    ):
        report.check(name, found == expected, "it is {}, and a job gets the {}".format(*found))
