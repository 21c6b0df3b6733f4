"""Several workers: the segments on Greenplum, local workers on PostgreSQL."""

from collections import Counter

import numpy as np
import pytest

from tests.helpers import networks
from tests.helpers.networks import dense, layer, sequential

ROWS = 61
NUMBERED = f"SELECT i AS id, i::text AS tag, 1000.0::real AS y FROM generate_series(1, {ROWS}) i"

# Each row has a weight of its own, and training on that row adds exactly 1 to it.
COUNTER = {
    "features": "tag",
    "architecture": sequential(None, dense(1, use_bias=False, kernel_initializer="zeros")),
    "compile_params": "optimizer=SGD(lr=1), loss='mae'",
    "batch_size": 1,
    "epochs": 2,
}


def assert_each_row_once_an_epoch(db, source, **options):
    result = db.fit("visits", source, "y", **COUNTER, **db.several(), **options)
    assert result["rows"] == ROWS
    visits = np.frombuffer(db.state("visits"), "float32", ROWS)
    shards = [used["rows"] for used in db.call("devices_used", "visits")]
    if options.get("strategy") == "hop":
        assert visits.tolist() == [2] * ROWS
    elif "syncs_per_epoch" not in options:
        # Averaging scales a row's visits by its shard's share of the rows.
        expected = sorted(2 * size / ROWS for size in shards for _ in range(size))
        np.testing.assert_allclose(np.sort(visits), expected, rtol=1e-6)
    else:
        assert visits.min() > 0 and visits.max() < 2
    return shards


@pytest.fixture
def numbered(table, db):
    return table("numbered", f"AS {NUMBERED}{db.distributed('BY (id)')}")


@pytest.mark.parametrize("strategy", ["average", "hop"])
@pytest.mark.parametrize("syncs", [{}, {"syncs_per_epoch": 4}])
def test_a_heap_table(parallel, numbered, strategy, syncs):
    assert len(assert_each_row_once_an_epoch(parallel, numbered, strategy=strategy, **syncs)) >= 3


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a.tag, b.y FROM numbered a JOIN numbered b ON a.id = 62 - b.id",
        f"SELECT * FROM (SELECT * FROM numbered UNION ALL SELECT id + 99, 'x', 0 FROM numbered) s"
        f" ORDER BY id LIMIT {ROWS}",
        "SELECT tag, max(y) AS y FROM numbered GROUP BY tag",
        NUMBERED,
    ],
    ids=["join", "limit", "group", "function"],
)
def test_a_view(parallel, numbered, table, query):
    shards = assert_each_row_once_an_epoch(parallel, table("seen", f"AS {query}", "VIEW"))
    assert len(shards) >= 3


@pytest.mark.parametrize(
    "layout",
    [
        "WITH (appendonly = true) DISTRIBUTED BY (id)",
        "WITH (appendonly = true, orientation = column) DISTRIBUTED RANDOMLY",
        "DISTRIBUTED BY (id) PARTITION BY RANGE (id) (START (0) END (100) EVERY (20))",
        "DISTRIBUTED REPLICATED",
    ],
    ids=["append-optimized", "columnar", "partitioned", "replicated"],
)
def test_greenplum_storage(greenplum, table, layout):
    table("stored", f"(id int, tag text, y real) {layout}")
    greenplum.run(f"INSERT INTO stored {NUMBERED}")
    assert len(assert_each_row_once_an_epoch(greenplum, "stored")) >= 3


def test_a_partitioned_table(postgresql, parallel, table):
    table("stored", "(id int, tag text, y real) PARTITION BY HASH (id)")
    for part in range(2):
        table(f"part{part}", f"PARTITION OF stored FOR VALUES WITH (MODULUS 2, REMAINDER {part})")
    parallel.run(f"INSERT INTO stored {NUMBERED}")
    assert_each_row_once_an_epoch(parallel, "stored")


def keys_on_two_segments(db):
    by_segment = "SELECT min(key) FROM madgpu._routes GROUP BY gp_segment_id ORDER BY 1 LIMIT 2"
    return db.column(by_segment)


def test_empty_segments_get_no_worker(greenplum, table):
    first, second = keys_on_two_segments(greenplum)
    place = f"CASE WHEN id % 2 = 0 THEN {first} ELSE {second} END AS place"
    table("sparse", f"AS SELECT *, {place} FROM ({NUMBERED}) n DISTRIBUTED BY (place)")
    assert sorted(assert_each_row_once_an_epoch(greenplum, "sparse")) == [30, 31]


def test_shards_skewed_in_size_are_evened_out(greenplum, table):
    first, second = keys_on_two_segments(greenplum)
    place = f"CASE WHEN id <= 3 THEN {first} ELSE {second} END AS place"
    table("lopsided", f"AS SELECT *, {place} FROM ({NUMBERED}) n DISTRIBUTED BY (place)")
    shards = assert_each_row_once_an_epoch(greenplum, "lopsided")
    assert greenplum.said("skewed in size (3 to 58 rows)")
    assert max(shards) - min(shards) <= 3


def test_a_table_distributed_by_its_label_is_mixed(greenplum, table, digits):
    table("by_label", f"AS SELECT * FROM {digits[0]} DISTRIBUTED BY (digit)")
    common = {"validation": digits[1], "epochs": 3, "hidden_units": [64]}
    even = greenplum.fit("mixed", digits[0], "digit", **common)
    assert not greenplum.said("redistributed")
    mixed = greenplum.fit("mixed", "by_label", "digit", **common)
    assert greenplum.said("labels of") and mixed["rows"] == 4000
    assert mixed["val_metrics"]["accuracy"] > even["val_metrics"]["accuracy"] - 0.03


def test_no_shard_ends_with_a_tiny_batch(parallel, numbered):
    largest = max(assert_each_row_once_an_epoch(parallel, numbered))
    settings = {**COUNTER, "batch_size": largest - 1, "epochs": 1, **parallel.several()}
    parallel.fit("visits", numbered, "y", strategy="hop", **settings)
    # Each row's weight grows by one over the size of its batch.
    sizes = np.round(1 / np.frombuffer(parallel.state("visits"), "float32", ROWS))
    assert 1 < sizes.min() <= sizes.max() < largest


def test_fewer_rows_than_workers(parallel, table):
    table("two_rows", "AS SELECT i::real AS x, i::real AS y FROM generate_series(1, 2) i", "VIEW")
    assert parallel.fit("tiny", "two_rows", "y", epochs=2, **parallel.several())["rows"] == 2


def test_the_merge_is_the_row_weighted_mean(parallel, table):
    """With one full batch a shard, that mean is one full-batch step over all the rows."""
    import keras

    rows = "SELECT i AS id, sin(i)::real AS a, cos(3 * i)::real AS b, (i % 4)::real AS y"
    table("uneven", f"AS {rows} FROM generate_series(1, 7) i")
    keras.utils.set_random_seed(0)
    plain = keras.Sequential(
        [keras.Input([2]), keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)]
    )
    file = networks.to_file(plain)
    parallel.call("import_model", "merged", file, "a, b", "y", None, {"replace": True})
    step = {"compile_params": "optimizer=SGD(lr=0.1), loss='mse'", "batch_size": 7, "epochs": 3}
    parallel.fit("merged", "uneven", "y", warm_start=True, **step, **parallel.several())
    assert len({used["rows"] for used in parallel.call("devices_used", "merged")}) > 1
    assert not parallel.said("learning rate")

    data = np.array(parallel.column("SELECT ARRAY[a, b, y] FROM uneven"), "float32")
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    plain.fit(data[:, :2], data[:, 2], batch_size=7, epochs=3, verbose=0)
    expected = np.concatenate([weight.ravel() for weight in plain.get_weights()])
    stored = np.frombuffer(parallel.state("merged"), "float32", len(expected))
    np.testing.assert_allclose(stored, expected, atol=1e-6)


def test_batch_normalization_gets_the_variance_of_all_rows(parallel, table):
    table(
        "spread",
        "AS SELECT i AS id, (i * i)::real AS x, 0::real AS y FROM generate_series(1, 12) i",
    )
    network = sequential([1], layer("BatchNormalization", momentum=0.0), dense(1))
    parallel.fit("normed", "spread", "y", architecture=network, epochs=1, **parallel.several())
    _, _, mean, variance = np.frombuffer(parallel.state("normed"), "float32", 4)
    squares = np.arange(1, 13) ** 2
    assert (mean, variance) == pytest.approx((squares.mean(), squares.var()), rel=1e-5)


def test_a_model_of_many_pieces(parallel, numbered):
    wide = sequential(None, dense(2000), dense(1500), dense(1))
    common = {"features": "tag", "architecture": wide, **parallel.several()}
    common["compile_params"] = "optimizer=SGD(lr=1e-5, momentum=0.5), loss='mae'"
    result = parallel.fit("wide", numbered, "y", epochs=1, validation=numbered, **common)
    assert len(parallel.state("wide")) > 24 * 10**6
    again = parallel.evaluate("wide", numbered, **parallel.several())
    assert again["loss"] == pytest.approx(result["val_loss"], rel=1e-6)


@pytest.mark.parametrize("strategy", ["average", "hop"])
def test_a_seed_reproduces_the_model(parallel, table, iris, strategy):
    table("flower_view", f"AS SELECT * FROM {iris}", "VIEW")
    states = []
    for seed in (0, 0, 1):
        options = {"seed": seed, "strategy": strategy, "validation_split": 0.1, "patience": 5}
        parallel.fit("seeded", "flower_view", "species", epochs=2, **options, **parallel.several())
        states.append(parallel.state("seeded"))
    assert states[0] == states[1] != states[2]


def test_metrics_are_exact_over_all_shards(parallel, table):
    from sklearn import metrics as sk

    rows = "SELECT i AS id, sin(i)::real AS x, sin(i) + cos(7 * i) > 0.6 AS hit"
    table("noisy", f"AS {rows} FROM generate_series(1, 900) i")
    several = parallel.several()
    metrics = "metrics=['auc', 'precision', 'accuracy']"
    parallel.fit("scorer", "noisy", "hit", compile_params=metrics, epochs=3, **several)
    result = parallel.evaluate("scorer", "noisy", **several)
    predicted = parallel.predict("scorer", "noisy", **several)
    assert Counter(row["id"] for row in predicted) == Counter(range(1, 901))

    # Greenplum 6 prints a real with six digits, which would make ties.
    scores = parallel.run("SELECT hit, probabilities[2]::float8 FROM predicted").fetchall()
    truth, chance = np.array(scores, "float32").T
    assert result["rows"] == 900
    assert result["metrics"]["auc"] == pytest.approx(sk.roc_auc_score(truth, chance), abs=1e-5)
    precision = sk.precision_score(truth, chance > 0.5)
    assert result["metrics"]["precision"] == pytest.approx(precision, abs=1e-5)
    cross_entropy = -np.mean(np.log(np.where(truth, chance, 1 - chance)))
    assert result["loss"] == pytest.approx(cross_entropy, rel=1e-4)


def test_segments_without_a_gpu_send_their_rows(db, connect, configure, numbered):
    first, *others = db.column("SELECT hostname FROM madgpu.hosts ORDER BY segments DESC")
    configure(first, simulated_gpus=2)
    for hostname in others:
        configure(hostname, simulated_gpus=0)
    other = connect()
    shards = assert_each_row_once_an_epoch(other, numbered, device="gpu")
    assert len(shards) == 2 and max(shards) - min(shards) <= 5
    assert {(u["hostname"], u["device"]) for u in db.call("devices_used", "visits")} == {
        (first, "gpu")
    }
    assert other.said("simulated GPUs")
    assert not [w for w in db.workers_of(other.backend_pids()) if w["gpu_uuid"]]
    assert len(other.predict("visits", numbered, device="gpu", **other.several())) == ROWS


def test_a_mixed_job_says_who_sets_the_pace(connect, configure, numbered):
    configure(simulated_gpus=["Old", "New", "New"])
    db = connect()
    options = {"max_gpus": 1, "same_gpu_model": True, **db.several()}
    planned = [row["gpu_uuid"] for row in db.call("device_map", options)]
    result = db.fit("mixed", numbered, "y", **COUNTER, **options)
    assert (result["gpu_workers"], result["cpu_workers"]) == (1, len(planned) - 1)
    assert [used["gpu_uuid"] for used in db.call("devices_used", "mixed")] == planned
    assert db.said("the slowest sets the pace")
