"""No part of a Keras model is dropped or reordered on the way in without a word."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

from madgpu import MadgpuError

SALE = pd.DataFrame({"price": [10.0], "cost": [3.0]})


def margin(structure):
    price, cost = keras.Input((1,), name="price"), keras.Input((1,), name="cost")
    output = layers.Dense(1, use_bias=False, kernel_initializer="ones")(price - cost)
    return keras.Model(structure(price, cost), output)


@pytest.mark.parametrize("features", ["price,cost", "cost,price"])
@pytest.mark.parametrize("structure", [lambda p, c: {"price": p, "cost": c}, lambda p, c: [p, c]])
def test_inputs_meet_the_columns_of_their_names(client, table, structure, features):
    client.import_model(table, margin(structure), features, "margin")
    assert client.predict(table, SALE)[0]["prediction"] == 7
    in_order = [SALE[[name]].to_numpy() for name in features.split(",")]
    assert client.keras_model(table).predict(in_order, verbose=0).item() == 7
    still = {"compile_params": "optimizer=SGD(0), loss='mae'", "epochs": 1, "replace": True}
    rows = SALE.assign(margin=7.0)
    model = margin(structure)
    assert (
        client.fit(table, rows, "margin", features=features, architecture=model, **still)["loss"]
        == 0
    )


def test_a_nested_model_that_is_called_by_name(client, table):
    price, cost = keras.Input((1,)), keras.Input((1,))
    model = keras.Model([price, cost], margin(lambda p, c: [p, c])({"price": price, "cost": cost}))
    client.import_model(table, model, "price,cost", "margin")
    in_keras = model.predict([SALE[[name]].to_numpy() for name in SALE], verbose=0).item()
    assert client.predict(table, SALE)[0]["prediction"] == in_keras


def test_keys_that_name_no_column_are_explained(client, db, table):
    client.import_model(table, margin(lambda p, c: {"p": p, "c": c}), "a,b", "margin")
    assert db.said('inputs meet columns as follows: "c" has "a", "p" has "b"')


@pytest.mark.parametrize("label", ["spend,churn", "churn,spend"])
@pytest.mark.parametrize("keyed", [False, True])
def test_outputs_keep_their_losses_and_metrics(client, table, label, keyed):
    x = keras.Input((1,), name="x")
    outputs = {name: layers.Dense(1, name=name)(x) for name in ("spend", "churn")}
    model = keras.Model(x, outputs if keyed else list(outputs.values()))
    model.compile(
        keras.optimizers.SGD(0.0),
        loss={"spend": "mae", "churn": keras.losses.BinaryCrossentropy(from_logits=True)},
        loss_weights={"spend": 0.5, "churn": 2.0},
        metrics={"spend": ["mse"], "churn": ["accuracy"]},
    )
    rows = pd.DataFrame({"x": np.random.default_rng(0).normal(size=64)})
    rows["spend"], rows["churn"] = 5 * rows.x, (rows.x > 0).astype(int)
    targets = {name: rows[[name]].to_numpy() for name in outputs}
    targets = targets if keyed else list(targets.values())
    expected = model.evaluate(rows[["x"]].to_numpy(), targets, verbose=0, return_dict=True)
    client.import_model(table, model, "x", label)
    found = client.evaluate(table, rows)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert set(found["metrics"]) == {"spend_mse", "churn_accuracy"}
    assert found["metrics"]["spend_mse"] == pytest.approx(expected["spend_mse"], rel=1e-5)
    fitted = client.fit(table, rows, label, architecture=model, epochs=1, replace=True)
    assert set(fitted["metrics"]) == set(found["metrics"])
    assert client.fit(table, rows, label, epochs=1, warm_start=True)["epochs"] == 2


def adapted_and_frozen():
    x = np.random.default_rng(0).normal([1000, 5], [50, 0.1], (200, 2)).astype("f4")
    y = x @ np.array([1, 100], "f4")
    inward, outward = layers.Normalization(), layers.Normalization(invert=True)
    inward.adapt(x)
    outward.adapt(y[:, None])
    base = keras.Sequential([keras.Input((2,)), layers.Dense(1, use_bias=False)], name="base")
    base.set_weights([np.array([[50], [10]]) / np.hypot(50, 10)])
    base.trainable = False
    last = layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((2,)), inward, base, last, outward])
    model.compile("adam", "mse")
    return model, x, y


@pytest.mark.parametrize("call", ["fit", "stages", "tune"])
def test_adapted_and_frozen_layers_keep_their_state(client, db, table, call):
    model, x, y = adapted_and_frozen()
    if call == "tune":
        client.tune(
            table, (x, y), space={"architecture": [model, adapted_and_frozen()[0]]}, epochs=2
        )
    else:
        stages = 1 if call == "stages" else None
        client.fit(table, (x, y), architecture=model, epochs=2, checkpoint_every=stages)
    assert client.evaluate(table, (x, y))["loss"] < 0.01 * y.var()
    kept = client.keras_model(table).get_layer("base").get_weights()[0] if call != "tune" else None
    assert kept is None or np.array_equal(kept, model.get_layer("base").get_weights()[0])
    assert not db.said("frozen or adapted")


def test_as_bare_json_they_get_a_notice(client, db, table):
    model, x, y = adapted_and_frozen()
    client.fit(table, (x, y), architecture=model.to_json(), epochs=1)
    (notice,) = db.said("frozen or adapted")
    assert model.layers[0].name in notice and model.get_layer("base").layers[0].name in notice


def test_a_layer_in_two_nested_models_is_refused(client, table):
    shared, x = layers.Dense(1), keras.Input((1,))
    towers = [keras.Sequential([keras.Input((1,)), shared]) for _ in range(2)]
    with pytest.raises(MadgpuError, match="is shared between two nested models"):
        client.fit(table, SALE, "cost", architecture=keras.Model(x, towers[0](x) + towers[1](x)))


def test_what_a_file_loses_is_said(client, db, table):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")])
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=["auc", keras.metrics.BinaryIoU()])
    client.import_model(table, model, "price", "sold", classes=[False, True], label_type="boolean")
    assert db.said('a metric: the metric "BinaryIoU"') and db.said("the file's loss is replaced")
    (row,) = client.predict(table, SALE)
    assert row["probabilities"][1] == pytest.approx(
        model.predict(np.array([[10.0]]), verbose=0).item(), abs=1e-5
    )
    assert set(client.evaluate(table, SALE.assign(sold=True))["metrics"]) == {"auc"}
    assert not db.said("never saw")
    with pytest.raises(MadgpuError, match="the classes do not suit label_type"):
        client.import_model(
            table, model, "price", "sold", ["a", "b"], label_type="int", replace=True
        )


def sequence_model(name):
    steps = keras.Input((None, 2))
    last = {
        "open axis": lambda: layers.Dense(3)(steps),
        "tagger": lambda: layers.Dense(3, "softmax")(steps),
        "scalar": lambda: keras.ops.sum(layers.Dense(3)(steps), axis=(1, 2)),
    }[name]()
    model = keras.Model(steps, last)
    model.compile("sgd", "sparse_categorical_crossentropy" if name == "tagger" else "mse")
    return model


@pytest.mark.parametrize("name", ["open axis", "tagger", "scalar"])
def test_whatever_imports_can_predict(client, table, name):
    model, x = sequence_model(name), np.random.default_rng(0).normal(size=(3, 4, 2)).astype("f4")
    client.import_model(table, model, "x", "y")
    expected = model.predict(x, verbose=0)
    found = [row["prediction"] for row in client.predict(table, x)]
    np.testing.assert_allclose(
        found, expected.argmax(2) if name == "tagger" else expected, atol=1e-5
    )


def test_every_layer_of_keras_is_accepted_or_explained():
    from madgpu.model.architecture.network import check_architecture

    classes = [n for n in dir(layers) if isinstance(getattr(layers, n), type)]
    for name in [n for n in classes if issubclass(getattr(layers, n), keras.Layer)]:
        try:
            check_architecture([{"class_name": name, "config": {}}])
        except MadgpuError as error:
            assert "is not allowed" not in str(error) or "because" in str(error), name
