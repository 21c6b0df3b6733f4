"""One program over all workers, and the manual's examples."""

import importlib.util

import psycopg
import pytest

from madgpu.cli.demo import load_digits
from tests.helpers import paths
from tests.helpers.doc_examples import examples, run_example
from tests.helpers.functions import results

MANUAL = paths.DOCS / "functions.md"
RANKS = "rank int, size int, local int, master text, rows int"
SAYS_RANK = """
    from os import environ
    assert (task.rank, task.world_size) == (int(environ["RANK"]), int(environ["WORLD_SIZE"]))
    return {
        "rank": task.rank, "size": task.world_size, "local": environ["LOCAL_RANK"],
        "master": environ["MASTER_ADDR"] + " " + environ["MASTER_PORT"], "rows": batches.num_rows,
    }
"""


def test_the_ranks_agree_and_have_even_shards(db, table):
    # On Greenplum, all rows lie on one segment or two.
    source = table(
        "skewed",
        "AS SELECT id, (id > 800)::int AS k FROM generate_series(1, 900) id"
        + db.distributed("BY (k)"),
    )
    rows = results(db, RANKS, SAYS_RANK, source, distributed=True, **db.several(3))
    assert [row["rank"] for row in rows] == list(range(len(rows))) and len(rows) >= 3
    assert len({(row["size"], row["master"]) for row in rows}) == 1 and rows[0]["size"] == len(rows)
    sizes = [row["rows"] for row in rows]
    assert sum(sizes) == 900 and max(sizes) - min(sizes) <= 2
    assert {row["local"] for row in rows} == {0}


def test_no_rank_has_an_empty_shard(db, table):
    source = table("two", "AS SELECT generate_series(1, 2) AS id")
    rows = results(db, RANKS, SAYS_RANK, source, distributed=True, **db.several(3))
    assert sum(row["rows"] for row in rows) == 2
    assert all(row["rows"] and row["size"] == len(rows) for row in rows)


def test_one_failing_rank_ends_all(db, configure, numbers):
    configure(simulated_gpus=3)
    body = "import time\nassert task.rank != 1, 'broken'\ntime.sleep(600)"
    with pytest.raises(psycopg.Error, match=r"on rank 1, function .* AssertionError: broken"):
        results(db, "n int", body, numbers, distributed=True, **db.several(3))
    assert db.value("SELECT sum(load) FROM madgpu.gpus") == 0


def test_xgboost_trains_one_model_over_all_workers(db, numbers):
    body = """
        import hashlib, os, xgboost
        from xgboost import collective, tracker
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if task.rank == 0:
            SD["tracker"] = tracker.RabitTracker(task.world_size, address, port)
            SD["tracker"].start()
        with collective.CommunicatorContext(dmlc_tracker_uri=address, dmlc_tracker_port=port):
            rows = batches.to_pandas()
            data = xgboost.DMatrix(rows[["id"]], rows["x"])
            model = xgboost.train({"nthread": 1}, data, 5)
        cover = model.trees_to_dataframe()["Cover"][0]
        return {"digest": hashlib.md5(model.save_raw()).hexdigest(), "cover": cover}
    """
    rows = results(db, "digest text, cover int", body, numbers, distributed=True, **db.several(2))
    assert len(rows) > 1 and {tuple(row.values()) for row in rows} == {(rows[0]["digest"], 3000)}


def test_the_manuals_first_examples(db, dsn, tmp_path):
    for example in examples(MANUAL)[:-2]:
        run_example(example, dsn, db.connection, tmp_path)
    assert db.value("SELECT max(abs(score - 2 * x)) FROM scores JOIN readings USING (id)") < 1e-6
    assert db.value("SELECT count(*) FROM shop_models WHERE error < 1 AND length(model) > 999") == 6


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_the_manuals_pytorch_examples(db, dsn, gpus_on_one_host, tmp_path):
    load_digits(db.connection)
    training, reading = examples(MANUAL)[-2:]

    def accuracy(options):
        db.run(training.code.replace('"distributed": true', f'"distributed": true{options}'))
        found = float(run_example(reading, dsn, db.connection, tmp_path).split("'")[-2])
        db.run("DROP TABLE digit_network, digits_read")
        db.run("DROP FUNCTION train_digits(madgpu.batches, int)")
        db.run("DROP FUNCTION read_digits(madgpu.batches, bytea)")
        return found

    together = accuracy("" if db.greenplum else ', "workers": 2')
    gpus_on_one_host(1)
    alone = accuracy(', "device": "gpu"')
    print(f"accuracy {together} over all workers, {alone} in one process")
    assert alone > 0.92 and together > alone - 0.005
