"""Priorities, limits and accounts, on a real server. The rules are in tests/devices."""

import psycopg
import pytest

from tests.helpers.background import BRIEF, FOR_EVER, Submitted, job_of, statement
from tests.helpers.database import eventually


def usage_of(db, own):
    return db.rows("SELECT * FROM madgpu.usage WHERE username = %s ORDER BY job_id", own.role)


def test_the_order_is_priority_then_recent_use(db, iris, configure, new_role, hold_gpus):
    configure(simulated_gpus=1)
    heavy, light, urgent = new_role(), new_role(), new_role(priority=5)
    for own in (heavy, urgent):
        own.fit("earlier", iris, "species", device="gpu", **BRIEF)
    release, fits = hold_gpus(), []
    for own in (heavy, light, urgent):
        fits.append(own.later("fit", "ordered", iris, "species", device="gpu", **BRIEF))
        job_of(db, own, "waiting")
    eventually(lambda: "with a higher priority" in job_of(db, heavy, "waiting")["reason"])
    assert "has used less lately" in job_of(db, heavy, "waiting")["reason"]
    release()
    assert all(fit.result(120) for fit in fits)
    ends = [usage_of(db, own)[-1]["finished_at"] for own in (urgent, light, heavy)]
    assert ends == sorted(ends)
    assert usage_of(db, heavy)[-1]["waited_seconds"] > usage_of(db, urgent)[-1]["gpu_seconds"] / 4


def test_max_gpus_caps_a_role(db, iris, configure, new_role, runner):
    configure(simulated_gpus=2)
    capped, other = new_role(max_gpus=1), new_role()
    options = {"device": "gpu", **db.several(2)}
    assert sum(row["device"] == "gpu" for row in capped.call("device_map", options)) == 1
    first = Submitted(capped, statement("fit", "first", iris, "species", **options, **FOR_EVER))
    first.reaches(1)
    assert len(job_of(db, capped, "running")["gpu_uuids"]) == 1
    assert "to 1, to fit its role's max_gpus" in first.said("shrinks")[0]
    second = Submitted(capped, statement("fit", "second", iris, "species", **options, **BRIEF))
    assert "its role's max_gpus (1)" in job_of(db, capped, "waiting")["reason"]
    other.fit("passing", iris, "species", device="gpu", max_gpus=1, wait_seconds=0, **BRIEF)
    first.cancel()
    assert second.finishes()[0]["gpu_workers"] == 1
    db.call("configure_role", capped.role, {"max_gpus": 0})
    assert capped.fit("none", iris, "species", **BRIEF)["gpu_workers"] == 0
    with pytest.raises(psycopg.Error, match=r"its role's max_gpus \(0\)"):
        capped.fit("none", iris, "species", device="gpu")


@pytest.mark.parametrize("function", ["fit", "tune"])
def test_a_background_job_yields_and_resumes(db, iris, configure, new_role, runner, function):
    configure(simulated_gpus=1)
    patient, equal, urgent = new_role(), new_role(), new_role(priority=1)
    space = [{"learning_rate": [0.01, 0.001]}] * (function == "tune")
    text = statement(function, "yielding", iris, "species", *space, device="gpu", **FOR_EVER)
    job = Submitted(patient, text, retries=0)
    eventually(lambda: (job_of(db, patient, "running")["epoch"] or 0) > 2)
    with pytest.raises(psycopg.errors.LockNotAvailable):
        equal.fit("waiting", iris, "species", device="gpu", wait_seconds=1)
    before = job_of(db, patient, "running")
    fit = urgent.later("fit", "urgent", iris, "species", device="gpu", **FOR_EVER)
    job_of(db, urgent, "running")
    assert urgent.said("asked to yield")
    eventually(lambda: "with a higher priority" in job_of(db, patient, "waiting")["reason"])
    yielded_at = job_of(db, patient, "waiting")["epoch"]
    urgent.connection.cancel_safe()
    assert fit.exception(60).sqlstate == "57014"
    eventually(lambda: job.said("resuming"))
    after = job_of(db, patient, "running")
    assert after["job_id"] == before["job_id"] and after["epoch"] >= yielded_at >= before["epoch"]
    assert job["attempts"] == 1 and job.said("yields its GPUs")


def test_a_search_gives_back_what_it_no_longer_needs(postgresql, iris, table, configure, new_role):
    configure(simulated_gpus=2)
    db, own, space = postgresql, new_role(), {"batch_size": [1, 150]}
    # With this many rows, the trial with batches of one ends seconds after the other.
    table("many_flowers", f"AS SELECT f.* FROM {iris} f, generate_series(1, 6)")
    db.run("GRANT SELECT ON many_flowers TO PUBLIC")
    search = own.later(
        "tune",
        "shrinking",
        "many_flowers",
        "species",
        space,
        features="sl, sw, pl, pw",
        epochs=60,
        device="gpu",
    )
    assert len(job_of(db, own, "running")["gpu_uuids"]) == 2
    eventually(lambda: len(job_of(db, own, "running")["gpu_uuids"]) == 1)
    assert db.value("SELECT sum(load) FROM madgpu.gpus") == 1
    assert [row["state"] for row in search.result(120)] == ["complete"] * 2
    assert own.evaluate("shrinking", iris)["metrics"]["accuracy"] > 0.9


def test_max_cpu_workers_queues_and_shrinks(db, iris, configure, new_role):
    configure(max_cpu_workers=1)
    first, second = new_role(), new_role()
    hosts = db.value("SELECT count(*) FROM madgpu.hosts")
    fit = first.later("fit", "first", iris, "species", **FOR_EVER)
    job_of(db, first, "running")
    later = second.later("fit", "second", iris, "species", **BRIEF, **db.several(2))
    assert "max_cpu_workers" in job_of(db, second, "waiting")["reason"]
    first.connection.cancel_safe()
    assert fit.exception(60).sqlstate == "57014"
    result = later.result(120)
    assert (result["cpu_workers"], result["rows"]) == (hosts, 150) and second.said("shrinks")
    assert len(second.predict("second", iris, **db.several(2))) == 150


def test_usage_has_every_job(db, iris, configure, new_role):
    configure(simulated_gpus=1)
    own, other = new_role(), new_role()
    half = {"device": "gpu", "max_gpus": 1, "gpu_fraction": 0.5}
    with own.connection.transaction(force_rollback=True):
        share = own.fit("undone", iris, "species", **half, **BRIEF)["gpu_workers"] / 2
    with pytest.raises(psycopg.Error, match="diverged"):
        own.fit("diverged", iris, "sl", compile_params="optimizer=SGD(1e9)", device="cpu")
    fit = own.later("fit", "terminated", iris, "species", **half, **FOR_EVER)
    job_of(db, own, "running")
    db.run("SELECT pg_terminate_backend(%s)", own.pid)
    assert fit.exception(60)
    eventually(lambda: len(usage_of(db, own)) == 3)
    undone, diverged, terminated = rows = usage_of(db, own)
    assert [row["state"] for row in rows] == ["done", "failed", "failed"]
    assert undone["model"] == f"{own.role}.undone"
    for row in (undone, terminated):
        seconds = (row["finished_at"] - row["started_at"]).total_seconds()
        assert 0 < row["gpu_seconds"] <= seconds * share + 0.01 and row["cpu_seconds"] == 0
    assert diverged["gpu_seconds"] == 0 < diverged["cpu_seconds"]
    assert usage_of(other, own) == [{**row, "model": None} for row in rows]
