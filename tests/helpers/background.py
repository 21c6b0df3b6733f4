"""Runners, and the shorthands that the tests of background jobs use."""

import json
import signal
import subprocess
import sys

from psycopg import sql

from madgpu.common.submissions import FINAL_STATES, RUNNERS
from tests.helpers.database import eventually

FOR_EVER = {"epochs": 10**6, "hidden_units": []}
BRIEF = {"epochs": 1, "hidden_units": []}


def job_of(db, own, state):
    sql = "SELECT * FROM madgpu.jobs WHERE username = %s AND state = %s"
    waits = " AND reason IS NOT NULL" * (state == "waiting")
    return eventually(lambda: db.rows(sql + waits, own.role, state))[0]


class Runner:
    def __init__(self, db, *flags):
        self.db, known = db, set(db.column(RUNNERS))
        command = [sys.executable, "-m", "madgpu", "runner", "--dsn", db.dsn, *flags]
        self.process = subprocess.Popen(command)
        (self._backend,) = eventually(lambda: set(db.column(RUNNERS)) - known)

    def end(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait(30)
        eventually(lambda: self.db.recovered() and self._backend not in self.db.column(RUNNERS))


def statement(function, *positional, **named):
    """Keywords that are not the function's arguments are options."""
    arguments = {k: named.pop(k) for k in ("epochs", "batch_size", "architecture") if k in named}
    arguments["options"] = {"seed": 1, "replace": not named.get("warm_start"), **named}

    def literal(value):
        return sql.quote(json.dumps(value) if isinstance(value, dict) else value)

    listed = [*map(literal, positional), *(f"{k} := {literal(v)}" for k, v in arguments.items())]
    return f"SELECT * FROM madgpu.{function}({', '.join(listed)})"


class Submitted:
    def __init__(self, db, text, **options):
        self.db, self.id = db, db.call("submit", text, options)[0]["submit"]

    def __getitem__(self, column):
        both = "madgpu.submissions JOIN madgpu.submission_details USING (id)"
        return self.db.row(f"SELECT * FROM {both} WHERE id = %s", self.id)[column]

    def reaches(self, epoch):
        eventually(lambda: (self["epoch"] or 0) >= epoch or self["state"] in FINAL_STATES, 120)
        assert self["state"] == "running", self["error"]

    def wait(self):
        return self.db.value("SELECT madgpu.wait(%s, 240)", self.id)

    def finishes(self):
        assert self.wait() == "done", self["error"]
        return self["result"]

    def cancel(self):
        return self.db.value("SELECT madgpu.cancel(%s)", self.id)

    def said(self, text):
        return [notice for notice in self["notices"] or () if text in notice]

    def kill_a_worker(self):
        """It must have a GPU, whose lease names it."""
        segments = {row["hostname"]: row["segment_id"] for row in self.db.call("device_map")}
        hostname, pid = next(
            (gpu["hostname"], lease["worker_pid"])
            for gpu in self.db.rows("SELECT * FROM madgpu.gpus")
            for lease in gpu["leases"]
            if lease["pid"] == self["pid"]
        )
        self.db.signal(segments[hostname] if self.db.greenplum else -1, pid, "SIGKILL")

    def terminate(self):
        assert self.db.value("SELECT pg_terminate_backend(%s)", self["pid"])
