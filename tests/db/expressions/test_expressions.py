"""predict_class and its kin give what predict gives, for every kind of model and of input."""

import json

import numpy as np
import psycopg
import pytest

from tests.helpers import paths
from tests.helpers.doc_examples import run_page
from tests.helpers.expressions import assert_as_predict, scorers
from tests.helpers.networks import dense, layer, sequential, to_file

CASES = paths.CASES
FLOWER = {"sl": 5.1, "sw": 3.5, "pl": 1.4, "pw": 0.2}


def call(db, function, model, row, *more):
    sql = f"SELECT madgpu.predict_{function}(%s, %s{', %s' * len(more)})"
    # As text, Greenplum 6 would round a real to six digits.
    return db.connection.execute(sql, [model, json.dumps(row), *more], binary=True).fetchone()[0]


@pytest.fixture
def tokens(table):
    return table(
        "scored_tokens",
        "AS SELECT i AS id, ARRAY[1 + mod(i, 7), mod(i, 9), mod(i, 2) * 3, 0] AS tokens,"
        " mod(i, 9) > 4 AS late FROM generate_series(1, 63) i",
    )


def test_the_default_network_with_every_form_of_input(db, iris, iris_model):
    forms = ["s", "to_json(s)", "to_json(s)::jsonb", "to_json(s)::text", "(SELECT t FROM (SELECT"]
    forms[-1] += " s.pw, s.pl::numeric(3, 1), s.sw, s.sl) t)"
    assert_as_predict(db, iris_model, iris, forms)
    vector = call(db, "vector", iris_model, FLOWER)
    assert call(db, "class", iris_model, FLOWER) == "setosa"
    assert call(db, "probability", iris_model, FLOWER, "virginica") == pytest.approx(vector[2])


@pytest.mark.parametrize(
    "settings",
    [
        "TimeZone = 'UTC'",
        "extra_float_digits = -9; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard;"
        " SET TimeZone = 'Asia/Kolkata'",
    ],
)
def test_autofit_on_every_type_with_nulls(db, messy_model, settings):
    with db.connection.transaction(force_rollback=True):
        db.run(f"SET {settings}")
        # to_json itself heeds extra_float_digits.
        inputs = ["s"] + ["to_json(s)"] * ("digits" not in settings)
        assert_as_predict(db, messy_model, "messy_test", inputs)


@pytest.mark.parametrize(
    "layers",
    [
        [
            layer("Reshape", target_shape=[2, 2, 1]),
            layer("Conv2D", filters=3, kernel_size=2, padding="same", activation="relu"),
            layer("BatchNormalization"),
            layer("Dropout", rate=0.5),
            layer("GlobalAveragePooling2D"),
        ],
        [layer("Embedding", input_dim=10, output_dim=4, mask_zero=True), layer("LSTM", units=4)],
    ],
    ids=["convolutional", "recurrent"],
)
def test_other_networks_run_on_the_light_runtime(db, tokens, layers):
    network = sequential([4], *layers, dense(1, "sigmoid"))
    db.fit("scored", tokens, "late", architecture=network, epochs=2)
    earlier = {each["pid"] for each in scorers(db)}
    assert_as_predict(db, "scored", tokens)
    assert call(db, "class", "scored", {"tokens": [1, 1, 0, 0]})
    assert {each["keras"] for each in scorers(db) if each["pid"] not in earlier} == {False}
    if layers[0]["class_name"] == "Embedding":
        assert call(db, "class", "scored", {"tokens": [1, 10, 0, 0]}) is None
        assert db.said("outside its embedding")


def test_a_network_that_onnx_cannot_take_runs_on_keras(db, tokens):
    network = sequential([4], dense(8, "relu", dtype="mixed_bfloat16"), dense(1, "sigmoid"))
    db.fit("scored", tokens, "late", architecture=network, epochs=1)
    earlier = {each["pid"] for each in scorers(db)}
    assert_as_predict(db, "scored", tokens, ["s"])
    assert call(db, "class", "scored", {"tokens": [1, 1, 0, 0]})
    assert [each["keras"] for each in scorers(db) if each["pid"] not in earlier] == [True]
    assert db.said("Keras scores this model") and db.said("ONNX cannot express this network")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="export_model writes a Keras"):
        db.value("SELECT madgpu.export_onnx('scored')")


def test_an_imported_model_takes_its_shapes_from_the_row(db, tokens):
    import keras

    model = keras.Sequential([keras.Input([2, 2]), keras.layers.Dense(3)])
    model.compile(loss="mse")
    db.call("import_model", "scored", to_file(model), "tokens", "y", options={"replace": True})
    assert_as_predict(db, "scored", tokens)
    expected = np.asarray(model(np.array([[[1.0, 2], [3, 4]]])))[0]
    found = call(db, "vector", "scored", {"tokens": [[1, 2], [3, 4]]})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert call(db, "vector", "scored", {"tokens": None}) is None
    with pytest.raises(psycopg.Error, match=r"the features \(tokens\) give 3 values"):
        call(db, "vector", "scored", {"tokens": [1, 2, 3]})
    with pytest.raises(psycopg.Error, match=r"predicts 6 numbers .* use predict_vector"):
        call(db, "value", "scored", {"tokens": [1, 2, 3, 4]})


@pytest.mark.parametrize("dump", sorted(CASES.glob("model_format_*.sql")), ids=lambda p: p.stem)
def test_a_model_of_every_released_format(db, dump):
    with db.connection.transaction(force_rollback=True):
        db.run(dump.read_text())
        db.run("SET LOCAL search_path = released, public")
        for given in ("p", "to_json(p)"):
            rows = db.rows(
                f"SELECT e.*, madgpu.predict_class('model', {given}) AS class,"
                f" madgpu.predict_vector('model', {given}) AS vector FROM probe p"
                " JOIN expected e USING (id)"
            )
            assert len(rows) == 30
            for row in rows:
                assert row["class"] == row["prediction"]
                assert row["vector"] == pytest.approx(row["probabilities"], abs=1e-5)


def test_several_labels(db, iris):
    db.fit("scored", iris, "species, pw", epochs=2)
    expected = db.predict("scored", iris, keep="id")[0]
    probabilities, width = expected["probabilities_species"], expected["prediction_pw"]
    assert call(db, "class", "scored", FLOWER) == expected["prediction_species"]
    assert call(db, "value", "scored", FLOWER) == pytest.approx(width, abs=1e-5)
    assert call(db, "vector", "scored", FLOWER) == pytest.approx([*probabilities, width], abs=1e-5)
    assert call(db, "vector", "scored", FLOWER, "pw") == pytest.approx([width], abs=1e-5)
    with pytest.raises(psycopg.Error, match='predicts numbers for "pw"; use predict_value'):
        call(db, "class", "scored", FLOWER, "pw")
    with pytest.raises(psycopg.Error, match='no label "specis"; did you mean "species"'):
        call(db, "class", "scored", FLOWER, "specis")


def test_two_labels_of_one_kind_need_a_name():
    from madgpu.db.expressions import outputs
    from madgpu.model.encoders.categories import Categories

    labels = [Categories("a", values=["x", "y"]), Categories("b", values=["y", "z"])]
    answers = outputs.split(labels, [[2], [2]], [0.75, 0.25, 0.125, 0.875])
    assert outputs.writer(labels, "class", None, "b")(answers) == "z"
    assert outputs.writer(labels, "probability", "z", None)(answers) == "0.875"
    for wanted, name in (("class", None), ("probability", "y")):
        with pytest.raises(Exception, match='has the labels "a", "b"; name one'):
            outputs.writer(labels, wanted, name, None)


def test_a_regressor_answers_in_its_labels_units_and_digits(db, table, iris):
    table("stamped", f"AS SELECT id, pl, 1.7e9::float8 + pw * 100 AS stamp FROM {iris}")
    db.fit("scored", "stamped", "stamp", epochs=3)
    expected = [row["prediction"] for row in db.predict("scored", "stamped", keep="id")]
    found = db.column("SELECT madgpu.predict_value('scored', s) FROM stamped s ORDER BY id")
    assert found == pytest.approx(expected, abs=1e-3, rel=0)


def test_categories_are_told_apart_as_in_predict(db, table):
    rows = (
        "SELECT i AS id, (ARRAY['ab', 'c'])[1 + mod(i, 2)]::{} AS word, (mod(i, 3) / 2.0)::{} AS"
        " half, (24 * mod(i, 4) || '{}')::interval AS span, mod(i, 5) > 2 AS y"
        " FROM generate_series(1, 60) i"
    )
    table("spelled", "AS " + rows.format("text", "numeric", " hours"))
    encode = {"half": "category", "span": "category"}
    db.fit("scored", "spelled", "y", epochs=1, encode=encode)
    assert_as_predict(db, "scored", "spelled")
    table("respelled", "AS " + rows.format("char(5)", "real", " hours"))
    db.run("UPDATE respelled SET span = justify_hours(span)")
    assert_as_predict(db, "scored", "respelled", ["s"])
    assert not db.said("unseen") and not db.said("never saw")


def test_an_unseen_category_is_said_once(db, table, iris):
    table("named_flowers", f"AS SELECT id, species, pw FROM {iris}")
    db.fit("scored", "named_flowers", "pw", epochs=1)
    table("other_flowers", f"AS SELECT id, upper(species) AS species FROM {iris}")
    db.notices.clear()
    assert db.value("SELECT count(madgpu.predict_value('scored', s)) FROM other_flowers s") == 150
    processes = len(db.call("device_map"))
    assert len(db.said('in column "species" that the model never saw')) == processes
    assert_as_predict(db, "scored", "other_flowers")
    with pytest.raises(psycopg.DataError, match=r'column "species" .* is 3, but .* takes a text'):
        call(db, "value", "scored", {"species": 3})


@pytest.mark.parametrize("value", [None, "NaN", "-Infinity", 1e39])
def test_a_missing_value_has_no_prediction(db, iris_model, value):
    assert call(db, "class", iris_model, {**FLOWER, "pl": value}) is None


def test_null_arguments_give_null(db, iris, iris_model):
    row = db.row(
        f"SELECT madgpu.predict_class('{iris_model}', NULL::{iris}) AS a,"
        f" madgpu.predict_class('{iris_model}', NULL) AS b, madgpu.predict_class(NULL, '{{}}') AS c"
    )
    assert row == dict.fromkeys("abc")
    assert call(db, "probability", iris_model, FLOWER, None) is None


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (
            """class({m}, '{{"sl": 1, "sw": 1, "PL": 1, "pw": 1}}')""",
            'no column "pl".* rename "PL"',
        ),
        ("""class({m}, '{{"sl": 1, "sw": "1", "pl": 1, "pw": 1}}')""", '"sw" .* is "1", .* number'),
        ("""class({m}, '{{"sl": [1, 2], "sw": 1, "pl": 1, "pw": 1}}')""", '"sl" .* one number'),
        ("""class({m}, '{{"sl": {{}}, "sw": 1, "pl": 1, "pw": 1}}')""", '"sl" .* a number'),
        ("class({m}, '[1, 2, 3, 4]')", r"a row or a JSON object, not \[1, 2"),
        ("class({m}, s.pl)", "a row or a JSON object"),
        ("class({m}, ROW(sl, sw, pl, pw))", 'no column "sl"'),
        ("class({m}, c)", 'no column "sl"'),
        ("probability({m}, s, 'setosaa')", "no class 'setosaa'; did you mean \"setosa\""),
        ("value({m}, s)", "predicts classes .* use predict_class"),
        ("class('flower_modl', s)", 'does not exist; did you mean "flower_model"'),
        ("class('flowers', s)", "is not a madgpu model"),
    ],
)
def test_an_error_names_its_cause(db, iris, iris_model, expression, message):
    call = "madgpu.predict_" + expression.format(m=f"'{iris_model}'")
    with pytest.raises(psycopg.Error, match=message) as caught:
        db.run(f"SELECT {call} FROM {iris} s, (SELECT 1 AS k) c")
    assert "Traceback" not in str(caught.value)
    assert db.value(f"SELECT count(madgpu.predict_class('{iris_model}', s)) FROM {iris} s") == 150


@pytest.mark.parametrize(
    ("column", "value"),
    [("wait", "soon"), ("day", "02/03/2024"), ("day", 5), ("tags", "a"), ("doc", "{}")],
)
def test_a_wrong_value_of_another_type_names_its_column(db, messy_model, column, value):
    row = db.value("SELECT to_json(s) FROM messy_test s WHERE id = 2001")
    with pytest.raises(psycopg.DataError, match=f'"{column}"'):
        call(db, "class", messy_model, {**row, column: value})


def test_a_changed_column_is_read_by_its_new_type(db, table, iris, iris_model):
    table("altered", f"AS SELECT * FROM {iris}")
    query = f"SELECT count(madgpu.predict_class('{iris_model}', s)) FROM altered s"
    assert db.value(query) == 150
    db.run("ALTER TABLE altered ALTER pl TYPE text")
    with pytest.raises(psycopg.Error, match='column "pl" is text, but the model takes numbers'):
        db.value(query)


def test_an_onnx_file_gives_what_predict_gives(db, iris, iris_model):
    from madgpu.worker.workloads.keras.onnx_runtime import onnxruntime

    data = db.value("SELECT madgpu.export_onnx(%s)", iris_model)
    session = onnxruntime.InferenceSession(data)
    rows = np.array(db.run(f"SELECT sl, sw, pl, pw FROM {iris} ORDER BY id").fetchall(), "float32")
    expected = [row["probabilities"] for row in db.predict(iris_model, iris)]
    np.testing.assert_allclose(session.run(None, {"input_1": rows})[0], expected, atol=1e-5)
    notes = json.loads(session.get_modelmeta().custom_metadata_map["madgpu.json"])
    assert notes["labels"][0]["classes"] == ["setosa", "versicolor", "virginica"]


def test_the_manuals_examples(dsn, db, tmp_path):
    try:
        printed = run_page(
            CASES.parents[1] / "docs" / "predictions.md", dsn, db.connection, tmp_path
        )
        assert "[('yes',)]" in printed and db.value("SELECT risk FROM signups") > 0.8
        assert db.state("churn") == db.state("churn_previous") != db.state("churn_candidate")
        sql = "SELECT count(*) FROM churn_risks JOIN churn_log USING (id) WHERE day IS NOT NULL AND"
        assert db.value(f"{sql} abs(risk - probabilities[2]) < 1e-5") == 2000
    finally:
        db.run(
            "DROP TABLE IF EXISTS subscribers, signups, churn, churn_candidate, churn_previous,"
            " churn_scores, churn_log CASCADE"
        )
