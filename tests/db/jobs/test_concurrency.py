"""What other transactions do during a job neither blocks it on a GPU nor changes its result."""

import psycopg
import pytest

from tests.helpers.database import eventually

GPU = {"device": "gpu", "max_gpus": 1, "epochs": 1, "hidden_units": []}


@pytest.fixture
def one_gpu(configure):
    configure(simulated_gpus=1)


def waits_for_a_lock(db, other):
    return db.rows("SELECT 1 FROM pg_locks WHERE pid = %s AND NOT granted", other.pid)


def queued(other, *call, **named):
    job = other.later(*call, **named)
    eventually(lambda: other.said("waiting for GPU") or job.done())
    return job


@pytest.mark.parametrize(
    ("locked", "mode"),
    [
        ("locked_model", "SHARE"),
        ("locked_source", "ACCESS EXCLUSIVE"),
        ("locked_validation", "ACCESS EXCLUSIVE"),
        ("madgpu.host_settings", "ACCESS EXCLUSIVE"),
    ],
)
def test_a_job_waits_for_locks_before_it_takes_a_gpu(
    db, connect, table, one_gpu, iris, iris_model, locked, mode
):
    table("locked_model", f"AS SELECT * FROM {iris_model}")
    table("locked_source", f"AS SELECT * FROM {iris}")
    table("locked_validation", f"AS SELECT * FROM {iris}")
    table("over_locked", "AS SELECT * FROM locked_source", "VIEW")
    other = connect()
    with db.connection.transaction():
        db.run(f"LOCK {locked} IN {mode} MODE")
        job = other.later(
            "fit", "locked_model", "over_locked", "species", validation="locked_validation", **GPU
        )
        eventually(lambda: waits_for_a_lock(db, other) or job.done())
        assert db.value("SELECT sum(load) FROM madgpu.gpus") == 0
    assert job.result()["gpu_workers"] == 1


def test_a_lock_that_only_the_scan_meets_fails_the_job(db, connect, table, one_gpu, hold_gpus):
    if db.greenplum:
        pytest.skip("a function on a segment cannot read a distributed table")
    table("factor", "AS SELECT 2::real AS value")
    body = "BEGIN RETURN (SELECT value FROM factor); END"
    db.run(f"CREATE FUNCTION factor() RETURNS real LANGUAGE plpgsql STABLE AS $$ {body} $$")
    rows = "i * factor() AS x, i::real AS y FROM generate_series(1, 9) i"
    table("scaled", f"AS SELECT {rows}", "VIEW")
    release = hold_gpus()
    job = queued(connect(), "fit", "blocked", "scaled", "y", **GPU)
    with db.connection.transaction():
        db.run("LOCK factor")
        release()
        with pytest.raises(psycopg.errors.LockNotAvailable, match="LOCK that table first"):
            job.result(60)


def test_rows_committed_meanwhile_are_not_seen(db, connect, table, one_gpu, hold_gpus):
    # One value of the distribution key: the other segments get their first rows meanwhile.
    rows = "0 AS k, 'c' || i % 2 AS c, 'y' || i % 2 AS y FROM generate_series(1, 40) i"
    table("growing", f"AS SELECT {rows}{db.distributed('BY (k)')}")
    release = hold_gpus()
    job = queued(connect(), "fit", "consistent", "growing", "y", features="c", **GPU)
    db.run("INSERT INTO growing SELECT i, 'new', 'new' FROM generate_series(1, 100) i")
    db.run("DELETE FROM growing WHERE y = 'y0'")
    release()
    assert job.result()["rows"] == 40
    assert db.value("SELECT classes FROM madgpu.models WHERE model ~ 'consistent'") == ["y0", "y1"]


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_a_model_replaced_meanwhile_answers_as_it_was(
    db, connect, table, iris, iris_model, configure, hold_gpus, call
):
    table("replaced", f"AS SELECT * FROM {iris_model}")
    configure(simulated_gpus=1)
    release = hold_gpus()
    job = queued(connect(), call, "replaced", iris, device="gpu", max_gpus=1)
    db.fit("replaced", iris, "species", epochs=1, device="cpu")
    release()
    found, expected = job.result(), getattr(db, call)(iris_model, iris, device="cpu")
    if call == "evaluate":
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    else:
        assert [row["prediction"] for row in found] == [row["prediction"] for row in expected]


def test_a_drop_of_the_model_waits_for_its_fit(
    db, connect, table, iris, iris_model, one_gpu, hold_gpus
):
    table("dropped", f"AS SELECT * FROM {iris_model}")
    release, dropper = hold_gpus(), connect()
    job = queued(connect(), "fit", "dropped", iris, "species", **GPU)
    drop = dropper.later("run", "DROP TABLE dropped")
    eventually(lambda: waits_for_a_lock(db, dropper) or drop.done())
    release()
    assert job.result()["epochs"] == 1 and drop.result() and not db.exists("dropped")


@pytest.mark.parametrize("option", ["replace", "warm_start"])
def test_a_read_only_transaction_fails_before_any_work(db, iris, iris_model, option):
    with db.connection.transaction(force_rollback=True):
        db.run("SET TRANSACTION READ ONLY")
        assert db.evaluate(iris_model, iris)["rows"] == 150
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction, match=iris_model):
            db.fit(iris_model, iris, "species", **{option: True})
    assert not db.said("epoch")


def test_gpus_names_each_leases_holder(db, connect, iris, one_gpu):
    other = connect()
    backends = other.backend_pids()
    other.later("fit", "held", iris, "species", **{**GPU, "epochs": 10**6, "gpu_fraction": 0.3})
    eventually(lambda: other.said("epoch"))
    job = db.row("SELECT * FROM madgpu.jobs")
    holder = {"job_id": job["job_id"], "username": job["username"], "pid": other.pid}
    leases = [lease for each in db.column("SELECT leases FROM madgpu.gpus") for lease in each]
    workers = [worker["pid"] for worker in db.workers_of(backends) if worker["gpu_uuid"]]
    assert workers and sorted(leases, key=lambda lease: lease["worker_pid"]) == [
        {**holder, "worker_pid": pid, "fraction": 0.3} for pid in sorted(workers)
    ]


def test_a_long_silence_is_no_lost_coordinator(greenplum, configure, table):
    configure(orphan_seconds=5)
    rows = "i::real AS x, i::real AS y FROM generate_series(1, 3) i"
    table("three_rows", f"AS SELECT {rows}")
    table("sleepy", "AS SELECT * FROM three_rows WHERE pg_sleep(2 * x) IS NOT NULL", "VIEW")
    assert greenplum.fit("patient", "sleepy", "y", epochs=1)["rows"] == 3
