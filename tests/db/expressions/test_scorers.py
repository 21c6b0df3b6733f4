"""The scoring processes: shared, bounded, and replaced when they die."""

import psycopg
import pytest

from tests.helpers.database import eventually
from tests.helpers.expressions import scorers

ROW = """'{"sl": 5.1, "sw": 3.5, "pl": 1.4, "pw": 0.2}'"""


def answer(db, model):
    return db.value(f"SELECT madgpu.predict_class('{model}', {ROW})")


def pids(db):
    return {each["pid"] for each in scorers(db)}


@pytest.fixture
def afresh(db):
    for service in {each["service"] for each in scorers(db)}:
        db.signal(-1, service, "SIGKILL")
    eventually(lambda: not scorers(db))


def test_connections_share_them_and_hold_no_gpu(
    db, afresh, connect, configure, hold_gpus, iris_model
):
    configure(simulated_gpus=1)
    free = hold_gpus()
    assert {answer(connect(), iris_model) for _ in range(12)} == {"setosa"}
    free()
    found = scorers(db)
    assert 1 <= len(found) <= 8 and not any(each["keras"] for each in found)
    assert all("ORT_DISABLE_TELEMETRY=1" in each["environment"] for each in found)


@pytest.mark.parametrize("victim", ["pid", "service"])
def test_one_that_dies_costs_no_statement(db, connect, iris_model, victim):
    scanning = connect()
    rows = f"SELECT ({ROW}::text || repeat(' ', i % 2))::json AS j FROM generate_series(1, 20000) i"
    answer(scanning, iris_model)
    scan = scanning.later(
        "value", f"SELECT count(madgpu.predict_class('{iris_model}', j)) FROM ({rows}) t"
    )
    before = scorers(db)
    for pid in {each[victim] for each in before}:
        db.signal(-1, pid, "SIGKILL")
    assert scan.result(120) == 20000
    assert answer(scanning, iris_model) == "setosa"
    assert pids(db).isdisjoint(each["pid"] for each in before)


def test_a_cancelled_rows_answer_never_reaches_the_next(db, afresh, connect, iris_model):
    waiting = connect()
    answer(waiting, iris_model)
    (pid,) = pids(db)
    db.signal(-1, pid, "SIGSTOP")
    waiting.run("SET statement_timeout = 300")
    with pytest.raises(psycopg.errors.QueryCanceled):
        answer(waiting, iris_model)
    db.signal(-1, pid, "SIGCONT")
    waiting.run("RESET statement_timeout")
    large = """'{"sl": 7.7, "sw": 3, "pl": 6.7, "pw": 2.3}'"""
    assert waiting.value(f"SELECT madgpu.predict_class('{iris_model}', {large})") == "virginica"


def test_an_idle_model_is_dropped(db, afresh, connect, configure, iris_model):
    configure(scoring_idle_seconds=1)
    own = connect()
    assert answer(own, iris_model) == "setosa"
    eventually(lambda: not scorers(db), 20)
    assert answer(own, iris_model) == "setosa"


def test_memory_is_bounded(db, afresh, connect, configure, iris, iris_model):
    db.fit("heavy_model", iris, "species", epochs=1, hidden_units=[3500, 3500], batch_size=150)
    try:
        configure(scoring_mb=80)
        with pytest.raises(psycopg.errors.OutOfMemory, match="raise its scoring_mb"):
            answer(connect(), "heavy_model")
        configure(scoring_mb=125)
        own = connect()
        assert answer(own, iris_model) == "setosa"
        light = pids(db)
        assert answer(own, "heavy_model")
        eventually(lambda: pids(db).isdisjoint(light), 10)
        assert answer(own, iris_model) == "setosa"
    finally:
        db.run("DROP TABLE heavy_model")


def test_a_wiped_cache_is_filled_again(db, afresh, connect, iris_model):
    own = connect()
    answer(own, iris_model)
    db.probe_coordinator(
        "import glob\n"
        "cache = f'{installation().cache_dir}/madgpu-scoring-{os.geteuid()}'\n"
        "for path in glob.glob(cache + '/*.model'):\n"
        "    os.remove(path)"
    )
    for pid in pids(db):
        db.signal(-1, pid, "SIGKILL")
    eventually(lambda: not scorers(db))
    with pytest.raises(psycopg.Error, match="run the statement again"):
        answer(own, iris_model)
    assert answer(own, iris_model) == "setosa"
