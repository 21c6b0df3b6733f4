"""Hosts, GPUs and jobs as tables, and `madgpu devices --watch`, which keeps them current."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live

from madgpu.client.api import Client
from madgpu.client.results import Row
from madgpu.client.terminal import output_console, rows_table, short_uuid

State = dict[str, list[Row]]

_BAR_WIDTH = 8


def watch(client: Client, interval: float, emit: Callable[[State], None] | None) -> None:
    """Run until interrupted. If `emit` is given, pass it each state and draw nothing."""
    console = output_console()
    if emit or not console.is_terminal:
        for state in _states(client, interval):
            if emit:
                emit(state)
            else:
                console.print(_screen(state), "")
    else:
        with Live(console=console, auto_refresh=False, screen=True) as live:
            for state in _states(client, interval):
                live.update(_screen(state), refresh=True)


def hosts_table(hosts: Sequence[Row]) -> RenderableType:
    return rows_table(hosts, "Hosts")


def gpus_table(gpus: Sequence[Row]) -> RenderableType:
    rows = [
        {
            "host": gpu["hostname"],
            "gpu": gpu["gpu_index"],
            "name": gpu["gpu_name"],
            "uuid": short_uuid(gpu["gpu_uuid"] or ""),
            "state": gpu["state"],
            "memory MB": _ratio(gpu["memory_used_mb"], gpu["memory_mb"]),
            "busy %": gpu["utilization"],
            "temp C": gpu["temperature"],
            "leased": _bar(float(gpu["load"] or 0)),
            "note": _gpu_note(gpu),
        }
        for gpu in gpus
    ]
    return rows_table(rows, "GPUs", when_empty="No GPUs; madgpu doctor says why.")


def jobs_table(jobs: Sequence[Row]) -> RenderableType:
    rows = [
        {
            "job": job["job_id"],
            "pid": job["pid"],
            "user": job["username"],
            "model": job["model"],
            "state": job["state"],
            "epoch": _ratio(job["epoch"], job["epochs"]),
            "loss": job["loss"],
            "gpus": [short_uuid(uuid) for uuid in job["gpu_uuids"] or ()],
            "since": job["started_at"] and f"{job['started_at'].astimezone():%H:%M:%S}",
            "reason": job["reason"],
        }
        for job in jobs
    ]
    return rows_table(rows, "Jobs", when_empty="No jobs.")


def _states(client: Client, interval: float) -> Iterator[State]:
    while True:
        yield {"hosts": client.hosts(), "gpus": client.gpus(), "jobs": client.jobs()}
        time.sleep(interval)


def _screen(state: State) -> RenderableType:
    heading = f"madgpu at {datetime.now():%H:%M:%S} (Ctrl-C ends)"
    tables = (hosts_table(state["hosts"]), gpus_table(state["gpus"]), jobs_table(state["jobs"]))
    return Group(heading, *(Group("", table) for table in tables))


def _gpu_note(gpu: Row) -> str | None:
    if gpu["taken_out_at"]:
        return str(gpu["reason"])
    if not gpu["usable"]:
        return f"unusable: {gpu['reason']}"
    if gpu["throttling"]:
        return f"throttled: {gpu['throttling']}"
    return "simulated" if gpu["simulated"] else None


def _ratio(part: Any, whole: Any) -> str | None:
    return None if whole is None else f"{part or 0}/{whole}"


def _bar(share: float) -> str:
    filled = round(min(share, 1) * _BAR_WIDTH)
    return f"{'#' * filled}{'.' * (_BAR_WIDTH - filled)} {share:.0%}"
