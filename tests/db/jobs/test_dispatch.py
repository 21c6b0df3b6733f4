"""How requests and a view's rows find their segments on Greenplum."""

import json

import psycopg
import pytest

TINY = {"epochs": 2, "batch_size": 512, "hidden_units": []}
# It makes this small cluster dispatch as a large one does, and notes each file of requests.
AS_IF_LARGE = """
installation()
from madgpu.db.coordinator.jobs import request_files
from madgpu.db.segment import dispatch
dispatch._BROADCAST_BYTES = 0
request_files.seen, offered = [], request_files.offered
def noting(session, owner, envelopes, seen=request_files.seen, offered=offered):
    seen.append(envelopes)
    return offered(session, owner, envelopes)
request_files.offered = noting
"""


@pytest.fixture
def points(greenplum, table):
    rows = "SELECT i AS id, sin(i)::real AS a, (i % 5)::text AS b, sin(i) > 0 AS y"
    return table("points", f"AS {rows} FROM generate_series(1, 9000) i DISTRIBUTED BY (id)")


@pytest.mark.parametrize("strategy", ["average", "hop"])
def test_each_segment_gets_only_its_own_request(greenplum, connect, points, strategy):
    settings = {**TINY, "features": "a, b", "strategy": strategy}
    greenplum.fit("for_all", points, "y", **settings)
    other = connect()
    other.probe_coordinator(AS_IF_LARGE)
    other.fit("for_each", points, "y", **settings)
    assert other.state("for_each") == other.state("for_all")

    segments = dict(other.run("SELECT key, gp_segment_id FROM madgpu._routes"))
    files = other.probe_coordinator(
        "result = sys.modules['madgpu.db.coordinator.jobs.request_files'].seen"
    )
    sent = [(int(key), json.loads(text)) for each in files for key, text in each.items()]
    assert {"open", *(["train"] if strategy == "average" else [])} <= {e["op"] for _, e in sent}
    for key, envelope in sent:
        assert list(envelope["to"]) == list(envelope["hostnames"]) == [str(segments[key])]
    left = "import glob; result = glob.glob(installation().cache_dir + '/madgpu-*/*-requests')"
    assert other.probe_coordinator(left) == []
    with pytest.raises(psycopg.Error, match="no requests"):
        other.run("SELECT madgpu._own_requests('../guess') FROM gp_dist_random('gp_id')")


def shards(db, model):
    return [used["rows"] for used in db.call("devices_used", model)]


VIEWS = {
    "spread": "SELECT a, b, y FROM points",
    "gathered": "SELECT a, b, y FROM points ORDER BY id LIMIT 9000",
    "of no table": "SELECT sin(i) AS a, sin(i) > 0 AS y FROM generate_series(1, 9000) i",
}


@pytest.mark.parametrize("query", VIEWS.values(), ids=VIEWS)
def test_a_view_is_dealt_out_without_python(greenplum, points, table, query):
    db, view = greenplum, table("dealt", f"AS {query}", "VIEW")
    with db.connection.transaction(force_rollback=True):
        db.run(
            "CREATE OR REPLACE FUNCTION madgpu._destination(split text) RETURNS integer"
            " LANGUAGE plpgsql AS $$ BEGIN RAISE 'called for a row'; END $$"
        )
        for model in ("dealt_1", "dealt_2"):
            assert db.fit(model, view, "y", **TINY)["rows"] == 9000
        assert max(shards(db, "dealt_1")) < 1.1 * min(shards(db, "dealt_1"))
        assert db.state("dealt_1") == db.state("dealt_2")


@pytest.mark.parametrize("query", VIEWS.values(), ids=VIEWS)
def test_all_of_a_view_goes_to_a_single_worker(greenplum, configure, points, table, query):
    configure(simulated_gpus=1)
    view = table("undivided", f"AS {query}", "VIEW")
    greenplum.fit("alone", view, "y", **TINY, device="gpu", max_gpus=1, gpu_fraction=1)
    assert shards(greenplum, "alone") == [9000]


def test_a_view_of_few_different_rows_is_still_spread_evenly(greenplum, points, table):
    view = table("repeats", f"AS SELECT id % 2 AS a, id % 2 = 0 AS y FROM {points}", "VIEW")
    greenplum.fit("repeated", view, "y", **TINY)
    sizes = shards(greenplum, "repeated")
    assert len(sizes) >= 3 and max(sizes) - min(sizes) <= len(sizes)
