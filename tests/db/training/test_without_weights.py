"""A network of layers that have no weights is a model like any other."""

import keras
import numpy as np
import onnxruntime
import psycopg
import pytest

import madgpu
from tests.helpers.database import Database
from tests.helpers.networks import from_file, layer, sequential, to_file

X = np.arange(1.0, 13.0)
DOUBLING = sequential([1], layer("Rescaling", scale=2.0))


def doubling():
    return keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0)])


@pytest.fixture(scope="module")
def halves(dsn):
    """In each row, y is 1 more than twice x."""
    with Database(dsn) as db:
        db.run(
            "CREATE TABLE weightless_rows AS SELECT i AS id, i::real AS x, (2 * i + 1)::real AS y"
            " FROM generate_series(1, 12) i"
        )
        yield "weightless_rows"
        db.run("DROP TABLE weightless_rows")


@pytest.fixture
def doubler(db):
    db.call("import_model", "weightless", to_file(doubling()), "x", "y", None, {"replace": True})
    return "weightless"


def predictions(db, model, source, **options):
    return [row["prediction"] for row in db.predict(model, source, keep="id", **options)]


def test_the_client_imports_it_and_predicts(db):
    client = madgpu.connect(db.connection, progress=False)
    client.import_model("weightless", doubling(), "x", "y", replace=True)
    assert client.predict("weightless", {"x": [1.0]}).prediction[0] == 2


def test_it_scores_by_every_route(db, doubler, halves):
    assert predictions(db, doubler, halves) == list(2 * X)
    values = f"SELECT madgpu.predict_value('{doubler}', s) FROM {halves} s ORDER BY id"
    assert db.column(values) == list(2 * X)
    assert db.evaluate(doubler, halves)["loss"] == pytest.approx(1)
    db.call("embed", doubler, halves, "weightless_vectors", "id", {"replace": True})
    assert db.column("SELECT embedding[1] FROM weightless_vectors ORDER BY id") == list(2 * X)
    assert db.call("feature_importance", doubler, halves)[0]["importance"] > 0


def test_it_is_exported_and_copied(db, table, doubler, halves):
    rows = X.astype("f4")[:, None]
    np.testing.assert_array_equal(from_file(db.export(doubler))(rows), 2 * rows)
    graph = onnxruntime.InferenceSession(db.value("SELECT madgpu.export_onnx(%s)", doubler))
    np.testing.assert_array_equal(graph.run(None, {"input_1": rows})[0], 2 * rows)
    table("weightless_copy", f"AS SELECT * FROM {doubler}{db.distributed('RANDOMLY')}")
    assert predictions(db, "weightless_copy", halves) == list(2 * X)


@pytest.mark.parametrize("strategy", ["average", "hop"])
def test_training_says_that_it_changes_nothing(parallel, halves, strategy):
    db = parallel
    given = {"epochs": 2, "strategy": strategy, "patience": 1, **db.several(2)}
    assert db.fit("weightless_fit", halves, "y", architecture=DOUBLING, **given)["loss"] == 1
    assert db.said("the network has no weights")
    assert db.fit("weightless_fit", halves, "y", warm_start=True, **given)["epochs"] == 4
    assert predictions(db, "weightless_fit", halves, **db.several(2)) == list(2 * X)


def test_every_backend_warm_starts_it(db, doubler, halves, backends):
    for backend in backends:
        assert db.fit(doubler, halves, "y", warm_start=True, epochs=1, backend=backend)["loss"] == 1
        assert predictions(db, doubler, halves, backend=backend) == list(2 * X)


def test_it_is_a_start_for_other_models(db, doubler, halves):
    db.fit("weightless_fit", halves, "y", initial_weights=doubler, epochs=1)
    assert predictions(db, "weightless_fit", halves) == list(2 * X)
    space = {"learning_rate": [0.1, 0.2]}
    trials = db.tune("weightless_fit", halves, "y", space, architecture=DOUBLING, epochs=2)
    assert [each["error"] for each in trials] == [None, None]
    assert predictions(db, "weightless_fit", halves) == list(2 * X)


def test_a_model_that_has_lost_its_weights_is_still_damaged(db, table, iris, iris_model):
    rows = f"SELECT * FROM {iris_model} WHERE piece = 0{db.distributed('RANDOMLY')}"
    table("weights_lost", f"AS {rows}")
    info = db.value("SELECT info FROM weights_lost")
    info.update(pieces=0, checksum=0, model={**info["model"], "weights_bytes": 0})
    db.run("UPDATE weights_lost SET info = %s", psycopg.types.json.Json(info))
    for use in (
        lambda: db.predict("weights_lost", iris),
        lambda: db.export("weights_lost"),
        lambda: db.fit("weights_lost", iris, "species", warm_start=True),
        lambda: db.fit("weightless_fit", iris, "species", initial_weights="weights_lost"),
        lambda: db.run(f"SELECT madgpu.predict_class('weights_lost', s) FROM {iris} s"),
    ):
        with pytest.raises(psycopg.Error, match=r"is damaged|do not fit"):
            use()
