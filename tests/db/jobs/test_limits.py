"""A DBA's limits hold, whatever a member does and whenever they are set."""

import contextlib

import psycopg
import pytest

from tests.helpers.background import BRIEF, FOR_EVER, Submitted, job_of, statement
from tests.helpers.database import Database, eventually


def last_user(db):
    sql = "SELECT username FROM madgpu.usage WHERE model ~ 'uncapped' ORDER BY finished_at DESC"
    return db.value(sql)


def test_set_role_gains_nothing(db, iris, configure, new_role, runner):
    configure(simulated_gpus=1)
    intern, team = new_role(max_gpus=0, priority=-1), new_role(priority=3)
    db.run(f"GRANT {team.role} TO {intern.role}")
    intern.run(f"GRANT ALL ON SCHEMA {intern.role} TO madgpu_user; SET search_path = {intern.role}")
    intern.run(f"CREATE TABLE own AS TABLE public.{iris}; GRANT SELECT ON own TO madgpu_user")
    for role in ("madgpu_user", team.role):
        intern.run(f"SET ROLE {role}")
        assert {row["device"] for row in intern.call("device_map")} == {"cpu"}
        with intern.connection.transaction(force_rollback=True):
            assert intern.fit("uncapped", "own", "species", **BRIEF)["gpu_workers"] == 0
        assert last_user(db) == intern.role
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="which is -1"):
        Submitted(intern, "SELECT 1", priority=0)
    job = Submitted(intern, statement("fit", "uncapped", "own", "species", **BRIEF))
    assert job.finishes()[0]["gpu_workers"] == 0 and last_user(db) == intern.role


def test_a_shared_roles_cap_counts_all_who_act_as_it(db, iris, configure, new_role):
    configure(simulated_gpus=2)
    team, ann, bob = new_role(max_gpus=1), new_role(), new_role()
    db.run(f"GRANT {team.role} TO {ann.role}, {bob.role}")
    for own in (ann, bob):
        own.run(f"SET ROLE {team.role}")
    first = ann.later("fit", "first", iris, "species", device="gpu", **FOR_EVER)
    assert len(job_of(db, ann, "running")["gpu_uuids"]) == 1
    assert bob.column("SELECT model FROM madgpu.jobs") == [f"{team.role}.first"]
    with pytest.raises(psycopg.Error, match=r"its role's max_gpus \(1\)"):
        bob.fit("second", iris, "species", device="gpu", wait_seconds=0, **BRIEF)
    ann.connection.cancel_safe()
    assert first.exception(60).sqlstate == "57014"


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_waiting_job_obeys_the_hosts_new_settings(
    db, iris, configure, new_role, hold_gpus, isolation
):
    configure(simulated_gpus=2)
    own, release = new_role(), hold_gpus()
    own.run(f"BEGIN ISOLATION LEVEL {isolation}")
    fit = own.later("fit", "obedient", iris, "species", device="gpu", max_gpus=1, **BRIEF)
    job_of(db, own, "waiting")
    with db.connection.transaction(force_rollback=True):
        db.call("configure_host", "*", {"simulated_gpus": 0})
    configure(simulated_gpus=2, gpus=[1])
    release()
    fit.result(120)
    assert [row["gpu_uuid"][-2:] for row in own.call("devices_used", "obedient")] == ["-1"]


def test_a_waiting_job_takes_a_gpu_that_is_allowed_meanwhile(db, iris, configure, new_role, runner):
    configure(simulated_gpus=2, gpus=[0])
    first, second = new_role(), new_role()
    endless = Submitted(first, statement("fit", "first", iris, "species", device="gpu", **FOR_EVER))
    job_of(db, first, "running")
    job = Submitted(
        second, statement("fit", "second", iris, "species", device="gpu", max_gpus=1, **BRIEF)
    )
    job_of(db, second, "waiting")
    configure(simulated_gpus=2)
    assert job.finishes()[0]["gpu_workers"] == 1 and endless["state"] == "running"


def test_a_waiting_job_obeys_its_roles_new_settings(
    db, iris, configure, new_role, hold_gpus, runner
):
    configure(simulated_gpus=1)
    first, second, _ = new_role(), new_role(), hold_gpus()
    jobs = []
    for own in (first, second):
        jobs.append(Submitted(own, statement("fit", "later", iris, "species", **BRIEF)))
        job_of(db, own, "waiting")
    db.call("configure_role", second.role, {"priority": 5})
    eventually(lambda: "with a higher priority" in job_of(db, first, "waiting")["reason"])
    db.call("configure_role", first.role, {"max_gpus": 0})
    assert jobs[0].finishes()[0]["gpu_workers"] == 0 and jobs[1]["state"] == "running"


def test_by_default_workers_fit_in_half_the_memory(db, iris, configure, new_role):
    host = db.rows("SELECT * FROM madgpu.hosts")[0]
    assert 0 < host["max_cpu_workers"] * (host["cache_mb"] + 768) <= host["memory_mb"] / 2
    # Then one worker fits.
    configure(cache_mb=host["memory_mb"] // 3, simulated_gpus=1)
    first, second = new_role(), new_role()
    fit = first.later("fit", "first", iris, "species", device="cpu", **FOR_EVER)
    job_of(db, first, "running")
    for device, cause in (("cpu", "room under max_cpu_workers"), ("gpu", "memory for its workers")):
        with pytest.raises(psycopg.errors.LockNotAvailable, match=cause):
            second.fit("second", iris, "species", device=device, wait_seconds=0, **BRIEF)
    later = second.later("fit", "second", iris, "species", device="gpu", **BRIEF)
    job_of(db, second, "waiting")
    first.connection.cancel_safe()
    assert fit.exception(60).sqlstate == "57014" and later.result(120)["rows"] == 150


def test_no_member_can_make_anothers_submit_fail(db, new_role, runner):
    ann, bob = new_role(), new_role()
    numbers = [Submitted(ann, "SELECT 1").id]
    bob_id = bob.value("SELECT oid FROM pg_roles WHERE rolname = current_user")
    for attempt in (
        f"SELECT setval('madgpu._submissions_id_seq', {numbers[0]}, false)",
        f"SELECT setval('madgpu._submissions_id_seq', {2**63 - 1})",
        f"SELECT madgpu._count_submission({2**63 - 2})",
        f"INSERT INTO madgpu._submissions VALUES ({2**63 - 1}, {bob_id}, '', '', 0, 0)",
        f"SELECT madgpu._enqueue({bob_id}, 'SELECT 1', '', 0, 0, NULL, '{'[' * 2000}{']' * 2000}')",
        f"INSERT INTO madgpu._outcomes (id, role, state, finished_at)"
        f" SELECT madgpu.submit('SELECT 1'), {bob_id}, 'done', 'infinity'",
    ):
        with contextlib.suppress(psycopg.Error):
            bob.run(attempt)
        job = Submitted(ann, "SELECT 1 AS one")
        assert job.finishes() == [{"one": 1}], attempt
        numbers.append(job.id)
    assert numbers == sorted(set(numbers)) and numbers[-1] < numbers[0] + 2000
    assert ann.rows("SELECT * FROM madgpu.submissions")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="is not running submission"):
        ann.run("SELECT madgpu._begin_attempt(%s)", numbers[-1])


@pytest.fixture
def queued_role(greenplum, new_role):
    """A member whose resource queue runs one statement at a time."""
    db, own = greenplum, new_role()
    db.run(f"CREATE RESOURCE QUEUE {own.role} WITH (ACTIVE_STATEMENTS = 1)")
    db.run(f"ALTER ROLE {own.role} RESOURCE QUEUE {own.role}")
    with Database(own.dsn) as queued:
        queued.run("SET statement_timeout = '120s'")
        yield queued
    db.run(f"ALTER ROLE {own.role} RESOURCE QUEUE none")
    db.run(f"DROP RESOURCE QUEUE {own.role}")


def test_a_resource_queue_holds_up_neither_wait_nor_cancel(db, iris, queued_role, runner):
    own = queued_role
    assert Submitted(own, "SELECT 1 AS one").finishes() == [{"one": 1}]
    assert Submitted(own, "CREATE TABLE copied AS TABLE flowers").finishes() == []
    assert Submitted(own, statement("fit", "queued", iris, "species", **BRIEF)).finishes()
    first, second = (Submitted(own, f"SELECT pg_sleep({n})") for n in (600, 0))
    eventually(lambda: first["state"] == "running")
    # The queue's limit holds among its submissions too.
    assert own.value("SELECT madgpu.wait(%s, 2)", second.id) == "queued"
    with Database(own.dsn) as other:
        other.run("SET statement_timeout = '1s'")
        with pytest.raises(psycopg.errors.QueryCanceled):
            other.run("SELECT madgpu.wait(%s)", first.id)
        other.run("RESET statement_timeout")
        active = "SELECT 1 FROM pg_stat_activity WHERE pid = %s"
        waiting = other.later("value", "SELECT madgpu.wait(%s)", first.id)
        eventually(lambda: db.rows(f"{active} AND state = 'active'", other.pid))
        assert first.cancel() is True
        assert (waiting.result(60), second.wait()) == ("cancelled", "done")
    taken = "SELECT rsqcountvalue FROM pg_resqueue_status WHERE rsqname = %s"
    eventually(lambda: db.value(taken, own.value("SELECT current_user")) == 0)
