"""`madgpu run` and the client's `reserve`, on simulated GPUs."""

import os
import pty
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import madgpu
from madgpu import MadgpuError
from tests.helpers import nvml_stand_in
from tests.helpers.database import eventually
from tests.helpers.reservations import (
    PATIENT,
    STUBBORN,
    Run,
    giving_gpus,
    is_alive,
    jobs,
    kill_holder,
    loads,
    run_command,
    usage,
)

SHOWS_GPUS = 'echo "$CUDA_VISIBLE_DEVICES|$MADGPU_GPU_UUIDS|$MADGPU_GPU_FRACTION"'
# This reports each signal that it gets, and exits at SIGTERM.
REPORTS_SIGNALS = """
import os, signal
awaited = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print(os.getpid(), int(os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()), flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGTERM:
    print(number.name, flush=True)
raise SystemExit(7)
"""


@pytest.fixture
def gpus(db, configure):
    yield from giving_gpus(db, configure)


def finish(*arguments, **settings):
    return subprocess.run(run_command(*arguments), capture_output=True, text=True, **settings)


def test_a_command_gets_its_gpus_input_and_arguments_and_gives_its_status(db, dsn, gpus):
    hostname = gpus(3)
    script = f'{SHOWS_GPUS}; cat; printf "[%s]" "$@"; yes | head -0; exit 42'
    words = ["sh", "-c", script, "sh", "--gpus", "--", "a b", "$HOME", ""]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "0"}
    flags = "--gpus=2", "--gpu-fraction=0.5"
    done = finish(dsn, hostname, words, *flags, input="typed\n", env=environment)
    uuids = ",".join(f"GPU-simulated-{hostname}-{index}" for index in (0, 1))
    assert done.stdout == f"|{uuids}|0.5\ntyped\n[--gpus][--][a b][$HOME][]"
    assert done.returncode == 42 and "Broken pipe" not in done.stderr
    assert loads(db) == [0, 0, 0]
    last = db.row("SELECT * FROM madgpu.usage ORDER BY finished_at DESC LIMIT 1")
    assert (last["model"], last["state"]) == ("reservation", "done")


def test_a_real_gpu_is_named_in_both_variables(dsn, private_server):
    if private_server is None:
        pytest.skip("needs the private server, which has the stand-in NVML")
    nvml_stand_in.write_scenario(private_server.nvml_scenario, nvml_stand_in.Device("GPU-real"))
    try:
        done = finish(dsn, socket.gethostname(), ["sh", "-c", f"{SHOWS_GPUS}; kill -SEGV $$"])
    finally:
        private_server.nvml_scenario.unlink()
    assert (done.stdout, done.returncode) == ("GPU-real|GPU-real|1\n", 128 + signal.SIGSEGV)


@pytest.mark.parametrize(
    ("words", "flags", "status", "message"),
    [
        (["no-such-program"], ["--gpus=2"], 127, "no-such-program: command not found"),
        ([__file__], [], 126, "Permission denied"),
        ([], [], 2, "give the command to run"),
        (["echo", "ran"], ["--gpus=2"], 1, "cannot reserve 2 GPUs"),
    ],
)
def test_a_command_that_cannot_run(dsn, gpus, words, flags, status, message):
    done = finish(dsn, gpus(1), words, *flags)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_each_signal_arrives_once_and_the_command_has_the_terminal(dsn, gpus):
    words = run_command(dsn, gpus(1), [sys.executable, "-c", REPORTS_SIGNALS])
    keyboard, terminal = pty.openpty()
    # setsid makes the terminal the controlling one of a new session.
    with subprocess.Popen(
        ["setsid", "--ctty", *words], stdin=terminal, stdout=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout.readline().split()[1] == "1"
        os.write(keyboard, b"\x03")
        assert run.stdout.readline() == "SIGINT\n"
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            time.sleep(0.1)
            run.send_signal(number)
            assert run.stdout.readline() == f"{number.name}\n"
        run.terminate()
        assert (run.stdout.read(), run.wait()) == ("", 7)
    os.close(keyboard)
    os.close(terminal)


def test_children_that_a_command_leaves_behind_are_ended(dsn, gpus):
    done = finish(dsn, gpus(1), ["sh", "-c", "setsid sleep 600 & echo $!"], timeout=60)
    assert done.returncode == 0 and not is_alive(int(done.stdout))


@pytest.mark.parametrize(
    "victim",
    ["holder", *(pytest.param(v, marks=pytest.mark.long) for v in ("backend", "server"))],
)
def test_a_lost_reservation_ends_the_command(db, dsn, connect, gpus, victim):
    command = STUBBORN if victim == "backend" else ["sh", "-c", "sleep 600 & echo $$ $!; wait"]
    with Run(dsn, gpus(1), command) as run:
        pids, (job,) = run.pids(), jobs(db)
        if victim == "backend":
            db.run("SELECT pg_terminate_backend(%s)", job["pid"])
        elif victim == "holder":
            kill_holder(db, job["gpu_uuids"][0])
        else:
            crashing = connect()
            with pytest.raises(psycopg.OperationalError):
                crashing.signal(-1, crashing.pid, "SIGKILL")
        assert run.ends() == 1 and "the reservation was lost" in run.errors
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    "victim", ["madgpu", *(pytest.param(v, marks=pytest.mark.long) for v in ("group", "keeper"))]
)
def test_the_gpu_is_held_until_a_killed_runs_last_process_has_ended(db, dsn, gpus, victim):
    with Run(dsn, gpus(1), STUBBORN) as run:
        pids = run.pids()
        keeper = int(Path(f"/proc/{pids[0]}/stat").read_text().split()[3])
        os.kill({"madgpu": run.pid, "group": -run.pid, "keeper": keeper}[victim], signal.SIGKILL)
        eventually(lambda: loads(db) == [0], 10)
        assert not any(map(is_alive, pids))


def test_a_long_reservation_meets_no_timeout_and_lets_vacuum_work(db, dsn, connect, gpus):
    hostname, blocker = gpus(1), connect()
    timeouts = db.column(
        "SELECT name FROM pg_settings WHERE name ~ '^(statement|transaction|idle_.*)_timeout$'"
        " OR name = 'gp_vmem_idle_resource_timeout'"
    )
    settings = [f"-c {name}=700" for name in timeouts]
    settings.append("-c default_transaction_isolation=serializable")
    db.run("CREATE TABLE vacuumed (i int, filler text)")
    blocker.run("BEGIN; SELECT * FROM madgpu.reserve()")
    with Run(make_conninfo(dsn, options=" ".join(settings)), hostname, PATIENT) as run:
        assert "waiting for GPU 0" in run.stderr.readline()
        time.sleep(1)
        blocker.run("COMMIT")
        run.pids()
        db.run("INSERT INTO vacuumed SELECT i, repeat('x', 99) FROM generate_series(1, 9999) i")
        db.run("DELETE FROM vacuumed")
        time.sleep(2.2)
        size = "SELECT pg_relation_size('vacuumed')"
        eventually(lambda: db.run("VACUUM vacuumed") and db.value(size) == 0, 10)
        assert loads(db) == [1] and run.ends() == 0, run.errors


class Relay:
    """Forwards one connection to the test's server, until it is told to drop everything."""

    def __init__(self, db):
        info, self.is_cut = db.connection.info, False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.dsn = make_conninfo(db.dsn, host="127.0.0.1", port=self._listener.getsockname()[1])
        if info.host.startswith("/"):
            self._server = socket.socket(socket.AF_UNIX)
            self._server.connect(f"{info.host}/.s.PGSQL.{info.port}")
        else:
            self._server = socket.create_connection((info.host, info.port))
        threading.Thread(target=self._forward, daemon=True).start()

    def _forward(self):
        with self._listener, self._server as server, self._listener.accept()[0] as client:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if not self.is_cut:
                    (server if source is client else client).sendall(data)


@pytest.mark.long
def test_a_silent_server_ends_the_command(db, gpus):
    hostname, relay = gpus(1, orphan_seconds=6), Relay(db)
    with Run(relay.dsn, hostname, ["sh", "-c", "echo $$; sleep 600"]) as run:
        (pid,) = run.pids()
        relay.is_cut = True
        assert run.ends() == 1 and "has not answered for 2 s" in run.errors
    assert not is_alive(pid)


def test_a_command_and_a_fit_take_turns(db, dsn, connect, gpus, points_table):
    hostname, trainer = gpus(1), connect()
    options = {"device": "gpu", "epochs": 10**6, "hidden_units": []}
    with Run(dsn, hostname, PATIENT) as first:
        first.pids()
        fit = trainer.later("fit", "in_turn", points_table, "Side", **options)
        eventually(lambda: trainer.said(f"held by job {jobs(db)[0]['job_id']}") or fit.done())
        assert not trainer.said("epoch") and first.ends() == 0
    eventually(lambda: trainer.said("epoch") or fit.done())
    with Run(dsn, hostname, ["echo", "ran"]) as second:
        assert f"(pid {trainer.pid}," in second.stderr.readline()
        assert second.poll() is None and not fit.done()
        trainer.connection.cancel_safe()
        assert second.stdout.read() == "ran\n" and second.ends() == 0


@pytest.mark.long
def test_commands_and_fits_never_collide(db, dsn, connect, gpus, points_table, tmp_path):
    """Each command locks a file that is named after its GPU, and looks at that GPU's jobs."""
    hostname = gpus(2)
    program = f"""
import fcntl, os, time, psycopg
uuid = os.environ["MADGPU_GPU_UUIDS"]
fcntl.flock(file := open(f"{tmp_path}/{{uuid}}", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
for _ in range(3):
    sql = "SELECT model FROM madgpu.jobs WHERE %s = ANY (gpu_uuids)"
    assert psycopg.connect({dsn!r}).execute(sql, [uuid]).fetchall() == [("reservation",)]
    time.sleep(0.2)
print(uuid)
"""
    options = {"device": "gpu", "max_gpus": 1, "epochs": 20, "hidden_units": []}
    with ThreadPoolExecutor(6) as threads:
        runs, fits = [], []
        for number in range(6):
            runs.append(threads.submit(finish, dsn, hostname, [sys.executable, "-c", program]))
            fits.append(connect().later("fit", f"mixed_{number}", points_table, "Side", **options))
    assert [run.result().returncode for run in runs] == [0] * 6, [r.result().stderr for r in runs]
    assert [fit.result(200)["gpu_workers"] for fit in fits] == [1] * 6


def test_a_with_block_holds_gpus_whatever_the_clients_transactions_do(db, dsn, gpus):
    hostname = gpus(3)
    with psycopg.connect(dsn) as connection:
        with madgpu.connect(connection).reserve(gpus=2, gpu_fraction=0.5) as held:
            assert list(held) == ["hostname", "gpu_index", "gpu_uuid", "gpu_fraction"]
            assert list(held["gpu_index"]) == [0, 1] and set(held["hostname"]) == {hostname}
            connection.commit()
            with pytest.raises(psycopg.errors.DivisionByZero):
                connection.execute("SELECT 1 / 0")
            (job,) = jobs(db)
            assert loads(db) == [0.5, 0.5, 0]
        assert loads(db) == [0, 0, 0] and usage(db, job)["state"] == "done"


@pytest.mark.long
def test_a_with_block_never_waits_for_itself_and_ends_with_an_exception(db, client, gpus):
    gpus(1)
    with (
        pytest.raises(MadgpuError, match="its own connection has reserved"),
        client.reserve(),
        client.reserve(),
    ):
        pass
    assert loads(db) == [0]
    with client.reserve(), pytest.raises(MadgpuError, match="its own connection has reserved"):
        client.query("SELECT * FROM madgpu.reserve()")


def test_a_with_block_reports_a_loss(db, client, gpus):
    gpus(1)
    with pytest.raises(MadgpuError, match="the reservation was lost"), client.reserve() as (gpu,):
        kill_holder(db, gpu["gpu_uuid"])


def test_a_with_block_reserves_as_the_clients_present_role(db, connect, gpus):
    gpus(1)
    own = connect()
    for become in ("SET ROLE madgpu_user", "RESET ROLE; SET SESSION AUTHORIZATION madgpu_user"):
        own.run(become)
        with madgpu.connect(own.connection).reserve():
            assert [job["username"] for job in jobs(db)] == ["madgpu_user"]
