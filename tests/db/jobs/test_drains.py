"""drain and undrain, on simulated GPUs."""

import json
import shutil
import tempfile
from pathlib import Path

import psycopg
import pytest

import madgpu
from madgpu.cli.main import main
from madgpu.devserver import server
from tests.helpers.background import FOR_EVER, Submitted, statement
from tests.helpers.database import Database, eventually

EVICT = {"evict": True}


@pytest.fixture
def host(db, configure):
    """The name of the first segment's host. Every host has two GPUs, and ends up undrained."""
    configure(simulated_gpus=2)
    hostnames = db.column("SELECT hostname FROM madgpu.hosts")
    yield db.call("device_map")[0]["hostname"]
    for hostname in hostnames:
        db.call("undrain", hostname)


def gpus(db, host):
    return db.rows("SELECT * FROM madgpu.gpus WHERE hostname = %s ORDER BY gpu_index", host)


def states(db, host):
    return [gpu["state"] for gpu in gpus(db, host)]


def by_hand(db, op, **arguments):
    """Sends segment 0 a request, as any member can, and returns whether its reply says yes."""
    worker = "0" if db.greenplum else "-1"
    envelope = {"version": madgpu.__version__, "secret": "", "op": op, "arguments": arguments}
    where = "FROM gp_dist_random('gp_id')" * db.greenplum
    literal = psycopg.sql.quote(json.dumps({**envelope, "to": {worker: {}}}))
    replies = db.column(f"SELECT madgpu._segment({literal}, '') {where}")
    return any(b'"yes": true' in reply for reply in filter(None, replies))


def start_by_hand(db, gpu):
    lease = {"gpu_uuid": gpu["gpu_uuid"], "fraction": 1, "memory_limit_mb": 1000}
    return by_hand(db, "start", hostname=gpu["hostname"], job_id=0, pid=0, **lease)


def test_a_drained_gpu_gets_no_work_until_undrain(db, host):
    reason = 'the fan\'s "loud"; --'
    assert db.call("drain", host, "0", reason) == []
    first, second = gpus(db, host)
    assert (first["state"], first["usable"], second["state"]) == ("drained", False, "ok")
    assert first["reason"].startswith("drained since 20") and first["reason"].endswith(reason)
    placed = db.call("device_map")[0]
    assert placed["gpu_index"] == 1 and f"GPU 0 is {first['reason']}" in placed["reason"]

    db.call("undrain", host, first["gpu_uuid"])
    assert states(db, host) == ["ok", "ok"] and db.call("device_map")[0]["gpu_index"] == 0
    period = db.row(
        "SELECT * FROM madgpu.gpu_timeline WHERE started_at = %s", first["taken_out_at"]
    )
    assert (period["gpu_uuid"], period["state"]) == (first["gpu_uuid"], "drained")
    assert period["reason"] == reason and period["started_at"] < period["finished_at"]


def test_a_hosts_drain_holds_for_every_database_and_every_gpu(db, host, scratch_database):
    db.call("drain", host)
    with scratch_database() as dsn, Database(dsn) as other:
        other.run("CREATE EXTENSION madgpu")
        other.call("configure_host", "*", {"simulated_gpus": 3})
        assert states(other, host) == ["drained"] * 3
        assert other.call("device_map")[0]["device"] == "cpu"
        elsewhere = other.column("SELECT state FROM madgpu.gpus WHERE hostname <> %s", host)
        assert "drained" not in elsewhere
        other.call("undrain", host, "1")
        assert states(db, host) == ["drained", "ok"]
        db.call("undrain", host)
        assert states(other, host) == ["ok"] * 3


@pytest.mark.long
def test_a_drain_survives_a_reboot_and_stays_on_its_own_server(db, host, private_server):
    if private_server is None:
        pytest.skip("starts a private server")
    with tempfile.TemporaryDirectory(prefix="madgpu-test-") as root:
        Path(root).chmod(0o711)
        directory, run_dir = Path(root, "server"), f"{root}/run"
        for is_first in (True, False):
            dsn = server.up(directory, run_dir=run_dir, settings={"fsync": "off"}, log=len)
            try:
                with Database(dsn) as own:
                    if is_first:
                        own.call("configure_host", "*", {"simulated_gpus": 2})
                        own.call("drain", host, "1")
                    assert states(own, host) == ["ok", "drained"]
            finally:
                server.down(directory)
            shutil.rmtree(run_dir)
    assert states(db, host) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("drain", ["2"], r"has no GPU '2'; choose from 0 \(GPU-"),
        ("drain", ["GPU-"], "has no GPU 'GPU-'"),
        ("drain", [""], "has no GPU ''"),
        ("undrain", ["-1"], "has no GPU '-1'"),
        ("drain", ["0", "two\nlines"], "printable"),
        ("drain", ["0", None, {"evicts": True}], 'did you mean "evict"'),
        ("configure_host", [{"gpus": [0, 2]}], 'has no GPU 2, which "gpus" names'),
        ("configure_host", [{"gpus": ["GPU-x"], "simulated_gpus": 1}], "has no GPU 'GPU-x'"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(db, host, function, arguments, message):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
        db.call(function, host, *arguments)
    assert [gpu["usable"] for gpu in gpus(db, host)] == [True, True]


def test_unknown_hosts_and_gpus_that_no_host_has(db, host):
    for hostname in (None, "*", f"{host}x"):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="the cluster has no host"):
            db.call("drain", hostname)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="has no GPU 2"):
        db.call("configure_host", "*", {"simulated_gpus": 2, "gpus": [2]})


def test_a_member_gets_neither_the_functions_nor_past_a_drain(db, host, new_role):
    member, first = new_role(), gpus(db, host)[0]
    db.call("drain", host, "0")
    for attempt in (
        lambda: member.call("drain", host, "1"),
        lambda: member.call("undrain", host),
        lambda: by_hand(member, "take_out", hostname=host),
        lambda: by_hand(member, "put_back", hostname=host),
        lambda: by_hand(member, "end_workers", uuids=[first["gpu_uuid"]], spared=[]),
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            attempt()
    assert not start_by_hand(member, first)
    assert states(member, host) == ["drained", "ok"]


def test_an_idle_holder_keeps_its_gpu_until_it_is_evicted(db, host, new_role):
    member = new_role()
    with member.connection.transaction():
        assert start_by_hand(member, gpus(db, host)[0])
        (holder,) = db.call("drain", host, "0")
        assert (holder["username"], holder["action"]) == (member.role, None)
        assert states(db, host) == ["draining", "ok"]
        assert db.call("drain", host, "0", None, EVICT)[0]["action"] == "cancelled"
        assert states(db, host) == ["drained", "ok"]


def test_a_waiting_job_obeys_a_drain_and_an_evicted_one_is_cancelled(
    db, host, connect, iris, hold_gpus
):
    release, other = hold_gpus(), connect()
    fit = other.later("fit", "evicted", iris, "species", device="gpu", max_gpus=1, **FOR_EVER)
    eventually(lambda: db.rows("SELECT * FROM madgpu.jobs WHERE reason LIKE 'waiting%'"))
    for hostname in db.column("SELECT hostname FROM madgpu.hosts"):
        db.call("drain", hostname, "0" if hostname == host else None)
    release()
    (job,) = eventually(lambda: db.rows("SELECT * FROM madgpu.jobs WHERE epoch > 0"))
    assert (job["gpu_uuids"], job["submission_id"]) == ([gpus(db, host)[1]["gpu_uuid"]], None)

    (holder,) = db.call("drain", host, "1")
    assert (holder["job_id"], holder["pid"]) == (job["job_id"], other.pid) and not fit.done()
    db.call("drain", host, "1", "a new fan", EVICT)
    with pytest.raises(psycopg.errors.QueryCanceled):
        fit.result(60)
    assert other.said(f"a superuser has drained GPU 1 of {host} (a new fan)")
    used = db.row("SELECT * FROM madgpu.usage WHERE started_at = %s", job["started_at"])
    assert (used["state"], used["gpu_uuids"]) == ("cancelled", job["gpu_uuids"])
    periods = "SELECT state FROM madgpu.gpu_timeline WHERE job_id = %s AND started_at >= %s"
    assert db.column(periods, job["job_id"], job["started_at"]) == ["waiting", "running"]
    with pytest.raises(psycopg.errors.InsufficientResources, match="a new fan"):
        other.fit("evicted", iris, "species", device="gpu")


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_an_evicted_background_fit_resumes_elsewhere(db, host, iris, runner, device):
    def resumes_on(wanted):
        eventually(lambda: job.said("resuming from the checkpoint"))
        (running,) = db.rows("SELECT * FROM madgpu.jobs WHERE submission_id = %s", job.id)
        assert set(running["gpu_uuids"]) <= wanted and bool(running["gpu_uuids"]) == bool(wanted)
        assert (job["state"], job["attempts"]) == ("running", 1)

    own = {gpu["gpu_uuid"] for gpu in gpus(db, host)}
    others = set(db.column("SELECT gpu_uuid FROM madgpu.gpus")) - own
    fit = statement("fit", "moved", iris, "species", device=device, **FOR_EVER)
    job = Submitted(db, fit, retries=0)
    job.reaches(2)
    (holder,) = db.call("drain", host, None, None, EVICT)
    assert (holder["submission_id"], holder["action"]) == (job.id, "moves")
    if others or device == "auto":
        resumes_on(others)
    else:
        eventually(lambda: job.said("waiting for a drained GPU to return"))
        db.call("undrain", host, "1")
        resumes_on({gpus(db, host)[1]["gpu_uuid"]})
    assert job.said("this job moves") and states(db, host)[0] == "drained"


@pytest.mark.long
def test_an_evicted_search_resumes_elsewhere(db, host, iris, runner):
    search = statement("tune", "moved", iris, "species", {"batch_size": [8, 16]}, **FOR_EVER)
    job = Submitted(db, search, retries=0)
    eventually(lambda: db.rows("SELECT * FROM madgpu.jobs WHERE epoch > 2"), 120)
    assert db.call("drain", host, "0", None, EVICT)[0]["action"] == "moves"
    eventually(lambda: job.said("resuming from the checkpoint"), 120)
    assert (job["state"], job["attempts"], states(db, host)) == ("running", 1, ["drained", "ok"])


def test_usage_still_reads_a_job_that_an_earlier_version_recorded(db):
    seconds = dict.fromkeys(("gpu_seconds", "cpu_seconds", "waited_seconds"), 0)
    times = {"started_at": 1e9, "finished_at": 1e9}
    row = {"job_id": 0, "username": "earlier", "model": None, "state": "done", **seconds, **times}
    db.probe_coordinator(
        "installation()\n"
        "from madgpu.db.coordinator.jobs.server_files import path_of\n"
        "from madgpu.devices.host import journal\n"
        f"journal.append(path_of(GD['madgpu']._session(), 'usage.jsonl'), {row})"
    )
    assert db.column("SELECT gpu_uuids FROM madgpu.usage WHERE username = 'earlier'") == [None]
    assert not db.rows("SELECT * FROM madgpu.gpu_timeline WHERE username = 'earlier'")


def test_the_commands_and_the_plot(db, host, dsn, capsys, tmp_path):
    def run(*arguments):
        assert main(["--dsn", dsn, *arguments]) == 0
        return capsys.readouterr().out

    assert "no job is running" in run("drain", host, "0", "--reason", "fan", "--evict")
    assert "drained" in run("devices")
    assert "Wrote" in run("usage", "--days", "1", "--plot", str(tmp_path / "usage.svg"))
    assert f"{host} GPU 0" in (picture := (tmp_path / "usage.svg").read_text())
    assert "drained" in picture
    run("undrain", host)
    with madgpu.connect(dsn, dataframes=False) as client:
        assert client.drain(host, 1) == [] and states(db, host) == ["ok", "drained"]
        client.undrain(host, 1)
    assert states(db, host) == ["ok", "ok"]
