"""initial_weights, freeze and embed."""

import keras
import numpy as np
import psycopg
import pytest

import madgpu
from madgpu.cli.main import main
from tests.db.conftest import SPECIES
from tests.helpers.networks import dense, from_file, sequential, to_file

STILL = "optimizer=SGD(0.0)"
FEATURES = "sl, sw, pl, pw"


def weights(db, model):
    """By layer."""
    layers = from_file(db.export(model))._flatten_layers()
    return {each.name: each.get_weights() for each in layers if each._trainable_variables}


def changed(before, after):
    return {
        name
        for name in after
        if name not in before or not all(map(np.array_equal, before[name], after[name]))
    }


def base_network():
    inputs = keras.Input([4])
    hidden = keras.layers.Dense(8, name="wide")(inputs)
    hidden = keras.layers.BatchNormalization(name="normal")(hidden)
    return keras.Model(
        inputs, keras.layers.Dense(5, "relu", name="narrow")(hidden) * 2, name="base"
    )


def flowers(db, iris):
    return np.array(db.run(f"SELECT {FEATURES} FROM {iris} ORDER BY id").fetchall(), "f4")


@pytest.fixture(scope="module")
def nested(shared_db):
    """An imported classifier of seven classes, and the same in Keras."""
    last = [keras.layers.Dense(7, name="top"), keras.layers.Softmax()]
    model = keras.Sequential([keras.Input([4]), base_network(), *last])
    shared_db.call("import_model", "nested", to_file(model), FEATURES, "kind")
    return model


def test_the_recipe_trains_a_new_last_layer_and_then_all(db, iris, nested):
    db.fit("tuned", iris, "species", initial_weights="nested", freeze=["base"], epochs=2)
    assert db.said('layer "top" starts afresh')
    first = weights(db, "tuned")
    assert changed(weights(db, "nested"), first) == {"top"} and first["top"][1].shape == (3,)
    db.fit(
        "tuned", iris, "species", warm_start=True, freeze=["normal"], compile_params=STILL, epochs=1
    )
    assert not changed(first, weights(db, "tuned"))
    db.fit("tuned", iris, "species", warm_start=True, compile_params="optimizer='adam'", epochs=1)
    second = weights(db, "tuned")
    assert changed(first, second) == {"wide", "narrow", "top"}
    db.fit("tuned", iris, "species", warm_start=True, freeze=[], epochs=1)
    assert changed(second, weights(db, "tuned")) == {"wide", "normal", "narrow", "top"}


@pytest.mark.parametrize("strategy", ["average", "hop"])
def test_a_warm_start_takes_frozen_layers_from_frozen_weights(parallel, iris, nested, strategy):
    db = parallel
    given = {"epochs": 1, "strategy": strategy, **db.several(2)}
    db.fit("refrozen", iris, "species", initial_weights="nested", **given)
    trained, imported = weights(db, "refrozen"), weights(db, "nested")
    assert changed(imported, trained) == {"wide", "normal", "narrow", "top"}
    given.update(warm_start=True, frozen_weights="nested", compile_params="optimizer=Adam(0.0)")
    db.fit("refrozen", iris, "species", freeze=["wide", "normal"], **given)
    assert changed(trained, weights(db, "refrozen")) == {"wide", "normal"}
    assert changed(imported, weights(db, "refrozen")) == {"narrow", "top"}
    with pytest.raises(psycopg.Error, match='"top" is frozen or adapted, but frozen_weights'):
        db.fit("refrozen", iris, "species", freeze=["top"], **given)
    with pytest.raises(psycopg.Error, match="no_such_donor"):
        db.fit("refrozen", iris, "species", **{**given, "frozen_weights": "no_such_donor"})
    db.fit("refrozen", iris, "species", freeze=[], **given)
    assert db.said("frozen_weights has no effect")


def test_a_warm_start_takes_an_adapted_layer_from_frozen_weights(db, iris):
    rows, last = flowers(db, iris), keras.layers.Dense(3, "softmax", name="last")
    models = {}
    for name, seen in (("adapted_early", rows[:50]), ("adapted_late", rows)):
        (normal := keras.layers.Normalization(name="normal")).adapt(seen)
        models[name] = keras.Sequential([keras.Input([4]), normal, last])
        file = to_file(models[name])
        db.call("import_model", name, file, FEATURES, "species", SPECIES, {"replace": True})
    given = {"warm_start": True, "frozen_weights": "adapted_late", "compile_params": STILL}
    fitted = db.fit("adapted_early", iris, "species", epochs=1, **given)
    assert fitted["loss"] == pytest.approx(db.evaluate("adapted_late", iris)["loss"], rel=1e-4)
    found = [row["probabilities"] for row in db.predict("adapted_early", iris, "id")]
    np.testing.assert_allclose(found, models["adapted_late"](rows), atol=1e-5)


def test_with_the_same_classes_it_starts_as_the_other_model_ended(db, table, iris, iris_model):
    # Other statistics, and another order of columns.
    table("long_petals", f"AS SELECT species, pw, pl, sw, sl, id FROM {iris} WHERE sl > 5.4")
    db.fit(
        "tuned",
        "long_petals",
        "species",
        initial_weights=iris_model,
        compile_params=STILL,
        epochs=1,
    )
    found, expected = (
        [row["probabilities"] for row in db.predict(m, iris, "id")] for m in ("tuned", iris_model)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_autofits_network_takes_another_task_and_another_column(db, table, scans, scan_model):
    table(
        "odd_scans",
        f"AS SELECT id, png AS file, digit % 2 = 1 AS odd FROM {scans[1]} WHERE id < 4400",
    )
    fitted = db.fit(
        "tuned",
        "odd_scans",
        "odd",
        initial_weights=scan_model,
        freeze="*",
        epochs=3,
        strategy="hop",
    )
    assert fitted["metrics"]["accuracy"] > 0.9
    assert changed(weights(db, scan_model), weights(db, "tuned")) == {"answers_1"}


def test_a_base_without_a_last_layer_gets_one_in_every_trial(db, iris):
    db.call(
        "import_model", "headless", to_file(base_network()), FEATURES, "h", None, {"replace": True}
    )
    space = {"learning_rate": [0.01, 0.1]}
    given = {"features": "sl, sw, pl, species", "initial_weights": "headless"}
    with pytest.raises(psycopg.Error, match="give 6 values a row"):
        db.fit("tuned", iris, "pw", **given)
    trials = db.tune(
        "tuned", iris, "species", space, initial_weights="headless", freeze="base", epochs=2
    )
    assert [each["error"] for each in trials] == [None, None]
    assert changed(weights(db, "headless"), weights(db, "tuned")) == {"output"}
    expected = from_file(db.export("headless"))(flowers(db, iris))
    for model in ("headless", "tuned"):
        np.testing.assert_allclose(embeddings(db, model, iris), expected, atol=1e-5)


def test_a_regressor_goes_on_in_the_units_that_it_has_learnt(db, table, iris):
    db.fit("widths", iris, "pw", features="pl", hidden_units=[], epochs=1, replace=True)
    table("wide_petals", f"AS SELECT * FROM {iris} WHERE pw > 1")
    db.fit("tuned", "wide_petals", "pw", initial_weights="widths", compile_params=STILL, epochs=1)
    assert db.predict("tuned", iris, "id") == db.predict("widths", iris, "id")
    bounded = sequential([1], dense(1, "relu", name="output"))
    with pytest.raises(psycopg.Error, match="remove the last activation"):
        db.fit("tuned", iris, "pw", features="pl", initial_weights="widths", architecture=bounded)


def test_an_architecture_takes_weights_by_name(db, iris, nested):
    network = sequential([4], dense(8, name="wide"), dense(6, name="narrow"), dense(3, "softmax"))
    db.fit(
        "tuned",
        iris,
        "species",
        architecture=network,
        initial_weights="nested",
        compile_params=STILL,
        epochs=1,
    )
    assert changed(weights(db, "nested"), weights(db, "tuned")) == {"narrow", "dense"}
    assert db.said('"narrow", "dense" starts afresh')


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"freeze": ["bass"]}, 'no such layer.*"base"'),
        ({"freeze": ["base", "top"]}, "leaves no layer"),
        ({"architecture": sequential([4], dense(3, "softmax"))}, "no layer has the name and size"),
        (
            {
                "architecture": sequential([4], dense(8, name="wide"), dense(2), dense(3)),
                "freeze": "*",
            },
            '"dense" is frozen',
        ),
        ({"hidden_units": [3]}, "give it or initial_weights"),
        ({"initial_weights": "flowers"}, "not a madgpu model"),
    ],
)
def test_what_would_not_transfer_is_refused(db, iris, nested, given, message):
    with pytest.raises(psycopg.Error, match=message):
        db.fit("tuned", iris, "species", **{"initial_weights": "nested", **given})


def test_the_client_passes_a_built_models_weights_on_request(db, iris):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(3, "softmax", name="only")])
    client, given = madgpu.connect(db.connection, progress=False), {"replace": True, "epochs": 2}
    for asked, every, fresh in ((False, None, {"only"}), (True, None, set()), (True, 1, set())):
        given.update(initial_weights=asked, checkpoint_every=every, compile_params=STILL)
        client.fit("tuned", iris, "species", architecture=model, **given)
        assert changed({"only": model.get_weights()}, weights(db, "tuned")) == fresh


def test_an_autoencoder_needs_no_copy_of_its_column(db, table, iris):
    table("sizes", f"AS SELECT id, ARRAY[{FEATURES}] AS x FROM {iris}")
    db.fit(
        "squeezed",
        "sizes",
        "x",
        features="x",
        hidden_units=[8],
        epochs=30,
        strategy="hop",
        compile_params="optimizer=Adam(0.03)",
    )
    found = [row["prediction"] for row in db.predict("squeezed", "sizes", "id")]
    assert np.abs(found - flowers(db, iris)).mean() < 0.1
    assert list(db.features("squeezed")) == ["x"]
    row = db.value("SELECT madgpu.predict_vector('squeezed', s) FROM sizes s WHERE id = 0")
    assert row == pytest.approx(found[0], abs=1e-5)
    with pytest.raises(psycopg.Error, match='"sl" is the label'):
        db.fit("squeezed", iris, "sl", features=FEATURES)


def embeddings(db, model, source, **options):
    db.call("embed", model, source, "embedded_rows", "id", {"replace": True, **options})
    return stored_embeddings(db, "embedded_rows")


def stored_embeddings(db, table):
    # As text, Greenplum 6 would round a real to six digits.
    rows = db.connection.execute(f"SELECT embedding FROM {table} ORDER BY id", binary=True)
    return [row[0] for row in rows]


@pytest.mark.long
def test_embeddings_equal_those_of_keras(parallel, table, iris, nested, backends):
    db, base, x = parallel, nested.get_layer("base"), flowers(parallel, iris)
    for backend in backends:
        found = embeddings(db, "nested", iris, backend=backend, **db.several())
        np.testing.assert_allclose(found, base(x), atol=1e-5)
    inner = keras.Model(base.input, base.get_layer("normal").output)
    for name, expected in (("normal", inner(x)), ("base", base(x))):
        np.testing.assert_allclose(embeddings(db, "nested", iris, layer=name), expected, atol=1e-5)
    table(
        "gappy_flowers",
        f"AS SELECT id, NULLIF(sl, 5.1::real) AS sl, sw, pl, pw FROM {iris} WHERE id < 2",
    )
    assert [each is None for each in embeddings(db, "nested", "gappy_flowers")] == [True, False]
    with pytest.raises(psycopg.Error, match=r'no such layer.*"normal"'):
        embeddings(db, "nested", iris, layer="norml")


def test_the_client_and_the_command_embed(db, dsn, table, iris, nested):
    expected = nested.get_layer("base")(flowers(db, iris))
    frame = madgpu.connect(db.connection).embed("nested", iris).sort_values("id")
    np.testing.assert_allclose(frame.embedding.tolist(), expected, atol=1e-5)
    table("by_command", "(id int, embedding real[])")
    main(
        [
            "embed",
            "nested",
            iris,
            "--output",
            "by_command",
            "--keep",
            "id",
            "--append",
            "--dsn",
            dsn,
        ]
    )
    np.testing.assert_allclose(stored_embeddings(db, "by_command"), expected, atol=1e-5)


def test_a_pgvector_index_finds_neighbours_of_the_same_class(db, request):
    if not db.rows("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        request.getfixturevalue("nested")
        with pytest.raises(psycopg.Error, match="CREATE EXTENSION vector"):
            embeddings(db, "nested", request.getfixturevalue("iris"), type="vector")
        pytest.skip("needs a server with pgvector: run make pgvector")
    db.run("CREATE SCHEMA IF NOT EXISTS apart; CREATE EXTENSION IF NOT EXISTS vector SCHEMA apart")
    model, (_, unseen) = map(request.getfixturevalue, ("scan_model", "scans"))
    db.call("embed", model, unseen, "scan_vectors", None, {"type": "vector"})
    db.run("CREATE INDEX ON scan_vectors USING hnsw (embedding apart.vector_cosine_ops)")
    nearest = (
        "SELECT avg((digit = (SELECT b.digit FROM scan_vectors b WHERE b.id <> a.id"
        " ORDER BY b.embedding OPERATOR(apart.<=>) a.embedding LIMIT 1))::int) FROM scan_vectors a"
    )
    with db.connection.transaction():
        db.run("SET LOCAL enable_sort = off")
        assert "Index Scan" in " ".join(db.column(f"EXPLAIN {nearest}"))
        assert db.value(nearest) > 0.93
