"""Keras files, MADlib's tables, and models with several inputs and outputs."""

import json

import numpy as np
import psycopg
import pytest

from tests.helpers import networks, paths
from tests.helpers.database import Database


def probabilities(rows, column="probabilities"):
    return np.array([row[column] for row in rows])


@pytest.fixture(scope="module")
def madlib(dsn):
    with Database(dsn) as db:
        db.run((paths.CASES / "madlib_iris.sql").read_text())


def test_a_madlib_model_gives_madlibs_probabilities(db, madlib):
    db.call("import_madlib_model", "from_madlib", "madlib_iris.model")
    classes = db.value("SELECT classes FROM madgpu.models WHERE model ~ 'from_madlib'")
    ours = {row["id"]: row for row in db.predict("from_madlib", "madlib_iris.probe")}
    theirs = db.rows("SELECT * FROM madlib_iris.predicted")
    assert len(theirs) == 3 * len(ours) == 66
    for row in theirs:
        probability = ours[row["id"]]["probabilities"][classes.index(row["class_value"])]
        assert probability == pytest.approx(row["prob"], abs=1e-4)
        assert (row["rank"] == 1) == (ours[row["id"]]["prediction"] == row["class_value"])

    summary = db.row("SELECT * FROM madlib_iris.model_summary")
    result = db.evaluate("from_madlib", "madlib_iris.packed")
    assert result["loss"] == pytest.approx(summary["training_loss_final"], abs=1e-4)
    accuracy = result["metrics"]["categorical_accuracy"]
    assert accuracy == pytest.approx(summary["training_metrics_final"])
    assert networks.from_file(db.export("from_madlib")).input_shape == (None, 4)


def test_a_packed_table_trains(db, madlib):
    result = db.fit(
        "from_packed",
        "madlib_iris.packed",
        "y",
        architecture=db.value("SELECT model_arch FROM madlib_iris.model"),
        compile_params="optimizer=Adam(lr=0.05, decay=1e-6), loss='categorical_crossentropy',"
        " metrics=['acc']",
        epochs=60,
        batch_size=16,
    )
    assert result["rows"] == 150
    # The probe is not normalized, so the model must have kept the constant.
    assert db.evaluate("from_packed", "madlib_iris.probe")["metrics"]["accuracy"] > 0.8


def test_what_is_not_a_madlib_model(db, iris):
    with pytest.raises(psycopg.Error, match='no column "model_weights"'):
        db.call("import_madlib_model", "nothing", iris)


def test_an_export_gives_predicts_probabilities_in_stock_keras(db, table, iris):
    size = "CASE WHEN pw > 1.5 THEN 'wide' ELSE 'narrow' END AS size"
    table("sized", f"AS SELECT id, sl, {size}, pl, species FROM {iris}")
    db.fit("exported", "sized", "species", epochs=3)
    rows = db.rows("SELECT * FROM sized ORDER BY id")
    x = np.array([[r["sl"], r["size"] == "narrow", r["size"] == "wide", r["pl"]] for r in rows])
    file = db.export("exported")
    predicted = db.predict("exported", "sized")
    np.testing.assert_allclose(networks.from_file(file)(x), probabilities(predicted), atol=1e-5)

    db.call("import_model", "returned", file, "sl, size, pl", "species")
    returned = db.predict("returned", "sized")
    np.testing.assert_allclose(probabilities(returned), probabilities(predicted), atol=1e-5)
    assert [row["prediction"] for row in returned] == [row["prediction"] for row in predicted]


def test_an_import_gives_stock_kerass_probabilities(db, iris):
    import keras

    x = np.array(db.column(f"SELECT ARRAY[sl, sw, pl, pw] FROM {iris} ORDER BY id"), "float32")
    normalization = keras.layers.Normalization()
    normalization.adapt(x)
    stock = keras.Sequential([keras.Input([4]), normalization, keras.layers.Dense(3, "softmax")])
    file = networks.to_file(stock)
    db.call("import_model", "imported", file, "sl,sw,pl,pw", "code")
    predicted = db.predict("imported", iris)
    np.testing.assert_allclose(probabilities(predicted), stock(x), atol=1e-5)
    assert [row["prediction"] for row in predicted] == np.argmax(stock(x), axis=1).tolist()

    with pytest.raises(psycopg.Error, match="has 2 classes"):
        db.call("import_model", "wrong", file, "sl,sw,pl,pw", "species", ["a", "b"])
    with pytest.raises(psycopg.Error, match=r"madgpu: .*keras"):
        db.call("import_model", "wrong", file[:99], "sl", "species")
    unsafe = keras.Sequential([keras.Input([4]), keras.layers.Lambda(lambda x: x)])
    with pytest.raises(psycopg.Error, match="Lambda"):
        db.call("import_model", "wrong", networks.to_file(unsafe), "sl,sw,pl,pw", "species")
    assert not db.exists("wrong")


def test_several_inputs_and_outputs(db, table, iris):
    import keras

    table("paired", f"AS SELECT id, ARRAY[sl, sw] AS sepal, pl, pw, species FROM {iris}")
    inputs = [keras.Input([2]), keras.Input([1])]
    hidden = keras.layers.Dense(16, "relu")(keras.layers.Concatenate()(inputs))
    outputs = [keras.layers.Dense(3, "softmax")(hidden), keras.layers.Dense(1)(hidden)]
    common = {"features": "sepal, pl", "epochs": 80, "compile_params": "optimizer=Adam(lr=0.02)"}
    for architecture in (None, json.loads(keras.Model(inputs, outputs).to_json())):
        options = {"architecture": architecture, "scale": "standard", **common}
        metrics = db.fit("both", "paired", "species, pw", **options)["metrics"]
        assert metrics["species_accuracy"] > 0.85 and metrics["pw_mae"] < 0.3
    predicted = db.predict("both", "paired")
    assert np.mean([row["prediction_species"] == row["species"] for row in predicted]) > 0.85

    rows = db.rows("SELECT * FROM paired ORDER BY id")
    x = [np.array([row["sepal"] for row in rows]), np.array([[row["pl"]] for row in rows])]
    classes, widths = networks.from_file(db.export("both"))(x)
    np.testing.assert_allclose(
        classes, probabilities(predicted, "probabilities_species"), atol=1e-4
    )
    np.testing.assert_allclose(widths[:, 0], probabilities(predicted, "prediction_pw"), atol=1e-4)
