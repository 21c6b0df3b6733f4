"""Commands under `madgpu run`, and a random reservation for the soak."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import madgpu
from tests.helpers.database import Database, eventually

# This prints its own id and that of a child in another session. Both ignore SIGTERM.
STUBBORN = ["sh", "-c", "trap '' TERM; setsid sleep 600 & echo $$ $!; wait"]
# This prints its id and waits for the end of its input.
PATIENT = ["sh", "-c", "echo $$; cat"]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


def gpu_host(db):
    return db.value("SELECT min(hostname) FROM madgpu.hosts")


def giving_gpus(db, configure):
    """A fixture's body. Its function gives one host GPUs, which must be free after the test."""

    def give(simulated, **settings):
        configure(simulated_gpus=0)
        configure(hostname := gpu_host(db), simulated_gpus=simulated, **settings)
        return hostname

    yield give
    eventually(lambda: db.recovered() and not jobs(db) and not any(loads(db)), 10)


def loads(db):
    return db.column("SELECT load FROM madgpu.gpus ORDER BY hostname, gpu_index")


def jobs(db):
    return db.rows("SELECT * FROM madgpu.jobs ORDER BY job_id")


def usage(db, job):
    sql = "SELECT * FROM madgpu.usage WHERE job_id = %s AND started_at = %s"
    return db.row(sql, job["job_id"], job["started_at"])


def run_command(dsn, hostname, command, *flags):
    """The words of `madgpu run`. Only on PostgreSQL do the tests run on a host of the database."""
    where = ["--hostname", hostname] if hostname != os.uname().nodename else []
    return [sys.executable, "-m", "madgpu", "run", "--dsn", dsn, *where, *flags, "--", *command]


class Run(subprocess.Popen):
    """`madgpu run`, in a process group of its own."""

    def __init__(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__(run_command(*arguments), text=True, start_new_session=True, **pipes)

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)

    def pids(self):
        """Waits for the command's first line."""
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return [int(word) for word in line.split()]

    def ends(self):
        """Closes the command's input, and gives the exit status."""
        self.errors = self.communicate(timeout=60)[1]
        return self.returncode


def kill_holder(db, gpu_uuid):
    gpu = db.row("SELECT * FROM madgpu.gpus WHERE gpu_uuid = %s", gpu_uuid)
    segments = {row["hostname"]: row["segment_id"] for row in db.call("device_map")}
    content = segments[gpu["hostname"]] if db.greenplum else -1
    db.signal(content, gpu["leases"][0]["worker_pid"], "SIGKILL")


def random_reservation(dsn, generator):
    """Holds a share of a GPU for a moment, and checks that it comes back. Says how it ended."""
    way = generator.choice(
        [
            "commit",
            "rollback",
            "savepoint",
            "disconnect",
            "terminate",
            "client",
            "run",
            "run killed",
        ]
    )
    fraction, seconds = generator.choice([0.5, 1]), generator.uniform(0, 1)
    with Database(dsn) as observer, Database(dsn) as own:
        if way.startswith("run"):
            command = STUBBORN if way == "run killed" else PATIENT
            with Run(dsn, gpu_host(observer), command, f"--gpu-fraction={fraction}") as run:
                pids = run.pids()
                time.sleep(seconds)
                run.send_signal(signal.SIGKILL if way == "run killed" else 0)
                assert run.ends() == (-signal.SIGKILL if way == "run killed" else 0), run.errors
            eventually(lambda: not any(map(is_alive, pids)), 10)
        elif way == "client":
            with madgpu.connect(own.connection).reserve(gpu_fraction=fraction):
                time.sleep(seconds)
        else:
            _hold_in_sql(observer, own, {"gpu_fraction": fraction}, seconds, way)
    return f"reservation: {way}"


def _hold_in_sql(observer, own, options, seconds, way):
    def leases():
        held = observer.column("SELECT leases FROM madgpu.gpus")
        return [lease["fraction"] for each in held for lease in each if lease["pid"] == own.pid]

    own.run("BEGIN; SAVEPOINT before")
    own.run("SELECT * FROM madgpu.reserve(%s)", json.dumps(options))
    assert leases() == [options["gpu_fraction"]]
    time.sleep(seconds)
    if way == "disconnect":
        own.connection.close()
    elif way == "terminate":
        observer.run("SELECT pg_terminate_backend(%s)", own.pid)
    else:
        own.run("ROLLBACK TO before" if way == "savepoint" else way)
    eventually(lambda: not leases(), 10)
