"""madgpu.reserve, on simulated GPUs."""

import os
import random
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
from psycopg import errors

from tests.helpers import cuda_stand_in, nvml_stand_in
from tests.helpers.database import eventually
from tests.helpers.reservations import giving_gpus, jobs, loads, random_reservation, usage


@pytest.fixture
def gpus(db, configure):
    yield from giving_gpus(db, configure)


@pytest.fixture
def own(gpus, connect):
    """A connection in a transaction."""
    opened = connect()
    opened.run("BEGIN")
    yield opened
    opened.connection.close()


def reserve(db, **options):
    return db.call("reserve", options)


def indexes(db, **options):
    return [row["gpu_index"] for row in reserve(db, **options)]


def waiting(db, other, **options):
    """Starts a reservation that must queue, and gives its future."""
    future = other.later("call", "reserve", options)
    eventually(lambda: other.said("waiting for") or future.done())
    assert not future.done(), future.result()
    return future


@pytest.mark.parametrize(("end", "state"), [("COMMIT", "done"), ("ROLLBACK", "cancelled")])
def test_gpus_are_held_and_charged_until_the_transaction_ends(db, own, gpus, end, state):
    hostname = gpus(3)
    asked = time.time()
    rows = reserve(own, gpus=2, gpu_fraction=0.75)
    granted = time.time()
    assert rows == [
        {
            "hostname": hostname,
            "gpu_index": index,
            "gpu_uuid": f"GPU-simulated-{hostname}-{index}",
            "gpu_fraction": 0.75,
        }
        for index in (0, 1)
    ]
    (job,) = jobs(db)
    assert (job["pid"], job["state"], job["model"]) == (own.pid, "running", "reservation")
    assert job["gpu_uuids"] == [row["gpu_uuid"] for row in rows]
    assert loads(db) == loads(own) == [0.75, 0.75, 0]
    own.notices.clear()
    ending = time.time()
    own.run(end)
    ended = time.time()
    assert not own.notices and not jobs(db) and loads(db) == [0, 0, 0]
    used = usage(db, job)
    assert (used["state"], used["cpu_seconds"]) == (state, 0)
    assert 1.5 * (ending - granted) - 0.01 <= used["gpu_seconds"] <= 1.5 * (ended - asked)
    assert ending <= used["finished_at"].timestamp() <= ended


def test_a_commit_that_writes_ends_it_too(db, own, gpus):
    """Greenplum's segments then prepare their transactions first."""
    gpus(1)
    reserve(own)
    own.run(
        "CREATE TABLE written AS SELECT generate_series(1, 20) AS i DISTRIBUTED BY (i)"
        if own.greenplum
        else "CREATE TABLE written (i int)"
    )
    own.notices.clear()
    own.run("COMMIT")
    assert not own.notices and loads(db) == [0]


def test_a_savepoint_ends_only_the_reservations_made_since(db, own, gpus):
    gpus(3)
    assert indexes(own) == [0]
    own.run("SAVEPOINT outer_one")
    assert indexes(own) == [1]
    own.run("SAVEPOINT inner_one")
    assert indexes(own) == [2]
    own.run("RELEASE inner_one; SAVEPOINT failing")
    with pytest.raises(errors.DivisionByZero):
        own.run("SELECT 1 / 0")
    own.run("ROLLBACK TO failing")
    assert loads(db) == [1, 1, 1]
    own.run("ROLLBACK TO outer_one")
    assert loads(db) == [1, 0, 0] and len(jobs(db)) == 1
    assert indexes(own, gpus=2) == [1, 2]


@pytest.mark.parametrize("how", ["disconnect", "terminate", "error"])
def test_it_ends_with_its_connection_or_an_error(db, own, gpus, how):
    gpus(1)
    reserve(own)
    (job,), before = jobs(db), time.time()
    if how == "disconnect":
        own.connection.close()
    elif how == "terminate":
        db.run("SELECT pg_terminate_backend(%s)", own.pid)
    else:
        with pytest.raises(errors.DivisionByZero):
            own.run("SELECT 1 / 0")
    eventually(lambda: not jobs(db) and loads(db) == [0], 5)
    assert before <= usage(db, job)["finished_at"].timestamp() <= time.time()


@pytest.mark.long
def test_it_ends_with_a_backend_that_is_killed(db, own, gpus):
    gpus(1)
    reserve(own)
    (job,) = jobs(db)
    time.sleep(1)
    with pytest.raises(psycopg.OperationalError):
        own.signal(-1, own.pid, "SIGKILL")
    time.sleep(1)
    eventually(db.recovered)
    eventually(lambda: not jobs(db) and loads(db) == [0], 5)
    assert usage(db, job)["state"] == "failed" and usage(db, job)["gpu_seconds"] >= 0.9


def test_without_a_transaction_it_ends_with_the_statement(db, gpus):
    gpus(1)
    assert len(db.rows("SELECT * FROM madgpu.reserve()")) == 1
    assert not jobs(db) and loads(db) == [0]


def test_fractions_spread_before_they_stack_whatever_room_the_host_has(db, own, gpus):
    """With this cache_mb, the host's memory has room for only one worker on each GPU."""
    gpus(3, cache_mb=10**8)
    assert [indexes(own, gpu_fraction=0.5) for _ in range(4)] == [[0], [1], [2], [0]]
    assert indexes(own, gpus=2, gpu_fraction=0.5) == [1, 2]


def test_gpus_of_one_model(own, gpus):
    gpus(["A", "B", "B"])
    with (
        pytest.raises(errors.InsufficientResources, match="has 2 of one model"),
        own.connection.transaction(),
    ):
        reserve(own, gpus=3, same_gpu_model=True)
    assert indexes(own, gpus=2, same_gpu_model=True) == [1, 2]


def test_one_host_is_preferred_but_not_needed(greenplum, own, configure):
    configure(simulated_gpus=2)
    first, *others = greenplum.column("SELECT hostname FROM madgpu.hosts ORDER BY 1")
    if not others:
        pytest.skip("needs several hosts")
    assert [row["hostname"] for row in reserve(own, hostname=first)] == [first]
    (hostname,) = {row["hostname"] for row in reserve(own, gpus=2)}
    assert hostname != first
    own.run("ROLLBACK; BEGIN")
    assert len({row["gpu_uuid"] for row in reserve(own, gpus=3)}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 3}, "cannot reserve 3 GPUs, because .* has 2 that can be used; ask for fewer"),
        ({"gpus": 3, "gpu_fraction": 0.5}, "has 2 that can be used"),
        ({"gpu_fraction": 0.001}, "too little for a CUDA context"),
        ({"hostname": "else'where"}, 'no segment on a host "else\'where"'),
        ({"gpus": 0}, '"gpus" must be an integer from 1'),
        ({"device": "cpu"}, 'unknown option "device"'),
    ],
)
def test_an_impossible_request_fails_at_once(db, gpus, options, message):
    gpus(2)
    with pytest.raises(psycopg.Error, match=message):
        reserve(db, **options)


def test_reservations_queue_in_order(db, own, connect, gpus):
    gpus(2)
    reserve(own)
    large, small = connect(), connect()
    large.run("BEGIN")
    both = waiting(db, large, gpus=2)
    with pytest.raises(errors.LockNotAvailable, match=r"queued behind.*less with gpus"):
        reserve(small, wait_seconds=0)
    own.run("COMMIT")
    assert len(both.result(30)) == 2
    (job,) = jobs(db)
    large.run("COMMIT")
    assert usage(db, job)["waited_seconds"] > 0


def test_other_calls_of_the_transaction_work_or_fail_clearly(db, own, gpus, iris):
    gpus(2)
    (held,) = reserve(own)
    options = {"epochs": 1, "hidden_units": [], "device": "gpu", "max_gpus": 1}
    own.fit("beside", iris, "species", **options)
    used = {row["gpu_uuid"] for row in own.call("devices_used", "beside")}
    assert used and held["gpu_uuid"] not in used and loads(db) == [1, 0]
    reserve(own)
    for call in (lambda: reserve(own), lambda: own.fit("beside", iris, "species", **options)):
        with (
            pytest.raises(errors.LockNotAvailable, match="its own connection has reserved"),
            own.connection.transaction(),
        ):
            call()
    assert loads(db) == [1, 1]


@pytest.mark.long
def test_one_of_two_transactions_that_wait_for_each_other_gives_up(db, own, connect, gpus):
    gpus(2)
    other = connect()
    other.run("BEGIN")
    assert (indexes(own), indexes(other)) == ([0], [1])
    first = waiting(db, other)
    with pytest.raises(errors.DeadlockDetected, match="reserve all the GPUs in one call"):
        reserve(own)
    assert [row["gpu_index"] for row in first.result(30)] == [0]
    other.run("COMMIT")


@pytest.mark.long
def test_a_call_behind_a_job_that_waits_for_its_reservation_gives_up(db, own, connect, gpus):
    gpus(2)
    reserve(own)
    both = waiting(db, connect(), gpus=2)
    with pytest.raises(errors.DeadlockDetected, match="queued behind"):
        reserve(own)
    assert len(both.result(30)) == 2


@pytest.mark.long
def test_waiting_for_a_lease_of_another_cluster_is_no_deadlock(db, own, gpus, hold_gpus):
    gpus(2)
    reserve(own)
    release = hold_gpus()
    second = waiting(db, own)
    time.sleep(4)
    release()
    assert [row["gpu_index"] for row in second.result(30)] == [1]


@pytest.mark.long
def test_a_cancel_costs_only_the_reservation_that_waits(db, own, connect, gpus):
    gpus(2)
    other = connect()
    other.run("BEGIN")
    assert (indexes(own), indexes(other)) == ([0], [1])
    own.run("SAVEPOINT before")
    second = waiting(db, own)
    own.connection.cancel_safe()
    assert isinstance(second.exception(), errors.QueryCanceled)
    own.run("ROLLBACK TO before")
    other.run("COMMIT")
    assert loads(db) == [1, 0] and indexes(own) == [1]


def test_a_members_reservations_obey_its_limit_and_are_charged_to_it(db, gpus, new_role):
    gpus(3)
    member, other = new_role(max_gpus=1), new_role()
    with pytest.raises(errors.InsufficientResources, match="the role's max_gpus is 1"):
        reserve(member, gpus=2)
    member.run("BEGIN")
    reserve(member, gpu_fraction=0.5)
    assert indexes(member, gpu_fraction=0.5) == [0]
    assert {(job["username"], job["model"]) for job in jobs(other)} == {(member.role, None)}
    other.run("SELECT madgpu._release_reservations()")
    assert loads(db) == [1, 0, 0]
    member.run("ROLLBACK")


@pytest.mark.long
def test_a_call_that_waits_for_room_which_its_reservation_fills_gives_up(gpus, new_role):
    gpus(2)
    member = new_role(max_gpus=1)
    member.run("BEGIN")
    reserve(member)
    with pytest.raises(errors.DeadlockDetected, match="max_gpus"):
        reserve(member)


def test_only_a_role_that_may_call_reserve_can_reserve(db, gpus, new_role):
    gpus(1)
    member = new_role()
    db.run("REVOKE EXECUTE ON FUNCTION madgpu.reserve(jsonb) FROM madgpu_user")
    try:
        for call in ("reserve()", "_reserve('{}', true, NULL)", "_rows('reserve', '{}')"):
            with pytest.raises(errors.InsufficientPrivilege, match="reserve"):
                member.run(f"SELECT * FROM madgpu.{call}")
    finally:
        db.run("GRANT EXECUTE ON FUNCTION madgpu.reserve(jsonb) TO madgpu_user")
    db.run(f"REVOKE madgpu_user FROM {member.role}")
    with pytest.raises(errors.InsufficientPrivilege):
        reserve(member)


@pytest.mark.long
def test_an_idle_transaction_keeps_its_reservation(db, connect, gpus):
    gpus(1)
    own = connect()
    name = (
        "gp_vmem_idle_resource_timeout" if db.greenplum else "idle_in_transaction_session_timeout"
    )
    own.run(f"SET {name} = 500")
    own.run("BEGIN; SELECT * FROM madgpu.reserve()")
    time.sleep(1.2)
    assert loads(db) == [1]
    own.run("COMMIT")
    assert own.value(f"SHOW {name}") == "500ms"


@pytest.fixture
def real_gpu(private_server, gpus):
    """Has NVML list one GPU."""
    if private_server is None:
        pytest.skip("needs the private server, which has the stand-in NVML")
    yield lambda **state: nvml_stand_in.write_scenario(
        private_server.nvml_scenario, nvml_stand_in.Device(cuda_stand_in.CRASHING_GPU, **state)
    )
    private_server.nvml_scenario.unlink()


def test_a_holder_leaves_an_exclusive_gpu_to_the_program(db, own, real_gpu):
    real_gpu(mode="exclusive")
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        # With this driver, a process that starts CUDA on the GPU crashes.
        own.probe(f"os.environ['LD_PRELOAD'] = '{cuda_stand_in.build(directory)}'")
        (row,) = reserve(own, gpu_fraction=0.5)
        (lease,) = db.value("SELECT leases FROM madgpu.gpus")
        assert "libcuda" in Path(f"/proc/{lease['worker_pid']}/maps").read_text()
    assert (row["gpu_fraction"], lease["fraction"]) == (1, 1)


def test_the_programs_memory_is_counted_once(db, own, real_gpu):
    real_gpu()
    reserve(own, gpu_fraction=0.5)
    real_gpu(used_mb=7900)
    assert db.call("device_map", {"gpu_fraction": 0.5})[0]["reason"] == (
        "takes 0.5 of GPU 0, beside other jobs (load 0.5)"
    )
    assert indexes(own, gpu_fraction=0.5, wait_seconds=0) == [0]
    real_gpu()


@pytest.mark.long
def test_the_soaks_reservations(dsn, gpus):
    gpus(1)
    generator = random.Random(0)
    assert len({random_reservation(dsn, generator) for _ in range(24)}) == 8


@pytest.mark.long
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM spread, madgpu.reserve()",
        "CREATE TABLE made AS SELECT * FROM madgpu.reserve()",
        "DECLARE c CURSOR FOR SELECT * FROM spread, madgpu.reserve(); FETCH 1 FROM c; CLOSE c",
        "DO 'BEGIN PERFORM madgpu.reserve(); EXCEPTION WHEN OTHERS THEN RAISE; END'",
    ],
)
def test_it_holds_from_any_position_of_a_query(db, own, gpus, sql):
    gpus(2)
    own.run("CREATE TABLE spread AS SELECT generate_series(1, 9) AS k")
    own.run(sql)
    assert own.value("SELECT count(*) FROM spread a JOIN spread b ON a.k = b.k + 1") == 8
    assert loads(db) == [1, 0]
    own.run("ROLLBACK")
    assert loads(db) == [0, 0]
