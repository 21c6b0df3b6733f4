"""A Greenplum with mirrors loses a segment, or the network to a host. See CONTRIBUTING.md."""

import contextlib
import os
import shlex
import subprocess
import time

import psycopg
import pytest

from tests.helpers.background import Submitted, statement
from tests.helpers.checkpoints import has_saved, resumed_after, saved
from tests.helpers.database import eventually

ON_HOST = shlex.split(os.environ.get("MADGPU_TEST_ON_HOST", ""))
RECOVER = os.environ.get("MADGPU_TEST_RECOVER")
ORPHAN_SECONDS = 120

pytestmark = [
    pytest.mark.skipif(not (ON_HOST and RECOVER), reason="needs a mirrored cluster's commands"),
    pytest.mark.timeout(900),
]


def on_host(hostname, *command, text=None):
    done = subprocess.run([*ON_HOST, hostname, *command], input=text, text=True, stdout=-1)
    assert done.returncode == 0
    return done.stdout


@contextlib.contextmanager
def cut_off(db, hostname):
    """Drops all packets between this host and the others, as a failed switch would."""
    others = db.column(
        "SELECT DISTINCT address FROM gp_segment_configuration WHERE hostname <> %s", hostname
    )
    listed = ", ".join(others)
    rules = (
        "table ip madgpu_test {\n"
        f"chain i {{ type filter hook input priority 0; ip saddr {{ {listed} }} drop; }}\n"
        f"chain o {{ type filter hook output priority 0; ip daddr {{ {listed} }} drop; }}\n}}\n"
    )
    on_host(hostname, "nft", "-f", "-", text=rules)
    try:
        yield
    finally:
        on_host(hostname, "nft", "delete", "table", "ip", "madgpu_test")


class Training:
    """An endless fit, with a GPU for every segment."""

    def __init__(self, db, own, iris):
        self.db, self.own, self._iris = db, own, iris
        self.options = {"device": "gpu", "wait_seconds": 0}
        self.job = own.later("fit", "interrupted", iris, "species", epochs=10**6, **self.options)
        eventually(lambda: own.said("epoch") or self.job.done())
        self.last = db.call("device_map")[-1]
        self.host = self.last["hostname"]
        leases = db.column("SELECT leases FROM madgpu.gpus WHERE hostname = %s", self.host)
        self.pids = {str(lease["worker_pid"]) for each in leases for lease in each}
        assert self.pids

    def workers_on_host(self):
        running = (line.split() for line in on_host(self.host, "ps", "-eo", "pid,stat").split("\n"))
        return self.pids & {words[0] for words in running if words and words[1][0] != "Z"}

    def failed_and_left_nothing(self):
        assert isinstance(self.job.exception(600), psycopg.Error)
        eventually(self.db.recovered, 300)
        eventually(lambda: self.db.value("SELECT sum(load) FROM madgpu.gpus") == 0, 10)
        assert not self.db.rows("SELECT * FROM madgpu.jobs") and not self.db.exists("interrupted")
        fitted = self.own.fit("after_failover", self._iris, "species", epochs=1, **self.options)
        assert (fitted["rows"], fitted["cpu_workers"]) == (150, 0)
        assert self.own.value("SELECT pg_backend_pid()") == self.own.pid
        assert self.host != self.db.call("devices_used", "after_failover")[-1]["hostname"]


@pytest.fixture
def training(greenplum, configure, connect, iris):
    configure(simulated_gpus=len(greenplum.call("device_map")))
    yield Training(greenplum, connect(), iris)
    subprocess.run(RECOVER, shell=True, check=True)
    eventually(greenplum.recovered)


def stop_primary(db, segment):
    sql = "SELECT datadir FROM gp_segment_configuration WHERE role = 'p' AND content = %s"
    datadir, host = db.value(sql, segment["segment_id"]), segment["hostname"]
    postmaster = on_host(host, "head", "-n1", f"{datadir}/postmaster.pid").strip()
    on_host(host, "kill", "-QUIT", postmaster)
    db.run("SELECT gp_request_fts_probe_scan()")


def test_a_failover_during_a_fit(db, training):
    stop_primary(db, training.last)
    training.failed_and_left_nothing()
    assert not training.workers_on_host()


def test_a_host_that_is_cut_off_frees_its_gpus(db, training):
    with cut_off(db, training.host):
        eventually(lambda: not training.workers_on_host(), ORPHAN_SECONDS)
        training.failed_and_left_nothing()


def test_a_short_outage_costs_nothing(db, training):
    with cut_off(db, training.host):
        time.sleep(20)
    epochs = len(training.own.said("epoch"))
    eventually(lambda: len(training.own.said("epoch")) > epochs + 1 or training.job.done(), 120)
    assert not training.job.done() and training.workers_on_host() == training.pids
    training.own.connection.cancel_safe()
    assert training.job.exception().sqlstate == "57014"


def test_a_background_fit_finishes_on_the_promoted_mirror(greenplum, iris, configure, runner):
    db, epochs = greenplum, 500
    configure(simulated_gpus=len(db.call("device_map")))
    job = Submitted(db, statement("fit", "promoted", iris, "species", epochs=epochs, device="gpu"))
    has_saved(db, job, 100)
    last, before = db.call("device_map")[-1], saved(db, job)["loop"]["history"]
    try:
        stop_primary(db, last)
        eventually(db.recovered, 300)
        assert job.finishes()[0]["rows"] == 150 and job["attempts"] > 1
        history = db.call("history", "promoted")
        assert [row["epoch"] for row in history] == list(range(1, epochs + 1))
        assert resumed_after(job) >= len(before) >= 100
        assert [row["loss"] for row in history[: len(before)]] == [row["loss"] for row in before]
        assert db.call("devices_used", "promoted")[-1]["hostname"] != last["hostname"]
    finally:
        subprocess.run(RECOVER, shell=True, check=True)
        eventually(db.recovered)
