import numpy as np
import psycopg
import pytest
from mlxtend.data import autompg_data

from tests.helpers import networks
from tests.helpers.database import eventually
from tests.helpers.networks import dense, layer, sequential


@pytest.fixture
def one_shard(db, table, iris):
    """The irises in a fixed order, on one segment, so that one worker gets them all."""
    rows = f"SELECT 0 AS place, * FROM {iris} ORDER BY md5(id::text) LIMIT 150"
    return table("one_shard", f"AS {rows}{db.distributed('BY (place)')}")


def test_digits_reach_the_target(db, digits):
    train, test = digits
    result = db.fit("digit_model", train, "digit", validation=test, hidden_units=[256, 128])
    assert (result["rows"], result["epochs"]) == (4000, 10)
    assert result["val_metrics"]["accuracy"] >= 0.92
    assert db.evaluate("digit_model", test)["metrics"] == result["val_metrics"]
    assert len(db.said("s left)")) == 10
    assert db.said("epoch 10/10: loss")


def test_regression_beats_the_mean(db, table):
    table("cars", "(id int PRIMARY KEY, specs float8[], mpg numeric)")
    with db.connection.cursor().copy("COPY cars FROM STDIN") as copy:
        for number, (x, y) in enumerate(zip(*autompg_data())):
            copy.write_row([number, x[:7].tolist(), float(y)])
    table("cars_train", "AS SELECT * FROM cars WHERE id % 5 > 0", "VIEW")
    table("cars_test", "AS SELECT * FROM cars WHERE id % 5 = 0", "VIEW")
    result = db.fit("mileage", "cars_train", "mpg", validation="cars_test")
    of_the_mean = db.value(
        "SELECT avg(abs(mpg - (SELECT avg(mpg) FROM cars_train))) FROM cars_test"
    )
    assert result["val_metrics"]["mae"] < 0.5 * float(of_the_mean)


@pytest.mark.parametrize("class_weight", [None, {"setosa": 0.2, "virginica": 3}])
def test_one_worker_equals_plain_keras(db, one_shard, class_weight):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization()]
    plain = keras.Sequential([keras.Input([4]), *layers, keras.layers.Dense(3, "softmax")])
    classes = ["setosa", "versicolor", "virginica"]
    file = networks.to_file(plain)
    db.call("import_model", "twin", file, "sl, sw, pl, pw", "species", classes, {"replace": True})
    options = {"class_weight": class_weight, "shuffle": False, "warm_start": True}
    result = db.fit("twin", one_shard, "species", epochs=3, batch_size=32, **options)

    rows = db.rows(f"SELECT * FROM {one_shard}")
    x = np.array([[row[key] for key in ("sl", "sw", "pl", "pw")] for row in rows], "float32")
    y = np.array([classes.index(row["species"]) for row in rows])
    plain.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    by_index = class_weight and {i: class_weight.get(name, 1) for i, name in enumerate(classes)}
    history = plain.fit(x, y, 32, 3, verbose=0, shuffle=False, class_weight=by_index).history

    expected = np.concatenate([weight.ravel() for weight in plain.get_weights()])
    stored = np.frombuffer(db.state("twin"), "float32", len(expected))
    np.testing.assert_allclose(stored, expected, atol=1e-5)
    assert result["loss"] == pytest.approx(history["loss"][-1], rel=1e-4)
    assert result["metrics"]["accuracy"] == pytest.approx(history["accuracy"][-1])


def test_warm_start_continues_exactly(db, one_shard):
    network = sequential([4], dense(8, "relu"), layer("Dropout", rate=0.2), dense(3, "softmax"))
    common = {"features": "sl, sw, pl, pw", "architecture": network}
    db.fit("at_once", one_shard, "species", epochs=4, **common)
    db.fit("in_two", one_shard, "species", epochs=2, **common)
    assert db.state("in_two") != db.state("at_once")
    assert db.fit("in_two", one_shard, "species", epochs=2, warm_start=True)["epochs"] == 4
    assert db.state("in_two") == db.state("at_once")
    assert [row["epoch"] for row in db.call("history", "in_two")] == [1, 2, 3, 4]


def test_warm_start_may_change_the_optimizer_but_not_the_model(db, iris):
    db.fit("changing", iris, "species", epochs=1)
    db.fit("changing", iris, "species", epochs=1, compile_params="optimizer='sgd'", warm_start=True)
    assert db.said("its state starts afresh")
    for change in ({"features": "sl"}, {"hidden_units": [3]}):
        with pytest.raises(psycopg.Error, match="warm_start cannot change"):
            db.fit("changing", iris, "species", warm_start=True, **change)


def test_patience_keeps_the_best_epoch(db, table, iris):
    wrong = "CASE species WHEN 'setosa' THEN 'virginica' ELSE species END AS species"
    table("misleading", f"AS SELECT sl, sw, pl, pw, {wrong} FROM {iris}", "VIEW")
    result = db.fit("patient", iris, "species", validation="misleading", epochs=100, patience=2)
    losses = [row["val_loss"] for row in db.call("history", "patient")]
    assert len(losses) == result["epochs"] == losses.index(min(losses)) + 3
    assert result["val_loss"] == min(losses)
    assert db.evaluate("patient", "misleading")["loss"] == pytest.approx(min(losses))


def test_validation_split_holds_rows_out(db, iris):
    result = db.fit("split", iris, "species", epochs=1, validation_split=0.2)
    assert 118 <= result["rows"] <= 122
    assert result["val_loss"] > 0


def test_balanced_weights_find_a_rare_class(db, table):
    table(
        "rare",
        "AS SELECT i AS id, (i % 100) / 100.0 AS x, i % 100 >= 70 AND i % 7 = 0 AS hit"
        " FROM generate_series(1, 3000) i",
    )
    metrics = "metrics=['recall', 'precision', 'auc']"
    plain = db.fit("rare_model", "rare", "hit", compile_params=metrics, epochs=3)
    weighted = db.fit(
        "rare_model", "rare", "hit", compile_params=metrics, epochs=3, class_weight="balanced"
    )
    assert set(plain["metrics"]) == {"recall", "precision", "auc"}
    assert plain["metrics"]["recall"] < 0.1 and weighted["metrics"]["recall"] > 0.9


def test_a_convolution_takes_flat_rows(db, digits):
    network = sequential(
        [28, 28, 1],
        layer("Conv2D", filters=8, kernel_size=5, strides=3, activation="relu"),
        layer("Flatten"),
        dense(10),
    )
    train, test = digits
    result = db.fit(
        "conv", train, "digit", architecture=network, validation=test, scale=255, epochs=5
    )
    assert result["val_metrics"]["accuracy"] > 0.8
    # The last layer gives logits, which predict turns into probabilities.
    assert sum(db.predict("conv", test)[0]["probabilities"]) == pytest.approx(1)


def test_rows_beyond_the_cache_give_the_same_model(db, connect, configure, digits):
    other = connect()
    common = {"epochs": 1, "hidden_units": [16], "batch_size": 100}
    other.fit("cached", digits[0], "digit", **common)
    assert not other.said("exceeds cache_mb")
    configure(cache_mb=1)
    other.fit("spilled", digits[0], "digit", **common)
    assert other.said("exceeds cache_mb")
    assert db.state("spilled") == db.state("cached")


def test_the_models_view(db, iris_model):
    row = db.row("SELECT * FROM madgpu.models WHERE model::regclass = %s::regclass", iris_model)
    assert (row["task"], row["label"], row["epochs"]) == ("classification", "species", 30)
    assert row["features"] == ["sl", "sw", "pl", "pw"]
    assert row["classes"] == ["setosa", "versicolor", "virginica"]


def test_a_rolled_back_fit_leaves_no_model(db, iris):
    with db.connection.transaction(force_rollback=True):
        db.fit("fleeting", iris, "species", epochs=1)
        assert db.exists("fleeting")
    assert not db.exists("fleeting")


def test_the_callers_settings_are_left_alone(db, iris):
    names = "SELECT current_setting('search_path'), current_setting('DateStyle')"
    with db.connection.transaction(force_rollback=True):
        db.run("SET LOCAL DateStyle = German")
        before = db.rows(names)
        db.fit("fleeting", iris, "species", epochs=1)
        assert db.rows(names) == before


def test_no_database_process_loads_a_framework(db, iris):
    db.fit("clean", iris, "species", epochs=1)
    heavy = "{'tensorflow', 'keras', 'jax', 'torch', 'numpy', 'optuna', 'pynvml'}"
    loaded = db.probe(f"result = ['madgpu' in sys.modules, list({heavy} & set(sys.modules))]")
    assert all(result == [True, []] for result in loaded.values())


def test_only_a_small_network_trains_on_one_thread(postgresql, connect, iris):
    db = connect()
    share = db.value("SELECT cpu_threads FROM madgpu.device_map()")
    db.fit("few_units", iris, "species", epochs=1)
    assert [worker["threads"] for worker in db.workers_of(db.backend_pids())] == [1]
    db.fit("many_units", iris, "species", epochs=1, hidden_units=[512, 512])
    workers = db.workers_of(db.backend_pids())
    assert [worker["threads"] for worker in workers] == [share]
    db.evaluate("few_units", iris)
    assert db.workers_of(db.backend_pids()) == workers


def test_a_cpu_worker_waits_for_the_next_call_and_then_leaves(connect, configure, iris):
    configure(idle_seconds=3)
    db = connect()
    db.fit("warm", iris, "species", epochs=1)
    backends = db.backend_pids()
    first = db.workers_of(backends)
    db.fit("warm", iris, "species", epochs=1)
    assert first and db.workers_of(backends) == first
    eventually(lambda: not db.workers_of(backends))
