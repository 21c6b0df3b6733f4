"""An imported network takes token ids, and other arrays, of varying length."""

import json

import keras
import numpy as np
import onnxruntime
import psycopg
import pytest
from keras import layers

import madgpu
from tests.helpers.database import Database
from tests.helpers.expressions import assert_as_predict
from tests.helpers.networks import from_file, to_file

ROWS = "token_rows"
STILL = {"warm_start": True, "epochs": 1, "compile_params": "optimizer=SGD(0), loss='mse'"}


@pytest.fixture(scope="module", autouse=True)
def token_rows(dsn):
    """The arrays in `ids` have 2 to 6 elements, and those in `others` 1 to 3."""
    with Database(dsn) as db:
        db.run(
            f"CREATE TABLE {ROWS} AS SELECT i AS id,"
            " (ARRAY[i, 21 - i, 7, i + 9, 30, 2 * i])[1:2 + i % 5] AS ids,"
            " (ARRAY[1, 1, 1, 1, 1, 1])[1:2 + i % 5] AS attended,"
            " (ARRAY[i, 3, 4]::int8[])[1:1 + i % 3] AS others,"
            " (ARRAY[[i, 0], [0, 0], [0.5, i]]::real[])[1:1 + i % 3] AS track,"
            " ARRAY[i, 1]::real[] AS pair, (i / 10.0)::real AS y FROM generate_series(1, 20) i"
        )
        yield
        db.run(f"DROP TABLE {ROWS}")


def column(db, name, steps=None, padding=0.0):
    values = db.column(f"SELECT {name} FROM {ROWS} ORDER BY id")
    return keras.utils.pad_sequences(values, steps, "float32", padding="post", value=padding)


def store(db, model, features, **options):
    options = {"replace": True, **options}
    db.call("import_model", "token_model", to_file(model), features, "y", None, options)
    return "token_model"


def predicted(db, model, source=ROWS):
    db.predict(model, source, keep="id")
    # Greenplum 6 would print a real with only six digits.
    return np.array(
        db.run("SELECT prediction::float8 FROM predicted ORDER BY id").fetchall(), float
    )


def averaging(steps, mask_zero=True):
    stack = [layers.Embedding(50, 4, mask_zero=mask_zero), layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((steps,), dtype="int32"), *stack, layers.Dense(1)])


def assert_as_keras(db, name, expected):
    """By predict, expressions and evaluate, and again after a warm start that changes nothing."""
    loss = np.mean((np.asarray(expected) - np.arange(1, 21)[:, None] / 10) ** 2)
    np.testing.assert_allclose(predicted(db, name), expected, atol=1e-5)
    assert_as_predict(db, name, ROWS)
    assert db.evaluate(name, ROWS)["loss"] == pytest.approx(loss, rel=1e-4)
    assert db.fit(name, ROWS, "y", **STILL)["loss"] == pytest.approx(loss, rel=1e-4)
    np.testing.assert_allclose(predicted(db, name), expected, atol=1e-5)


def test_the_client_embeds_token_ids(db):
    stack = [layers.Embedding(50, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *stack])
    client = madgpu.connect(db.connection, progress=False)
    client.import_model("token_model", model, "ids", "y", replace=True)
    found = client.embed("token_model", ROWS, keep="id").sort_values("id").embedding.tolist()
    assert len(found) == 20
    np.testing.assert_allclose(found, model(column(db, "ids", 8)), atol=1e-6)
    few = client.predict("token_model", {"ids": [[1, 20, 7], [5, 16]]}).prediction.tolist()
    np.testing.assert_allclose(few, [found[0], found[4]], atol=1e-6)


@pytest.mark.parametrize("steps", [8, None])
def test_token_ids_are_padded_by_every_route(db, steps):
    model = averaging(steps)
    assert_as_keras(db, store(db, model, "ids"), model(column(db, "ids", steps)))
    assert not db.said("padded")
    # The manual has this option for sequences, so a warm start may name it.
    assert db.fit("token_model", ROWS, "y", encode={"ids": "sequence"}, **STILL)["epochs"] == 2


@pytest.mark.long
def test_several_inputs_each_have_their_own_length(db):
    inputs = [keras.Input((None,), name="ids"), keras.Input((5,), name="others")]
    inputs.append(keras.Input((2,), name="pair"))
    table = layers.Embedding(50, 3, mask_zero=True)
    inner = keras.Sequential([keras.Input((5,)), layers.Embedding(50, 2), layers.Flatten()])
    parts = [layers.GRU(2)(table(inputs[0])), inner(inputs[1]), inputs[2]]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts)))
    expected = model([column(db, "ids"), column(db, "others", 5), column(db, "pair")])
    assert_as_keras(db, store(db, model, "pair, others, ids"), expected)
    assert db.said('column "others" are padded to 5 steps')
    assert not db.said('column "ids" are padded')


def test_a_new_model_that_takes_the_network_pads_too(db):
    model = averaging(8)
    still = {"compile_params": "optimizer=SGD(0)", "epochs": 1}
    db.fit("token_tuned", ROWS, "y", initial_weights=store(db, model, "ids"), **still)
    np.testing.assert_allclose(predicted(db, "token_tuned"), model(column(db, "ids", 8)), atol=1e-5)


def test_an_open_length_without_a_mask_is_padded_only_on_request(db, table):
    model = averaging(None, mask_zero=False)
    with pytest.raises(psycopg.DataError, match="differ in length"):
        predicted(db, store(db, model, "ids"))
    name = store(db, model, "ids", encode={"ids": "sequence"})
    np.testing.assert_allclose(predicted(db, name), model(column(db, "ids")), atol=1e-5)
    assert db.said("padded to 6 steps, which may change")
    db.notices.clear()
    store(db, model, "ids")
    table("even_tokens", f"AS SELECT * FROM {ROWS} WHERE id % 5 = 1")
    unpadded = model(column(db, "ids")[::5, :3])
    np.testing.assert_allclose(predicted(db, name, "even_tokens"), unpadded, atol=1e-5)
    assert_as_predict(db, name, "even_tokens")
    assert not db.said("padded")


def test_long_empty_and_missing_arrays(db, table):
    arrays = "(1, ARRAY[1, 2, 3, 4]), (2, '{}'), (3, NULL), (4, '{1,NULL}'), (5, '{50}')"
    table("odd_tokens", f"AS SELECT * FROM (VALUES {arrays}) AS t(id, ids)")
    model = averaging(3, mask_zero=False)
    found = predicted(db, store(db, model, "ids"), "odd_tokens")
    np.testing.assert_allclose(found[:2], model(np.array([[2, 3, 4], [0, 0, 0]])), atol=1e-5)
    assert np.isnan(found[2:]).all() and db.said("its first steps are left out")
    assert_as_predict(db, "token_model", "odd_tokens")


def test_an_expression_takes_more_ids_than_any_row_before(db):
    model = averaging(None)
    name = store(db, model, "ids")
    for ids in ([1, 2], [*range(1, 41)], [3]):
        found = db.value(
            "SELECT madgpu.predict_value(%s, %s::json)", name, json.dumps({"ids": ids})
        )
        assert found == pytest.approx(float(model(np.array([ids]))[0, 0]), abs=1e-5)


def part_ids():
    values = keras.Input((4,))
    looked_up = layers.Flatten()(layers.Embedding(50, 2)(values[:, :1]))
    return keras.Model(values, layers.Dense(1)(layers.Concatenate()([looked_up, values[:, 1:]])))


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (lambda: keras.Sequential([keras.Input((4,), dtype="int32"), layers.Dense(1)]), {}),
        (part_ids, {}),
        (lambda: averaging(4), {"encode": {"ids": "number"}}),
    ],
    ids=["plain", "partly ids", "ids as numbers"],
)
def test_other_arrays_of_a_wrong_length_are_refused(db, table, network, options):
    name = store(db, network(), "ids", **options)
    table("short_tokens", f"AS SELECT * FROM {ROWS} WHERE id % 5 = 1")
    for source in (ROWS, "short_tokens"):
        with pytest.raises(psycopg.Error, match=r"shape|values a row"):
            db.predict(name, source)
        with pytest.raises(psycopg.Error, match=r"values a row|4 numbers"):
            db.run(f"SELECT madgpu.predict_value('{name}', s) FROM {source} s")


def test_encode_pads_an_attention_mask_and_masked_steps(db):
    ids, attended = keras.Input((8,), name="ids"), keras.Input((8,), name="attended")
    track = keras.Input((3, 2), name="track")
    summed = layers.Dot(axes=1)([attended, layers.Embedding(50, 2)(ids)])
    mean = layers.GlobalAveragePooling1D()(layers.Masking(-9.0)(track))
    model = keras.Model([ids, attended, track], layers.Dense(1)(summed + mean))
    kinds = {"attended": "sequence", "track": "sequence"}
    name = store(db, model, "ids, attended, track", encode=kinds)
    inputs = [column(db, "ids", 8), column(db, "attended", 8), column(db, "track", 3, -9)]
    np.testing.assert_allclose(from_file(db.export(name))(inputs), model(inputs), atol=1e-5)
    assert_as_keras(db, name, model(inputs))


def test_encode_with_an_open_length_survives_an_export(db):
    stack = [layers.Masking(), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((None, 2)), *stack])
    name = store(db, model, "track", encode={"track": "sequence"}, scale=2)
    assert db.features(name)["track"]["encoding"] == "sequence"
    steps = db.column(f"SELECT track FROM {ROWS} ORDER BY id")
    # A real step of zeros is not masked, so it counts in the mean.
    expected = model.layers[-1](np.array([np.mean(each, axis=0) / 2 for each in steps]))
    np.testing.assert_allclose(predicted(db, name), expected, atol=1e-5)
    db.call("import_model", name, db.export(name), "track", "y", None, {"replace": True})
    assert_as_keras(db, name, expected)


def test_an_exported_file_takes_any_number_of_ids(db):
    model, ids = averaging(None), column(db, "ids")
    exported = from_file(db.export(store(db, model, "ids")))
    assert exported.input_shape == (None, None)
    np.testing.assert_allclose(exported(ids), model(ids), atol=1e-6)
    graph = onnxruntime.InferenceSession(db.value("SELECT madgpu.export_onnx('token_model')"))
    np.testing.assert_allclose(graph.run(None, {"input_1": ids})[0], model(ids), atol=1e-6)


@pytest.mark.parametrize(
    ("features", "kinds", "message"),
    [
        ("ids", {"idz": "sequence"}, 'no feature; did you mean "ids"'),
        ("ids", {"ids": "text"}, 'one of "number", "image", "sequence"'),
        ("ids", {"ids": "number"}, "takes any number of ids"),
        ("ids", {"ids": "image"}, "no input of its own"),
        ("ids, others", {"ids": "sequence"}, "cannot be a sequence"),
    ],
)
def test_an_encoding_that_an_import_cannot_have_is_refused(db, features, kinds, message):
    with pytest.raises(psycopg.Error, match=message):
        store(db, averaging(None), features, encode=kinds)
