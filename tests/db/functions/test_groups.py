"""group_by: each group runs once, whole, on the next free share of a GPU."""

import re
from collections import Counter

import psycopg
import pytest

from tests.helpers.database import eventually
from tests.helpers.functions import apply, create, results

RUNS = "run int, gpu text, host text, began float8, ended float8"
SLEEPS = """
    import time
    began = time.time()
    time.sleep(batches.to_arrow()["seconds"][0].as_py())
    return {
        "run": task.group["run"], "gpu": task.gpu_uuid, "host": task.hostname,
        "began": began, "ended": time.time(),
    }
"""


def sweep(db, table, seconds, **options):
    """Runs a group for each duration, and gives the runs in the order in which they began."""
    values = ", ".join(f"({run}, {each}::float8)" for run, each in enumerate(seconds))
    source = table(f"sweep_{len(seconds)}", f"AS SELECT * FROM (VALUES {values}) t(run, seconds)")
    runs = results(db, RUNS, SLEEPS, source, order="began", group_by="run", **options)
    assert sorted(each["run"] for each in runs) == list(range(len(seconds)))
    return runs


def loads_before(run, runs):
    return Counter(each["gpu"] for each in runs if each["began"] < run["began"] < each["ended"])


def test_ten_runs_on_two_gpus_take_three_waves(db, table, gpus_on_one_host):
    gpus_on_one_host(2)
    runs = sweep(db, table, [1] * 10, gpu_fraction=0.5)
    waves = []
    for run in runs:
        if not waves or run["began"] > min(each["ended"] for each in waves[-1]):
            waves.append([])
        waves[-1].append(run)
    assert [len(wave) for wave in waves] == [4, 4, 2]
    assert sorted(Counter(run["gpu"] for run in waves[0]).values()) == [2, 2]
    assert all(loads_before(run, runs)[run["gpu"]] < 2 for run in runs)
    assert db.said("running 10 groups, 4 at a time, on 2 GPUs") and db.said("10 of 10 groups done")


def test_fractions_spread_before_they_stack(db, table, gpus_on_one_host):
    gpus_on_one_host(4)
    assert len({run["gpu"] for run in sweep(db, table, [0] * 4, gpu_fraction=0.5)}) == 4
    runs = sweep(db, table, [1 + 0.3 * (run * 5 % 12) / 2 for run in range(12)], gpu_fraction=0.5)
    assert runs[7]["began"] < min(run["ended"] for run in runs) < runs[8]["began"]
    cards = {run["gpu"] for run in runs}
    for run in runs[8:]:
        loads = loads_before(run, runs)
        assert loads[run["gpu"]] == min(loads[card] for card in cards)


def test_quick_groups_do_not_wait_behind_a_slow_one(db, table, configure):
    configure(simulated_gpus=2)
    runs = sweep(db, table, [3 if run == 0 else 0.02 for run in range(30)])
    assert max(runs, key=lambda run: run["ended"])["run"] == 0
    assert {run["host"] for run in runs} == set(db.column("SELECT hostname FROM madgpu.gpus"))


def test_max_gpus_and_a_roles_limit_hold(db, table, configure, new_role):
    configure(simulated_gpus=3)
    assert len({run["gpu"] for run in sweep(db, table, [0.1] * 9, max_gpus=2)}) == 2
    function = create(db, RUNS, SLEEPS)
    member = new_role(max_gpus=1)
    member.call("apply", function, "sweep_9", "own", {}, "run", {"gpu_fraction": 0.5})
    assert member.value("SELECT count(DISTINCT gpu) FROM own") == 1


def test_a_job_starts_on_what_is_free_and_takes_more_later(db, connect, table, gpus_on_one_host):
    gpus_on_one_host(2)
    holder, other = connect(), connect()
    source = table("pause", "AS SELECT 0 AS run, 600::float8 AS seconds")
    holder.later("call", "apply", create(db, RUNS, SLEEPS), source, "never", {}, "run")
    eventually(lambda: db.value("SELECT sum(load) FROM madgpu.gpus") == 1)
    many = table("many", "AS SELECT run, 0.5::float8 AS seconds FROM generate_series(1, 999) run")
    other.later("call", "apply", create(db, RUNS, SLEEPS), many, "later", {}, "run")
    progress = "SELECT gpu_uuids FROM madgpu.jobs WHERE epochs = 999 AND epoch > 0"
    assert len(eventually(lambda: db.column(progress))[0]) == 1
    holder.connection.cancel_safe()
    eventually(lambda: len(db.value(progress)) == 2)
    eventually(lambda: other.said("running 999 groups, 2 at a time, on 2 GPUs"))
    other.connection.cancel_safe()
    eventually(lambda: db.value("SELECT sum(load) FROM madgpu.gpus") == 0, 5)


def test_no_group_starts_on_a_drained_gpu(db, connect, table, gpus_on_one_host):
    gpus_on_one_host(2)
    hostname, other = db.value("SELECT min(hostname) FROM madgpu.gpus"), connect()
    source = table(
        "steady", "AS SELECT run, 0.1::float8 AS seconds FROM generate_series(1, 80) run"
    )
    job = other.later("call", "apply", create(db, RUNS, SLEEPS), source, "moved", {}, "run")
    loads = "SELECT load FROM madgpu.gpus ORDER BY gpu_index"
    eventually(lambda: db.rows("SELECT 1 FROM madgpu.jobs WHERE epoch > 0"))
    try:
        db.call("drain", hostname, "0")
        eventually(lambda: db.column(loads) == [0, 1], 10)
    finally:
        db.call("undrain", hostname)
    eventually(lambda: db.column(loads) == [1, 1], 10)
    assert job.result(60) == [{"apply": 80}]
    assert db.value("SELECT count(DISTINCT run) FROM moved") == 80


def test_a_gpu_is_returned_when_no_group_is_left_for_it(db, connect, table, gpus_on_one_host):
    gpus_on_one_host(2)
    source = table("tail", "AS SELECT * FROM (VALUES (0, 600::float8), (1, 0)) t(run, seconds)")
    other = connect()
    other.later("call", "apply", create(db, RUNS, SLEEPS), source, "never", {}, "run")
    eventually(lambda: db.rows("SELECT 1 FROM madgpu.jobs WHERE epoch = 1"))
    eventually(lambda: db.value("SELECT sum(load) FROM madgpu.gpus") == 1, 5)
    other.connection.cancel_safe()
    eventually(lambda: not db.rows("SELECT 1 FROM madgpu.jobs"))


@pytest.mark.parametrize("gpus", [0, 3])
def test_each_group_gets_all_its_rows_and_no_others(db, table, configure, gpus):
    configure(simulated_gpus=gpus)
    # One group is large enough to travel in several parts, if it moves.
    source = table(
        "sized",
        "AS SELECT id, CASE WHEN id > 2000 THEN id % 2 ELSE id % 200 END AS g,"
        " repeat(md5(id::text), 30) AS filler FROM generate_series(1, 42000) id",
    )
    body = """
        import hashlib
        rows = batches.to_pandas()
        assert set(rows["g"]) == {task.group["g"]}
        assert list(rows.filler) == [hashlib.md5(b"%d" % n).hexdigest() * 30 for n in rows.id]
        return {"g": task.group["g"], "count": len(rows), "sum": rows["id"].sum()}
    """
    options = {} if gpus else db.several(3)
    rows = results(db, "g int, count bigint, sum bigint", body, source, group_by="g", **options)
    assert rows == db.rows("SELECT g, count(*), sum(id) FROM sized GROUP BY 1 ORDER BY 1")


def test_groups_are_what_sql_says_they_are(db, table):
    source = table(
        "alike",
        """AS SELECT * FROM (VALUES (1, 1.0, 'a'), (2, 1.00, 'a'), (3, NULL, 'a'), (4, NULL, 'a'),
        (5, 1, NULL), (6, 1, '')) t(id, n, "Odd name")""",
    )
    body = """
        ids = sorted(batches.to_arrow()["id"].to_pylist())
        return {"ids": [ids], "n": task.group["n"], "name": task.group["Odd name"]}
    """
    declared = "ids int[], n numeric, name text"
    rows = results(db, declared, body, source, group_by='n, "Odd name"', columns=["id"])
    expected = [([1, 2], 1, "a"), ([3, 4], None, "a"), ([5], 1, None), ([6], 1, "")]
    assert [tuple(row.values()) for row in rows] == expected


def test_sd_lasts_as_long_as_the_worker(db, gpus_on_one_host, numbers):
    gpus_on_one_host(1)
    body = "seen.append(0)\nSD['n'] = SD.get('n', 0) + 1\nreturn {'n': SD['n'], 'own': len(seen)}"
    function = create(db, "n int, own int", body, "seen int[] DEFAULT '{}'")
    for _ in range(2):
        apply(db, function, numbers, group_by="shop")
        assert db.column("SELECT n * own FROM applied ORDER BY 1") == [1, 2, 3, 4, 5, 6]


def test_a_group_that_raises_fails_the_call_or_is_skipped_whole(db, numbers):
    body = """
        yield {"shop": [task.group["shop"]] * 3}
        assert task.group["shop"] != 4, "no data"
    """
    function = create(db, "shop int", body)
    message = f'for the group shop = 4, function "{function}" raised AssertionError: no data'
    with pytest.raises(psycopg.errors.ExternalRoutineException, match=re.escape(message)):
        apply(db, function, numbers, group_by="shop")
    assert apply(db, function, numbers, group_by="shop", on_error="skip") == 15
    assert db.column("SELECT DISTINCT shop FROM applied ORDER BY 1") == [0, 1, 2, 3, 5]
    assert db.said(message) and db.said("1 of 6 groups skipped")
