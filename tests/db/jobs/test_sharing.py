"""Jobs from several connections on the same simulated GPUs."""

import time

import psycopg
import pytest

from tests.helpers.database import Database, eventually

FOR_EVER = {"epochs": 10**6}


def jobs(db, state):
    return db.rows("SELECT * FROM madgpu.jobs WHERE state = %s ORDER BY job_id", state)


@pytest.fixture
def gpus_on_one_host(db, configure):
    def give(count):
        configure(simulated_gpus=0)
        hostname = db.value("SELECT hostname FROM madgpu.hosts ORDER BY segments DESC")
        configure(hostname, simulated_gpus=count)

    return give


def test_five_jobs_take_turns_on_two_gpus(db, connect, gpus_on_one_host, iris):
    gpus_on_one_host(2)
    options = {"epochs": 1, "device": "gpu", "max_gpus": 1}
    fits = [connect().later("fit", f"turn_{n}", iris, "species", **options) for n in range(5)]
    together = []
    while not all(fit.done() for fit in fits):
        together.append([uuid for job in jobs(db, "running") for uuid in job["gpu_uuids"]])
        assert db.value("SELECT max(load) FROM madgpu.gpus") <= 1
        time.sleep(0.3)
    assert [fit.result()["gpu_workers"] for fit in fits] == [1] * 5
    assert max(len(set(uuids)) for uuids in together) == 2


def test_half_gpu_jobs_spread_before_they_stack(db, connect, configure, iris):
    configure(simulated_gpus=4)
    options = {"device": "gpu", "max_gpus": 1, "gpu_fraction": 0.5, **FOR_EVER}
    one_segment = f"CREATE TEMP TABLE few AS SELECT 0 AS id, sl, sw FROM {iris}"
    others = [connect() for _ in range(4)]
    for other in others:
        other.run(one_segment + other.distributed("BY (id)"))
    for number, other in enumerate(others):
        other.later("fit", f"half_{number}", "few", "sw", **options)
    eventually(lambda: len(jobs(db, "running")) == 4)
    assert db.column("SELECT load FROM madgpu.gpus WHERE load > 0") == [0.5] * 4


def test_jobs_that_need_every_gpu_run_in_turn(db, connect, configure, iris):
    """On Greenplum this spans the hosts."""
    configure(simulated_gpus=1 if db.greenplum else 2)
    every = sorted(db.column("SELECT gpu_uuid FROM madgpu.gpus"))
    first, second, impatient = connect(), connect(), connect()
    options = {"device": "gpu", **db.several(2)}
    running = first.later("fit", "first", iris, "species", **FOR_EVER, **options)
    (holder,) = eventually(lambda: jobs(db, "running"))
    assert (holder["pid"], holder["model"], holder["gpu_uuids"]) == (
        first.pid,
        "public.first",
        every,
    )

    queued = second.later("fit", "second", iris, "species", epochs=1, **options)
    eventually(lambda: second.said(f"held by job {holder['job_id']} (pid {first.pid}"))
    (waiter,) = jobs(db, "waiting")
    assert every[0] in waiter["reason"]
    with pytest.raises(psycopg.errors.LockNotAvailable, match=f"job {holder['job_id']}"):
        impatient.fit("third", iris, "species", wait_seconds=0.2, **options)

    first.connection.cancel_safe()
    assert isinstance(running.exception(), psycopg.errors.QueryCanceled)
    assert queued.result()["gpu_workers"] == len(every)
    assert db.rows("SELECT * FROM madgpu.jobs") == []
    assert db.value("SELECT sum(load) FROM madgpu.gpus") == 0
    assert not [w for w in db.workers_of(second.backend_pids()) if w["gpu_uuid"]]


def test_cpu_jobs_do_not_queue(db, configure, hold_gpus, iris):
    configure(simulated_gpus=1)
    hold_gpus()
    assert "waits for" in db.call("device_map")[0]["reason"]
    assert db.fit("on_cpu", iris, "species", epochs=1, device="cpu")["gpu_workers"] == 0


def test_leases_reach_across_databases(db, configure, hold_gpus, scratch_database):
    configure(simulated_gpus=1)
    release = hold_gpus()
    with scratch_database() as dsn, Database(dsn) as other:
        other.run("CREATE EXTENSION madgpu")
        other.call("configure_host", "*", {"simulated_gpus": 1})
        assert set(other.column("SELECT load FROM madgpu.gpus")) == {1}
        release()
        eventually(lambda: set(other.column("SELECT load FROM madgpu.gpus")) == {0})


@pytest.mark.long
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_models_cross_backends(db, connect, backends, iris, iris_model, backend):
    if backend not in backends:
        pytest.skip(f"the workers have no {backend}")

    def probabilities(connection, model, **options):
        return [
            p for row in connection.predict(model, iris, **options) for p in row["probabilities"]
        ]

    other = connect()
    expected = probabilities(db, iris_model)
    assert probabilities(other, iris_model, backend=backend) == pytest.approx(expected, abs=1e-5)
    weighted = {"class_weight": {"setosa": 2}, "batch_size": 7}
    result = other.fit("crossing", iris, "species", backend=backend, **weighted)
    assert result["rows"] == 150 and result["metrics"]["accuracy"] > 0.85
    theirs = other.evaluate("crossing", iris, backend=backend)
    assert db.evaluate("crossing", iris)["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    assert db.fit("crossing", iris, "species", warm_start=True, **weighted)["loss"] < result["loss"]
