"""Starts and stops a private server's runner, which keeps the file with its process id locked."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time

import psycopg

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.common.submissions import RUNNERS
from madgpu.devserver.layout import Layout

_SECONDS = 30


def _is_running(layout: Layout) -> bool:
    with contextlib.suppress(FileNotFoundError), open(layout.runner_pid) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def start(layout: Layout, dsn: str) -> None:
    if not _is_running(layout):
        command = [sys.executable, "-m", "madgpu", "runner", "--dsn", dsn]
        with open(layout.runner_pid, "w") as pid_file, open(layout.runner_log, "a") as log:
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            # The shell ends at once, so that the runner is not left as this process's child.
            subprocess.run(
                [
                    "/bin/sh",
                    "-c",
                    '"$@" 3>&1 >&2 & echo $!',
                    "sh",
                    *command,
                    "--while-exists",
                    layout.runner_pid,
                ],
                stdin=subprocess.DEVNULL,
                stdout=pid_file,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
    deadline = time.monotonic() + _SECONDS
    with psycopg.connect(dsn, autocommit=True) as connection:
        while not connection.execute(RUNNERS).rowcount:
            if time.monotonic() > deadline or not _is_running(layout):
                raise MadgpuError(f"the runner did not start; see {layout.runner_log}", NOT_READY)
            time.sleep(0.05)


def stop(layout: Layout) -> None:
    if _is_running(layout):
        with contextlib.suppress(ProcessLookupError, ValueError):
            os.kill(int(layout.runner_pid.read_text()), signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS
    while _is_running(layout) and time.monotonic() < deadline:
        time.sleep(0.05)
    layout.runner_pid.unlink(missing_ok=True)
