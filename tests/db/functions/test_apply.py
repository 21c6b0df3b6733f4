"""madgpu.apply without groups: rows, devices, outputs and options."""

import psycopg
import pytest

from tests.helpers.background import Submitted
from tests.helpers.database import eventually
from tests.helpers.functions import apply, create, results

WHERE = "host text, segment int, gpu text, device text, visible text, memory int, rows int"
SAYS_WHERE = """
    import os
    return {
        "host": task.hostname, "segment": task.segment_id, "gpu": task.gpu_uuid,
        "device": task.device, "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        "memory": task.memory_mb, "rows": batches.num_rows,
    }
"""


@pytest.fixture(scope="module")
def doubled(shared_db):
    body = """
        for batch in batches:
            yield {"id": batch["id"], "y": batch["x"].to_numpy() * factor}
    """
    return create(shared_db, "id int, y float8", body, "factor int DEFAULT 2")


@pytest.mark.parametrize("kind", ["TABLE", "VIEW"])
def test_each_row_goes_through_the_function_once(db, table, numbers, doubled, kind):
    source = table("chosen", f"AS SELECT * FROM {numbers} WHERE id > 10", kind)
    assert apply(db, doubled, source, {"factor": 4}, **db.several(3)) == 2990
    found = db.row("SELECT count(DISTINCT id), bool_and(y = id) FROM applied")
    assert found == {"count": 2990, "bool_and": True}


def test_every_worker_has_a_gpu_that_no_other_has(db, configure, numbers):
    configure(simulated_gpus=3)
    rows = results(db, WHERE, SAYS_WHERE, numbers, order="segment", **db.several(3))
    planned = db.call("device_map", db.several(3))
    assert [(r["segment"], r["host"], r["gpu"]) for r in rows] == [
        (each["segment_id"], each["hostname"], each["gpu_uuid"]) for each in planned
    ]
    assert len({row["gpu"] for row in rows}) == len(rows) >= 3
    # A simulated GPU is no device of CUDA's.
    assert all((r["device"], r["visible"]) == ("cpu", "") and r["memory"] for r in rows)
    assert db.value("SELECT sum(load) FROM madgpu.gpus") == 0


def test_rows_stay_on_their_segments(greenplum, numbers):
    rows = results(greenplum, WHERE, SAYS_WHERE, numbers, order="segment")
    stored = f"SELECT gp_segment_id AS segment, count(*) FROM {numbers} GROUP BY 1 ORDER BY 1"
    assert [{"segment": r["segment"], "count": r["rows"]} for r in rows] == greenplum.rows(stored)


def test_workers_without_a_gpu_use_the_cpu_or_send_their_rows(db, gpus_on_one_host, numbers):
    gpus_on_one_host(1)
    rows = results(db, WHERE, SAYS_WHERE, numbers, **db.several(3))
    assert len(rows) >= 3 and sum(bool(row["gpu"]) for row in rows) == 1
    (row,) = results(db, WHERE, SAYS_WHERE, numbers, device="gpu", **db.several(3))
    assert row["gpu"] and row["rows"] == 3000
    gpus_on_one_host(0)
    with pytest.raises(psycopg.errors.InsufficientResources, match="no segment can have a GPU"):
        results(db, WHERE, SAYS_WHERE, numbers, device="gpu")


def test_batches_have_the_asked_size_and_can_be_read_again(db, table):
    source = table("lists", "AS SELECT id, ARRAY[id, -id] AS a FROM generate_series(1, 1000) id")
    body = """
        first, second = list(batches), list(batches)
        assert first == second and batches.to_pandas().shape == (batches.num_rows, 1)
        assert all(len(batch["a"].values) == 2 * len(batch) for batch in first)
        return {"size": [len(batch) for batch in first[:-1]]}
    """
    rows = results(db, "size int", body, source, batch_rows=64, columns=["a"])
    assert {row["size"] for row in rows} == {64}


def test_the_job_waits_its_turn_and_is_accounted(
    db, connect, configure, hold_gpus, numbers, doubled
):
    configure(simulated_gpus=1)
    release = hold_gpus()
    with pytest.raises(psycopg.errors.LockNotAvailable):
        apply(db, doubled, numbers, wait_seconds=0)
    job = connect().later("call", "apply", doubled, numbers, "waited")
    waiting = "SELECT model FROM madgpu.jobs WHERE state = 'waiting' AND reason > ''"
    assert eventually(lambda: db.column(waiting)) == [doubled]
    release()
    assert job.result(60) == [{"apply": 3000}]
    used = "SELECT max(gpu_seconds) FROM madgpu.usage WHERE model = %s AND state = 'done'"
    assert db.value(used, doubled) > 0


def test_it_runs_in_the_background(db, runner, numbers, doubled):
    job = Submitted(db, f"SELECT madgpu.apply('{doubled}', '{numbers}', 'submitted_results')")
    assert job.wait() == "done"
    assert db.value("SELECT count(*) FROM submitted_results") == 3000


def test_an_output_is_replaced_or_appended_to_only_when_asked(db, table, numbers, doubled):
    apply(db, doubled, numbers, output="kept")
    with pytest.raises(psycopg.errors.DuplicateTable):
        apply(db, doubled, numbers, output="kept")
    apply(db, doubled, numbers, output="kept", append=True)
    assert db.value("SELECT count(*) FROM kept") == 6000
    # The failure comes after many results have been inserted.
    body = "yield {'id': range(500_000), 'y': 0}\nraise ValueError"
    with pytest.raises(psycopg.errors.ExternalRoutineException):
        apply(db, create(db, "id int, y float8", body), numbers, output="kept", replace=True)
    assert db.value("SELECT count(*) FROM kept") == 6000
    empty = table("empty", f"AS SELECT * FROM {numbers} LIMIT 0")
    for group_by in (None, "shop"):
        assert apply(db, doubled, empty, None, group_by, output="kept", replace=True) == 0
    assert db.value("SELECT count(*) FROM kept") == 0


def test_a_rule_that_discards_the_results_is_an_error(db, table, numbers, doubled):
    output = table("ruled", "(id int, y float8)")
    db.run("CREATE RULE nothing AS ON INSERT TO ruled DO INSTEAD NOTHING")
    with pytest.raises(psycopg.Error, match="discards inserts"):
        apply(db, doubled, numbers, output=output, append=True)


def test_a_body_is_ordinary_python(db, one_row):
    db.run(
        r"""CREATE SCHEMA "Odd place"; CREATE FUNCTION "Odd place"."A name"(
            rows madgpu.batches, n int DEFAULT 1, m int DEFAULT 5, OUT seen text
        ) RETURNS SETOF text LANGUAGE plpython3u AS $$
        global m
        import dataclasses
        n, m = n + 1, m + 1

        @dataclasses.dataclass
        class Point:
            x: int

        task.notice("50% \\ done")
        return {"seen": f"{Point(n).x} {m} {rows.num_rows}" + '''
        indented'''}
        $$"""
    )
    apply(db, '"Odd place"."A name"', one_row)
    assert db.value("SELECT seen FROM applied") == "2 6 1\n        indented"
    assert db.said("50% \\ done")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"arguments": {"factr": 1}}, 'no argument "factr"; did you mean "factor"'),
        ({"arguments": {"factor": "x"}}, 'the argument "factor" must be of type integer'),
        ({"arguments": "[1]"}, "arguments must be a JSON object"),
        ({"group_by": "shp"}, 'no column "shp"'),
        ({"columns": ["idd"]}, 'no column "idd"'),
        ({"columns": []}, "one or more columns"),
        ({"batch_rows": 0}, "batch_rows"),
        ({"on_error": "skip"}, "needs group_by"),
        ({"group_by": "shop", "distributed": True}, "only one of them"),
        ({"backend": "torch"}, 'unknown option "backend"'),
    ],
)
def test_a_wrong_call_names_its_cause(db, numbers, doubled, call, message):
    with pytest.raises(psycopg.Error, match=message):
        apply(db, doubled, numbers, **call)


def test_a_function_that_does_not_suit_is_refused(db, one_row):
    define = "CREATE FUNCTION {} LANGUAGE plpython3u AS 'return {{\"n\": 1}}'".format
    db.run(define("twice(madgpu.batches) RETURNS TABLE (n int)"))
    db.run(define("twice(madgpu.batches, k int) RETURNS TABLE (n int)"))
    db.run(define("bare(madgpu.batches) RETURNS int"))
    db.run(define("plain(n int) RETURNS TABLE (m int)"))
    for function, message in [
        ("twise", 'does not exist; did you mean "twice"'),
        ("twice", "several functions"),
        ("twice(madgpu.batches, int)", 'needs the argument "k"'),
        ("bare", "RETURNS TABLE"),
        ("plain", "first argument has the type madgpu.batches"),
        ("x; DROP TABLE one_row", "must be a name"),
    ]:
        with pytest.raises(psycopg.Error, match=message):
            apply(db, function, one_row)
    assert apply(db, "twice(madgpu.batches)", one_row) == 1
