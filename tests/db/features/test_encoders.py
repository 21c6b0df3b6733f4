"""Columns of every type, in training, prediction and export."""

import io
import json
import zipfile

import numpy as np
import psycopg
import pytest

from tests.helpers.messy import COLUMNS, hashed, keras_answers
from tests.helpers.networks import dense, layer, sequential
from tests.helpers.onnx_files import answers, assert_file_as_predict

KINDS = {
    **dict.fromkeys(["price", "wait"], "number"),
    **dict.fromkeys(["store_id", "token", "address", "network", "device", "tags"], "category"),
    **dict.fromkeys(["day", "clock", "zoned_clock", "moment", "instant"], "time"),
    "customer": "id",
    "doc": "keys",
}


def probabilities(db, model, source, **options):
    return np.array([row["probabilities"] for row in db.predict(model, source, "id", **options)])


def noted(db, model):
    notes = json.loads(zipfile.ZipFile(io.BytesIO(db.export(model))).read("madgpu.json"))
    return {each["name"]: each for each in notes["features"]}


def test_autofit_learns_from_every_type_with_nulls_in_each(db, messy_model):
    used = {name: row["encoding"] for name, row in db.features(messy_model).items()}
    assert used == {
        **dict.fromkeys(COLUMNS, "number"),
        **KINDS,
        "city": "category",
        "id": "left out",
    }
    assert db.evaluate(messy_model, "messy_test")["metrics"]["accuracy"] > 0.95
    assert db.value("SELECT features FROM madgpu.models WHERE model ~ 'messy_model'") == list(
        COLUMNS
    )


def test_the_exported_file_with_the_manuals_encoding_gives_predicts_answers(
    db, messy_model, tmp_path
):
    expected = probabilities(db, messy_model, "messy_test")
    found = keras_answers(db, messy_model, "messy_test", tmp_path)
    assert found[:, 0] == pytest.approx(expected[:, 1], abs=1e-5)
    db.call(
        "import_model",
        "again",
        db.export(messy_model),
        ", ".join(COLUMNS),
        "y",
        None,
        {"replace": True},
    )
    assert probabilities(db, "again", "messy_test") == pytest.approx(expected, abs=1e-6)


def test_an_onnx_file_of_columns_does_too(db, messy_model):
    session = assert_file_as_predict(db, messy_model, "messy_test")
    assert {each.name.partition(".")[0] for each in session.get_inputs()} == set(COLUMNS)
    assert db.said("an input for each JSON key") and not db.said("encoded")
    # A timestamptz means the same in whichever zone it is written.
    found = []
    for zone in ("UTC", "Asia/Kathmandu"):
        with db.connection.transaction(force_rollback=True):
            db.run(f"SET LOCAL TimeZone = '{zone}'")
            found.append(answers(db, session, "messy_test")["probabilities"])
    np.testing.assert_array_equal(*found)


def test_a_regressors_file_does_too(db, messy_model, tmp_path):
    db.autofit("amounts", "messy", "single", features="skewed, day, point3", max_seconds=0.01)
    expected = [row["prediction"] for row in db.predict("amounts", "messy_test", "id")]
    assert keras_answers(db, "amounts", "messy_test", tmp_path)[:, 0] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("scale", ["standard", "robust"])
def test_fit_takes_the_same_columns_when_it_is_told_how(db, messy_model, tmp_path, scale):
    options = {"encode": KINDS, "nulls": "impute", "scale": scale, "validation_split": 0.1}
    assert db.fit("told", "messy", "y", epochs=6, **options)["val_metrics"]["accuracy"] > 0.75
    expected = probabilities(db, "told", "messy_test")
    assert keras_answers(db, "told", "messy_test", tmp_path)[:, 0] == pytest.approx(
        expected[:, 1], abs=1e-4
    )
    assert db.fit("told", "messy", "y", epochs=1, warm_start=True, **options)["epochs"] == 7


def test_tune_takes_them_too(db, messy_model):
    options = {"encode": {"day": "time", "customer": "id"}, "nulls": "impute", "weight": "store_id"}
    trials = db.tune(
        "searched",
        "messy",
        "y",
        {"learning_rate": [0.001, 0.01]},
        features="day, customer, skewed",
        epochs=2,
        **options,
    )
    assert [each["state"] for each in trials] == ["complete"] * 2
    assert probabilities(db, "searched", "messy_test").shape == (400, 2)


def test_the_connections_settings_change_no_answer(db, connect, messy_model):
    expected, other = probabilities(db, messy_model, "messy_test"), connect()
    other.run("SET TimeZone = 'Pacific/Chatham'; SET DateStyle = 'SQL, DMY'")
    other.run("SET IntervalStyle = 'iso_8601'; SET standard_conforming_strings = off")
    assert probabilities(other, messy_model, "messy_test") == pytest.approx(expected, abs=1e-6)


def test_a_refusal_names_every_column_and_its_remedy(db, messy_model):
    with pytest.raises(psycopg.Error, match="autofit") as refusal:
        db.fit("refused", "messy", "y")
    types, _, nulls = str(refusal.value).partition("Also")
    encode = json.loads(types[types.index('{"encode"') : types.index("}}") + 2])["encode"]
    assert encode == {k: v for k, v in KINDS.items() if k not in ("store_id", "customer")}
    assert all(f'"{name}"' in nulls for name in COLUMNS if name != "doc")
    with pytest.raises(psycopg.Error, match=r"impute.*autofit") as refusal:
        db.fit("refused", "messy", "y", features="small, city, flag, id")
    assert all(f'"{name}"' in str(refusal.value) for name in ("small", "city", "flag"))


def test_all_columns_with_too_many_categories_are_named(db, table):
    table(
        "many",
        "AS SELECT 'a' || i AS a, 'b' || i AS b, 'c'::text AS c, i > 9 AS y"
        " FROM generate_series(1, 40000) i",
    )
    with pytest.raises(
        psycopg.errors.ProgramLimitExceeded, match=r'"a", "b" has more.*"id".*autofit'
    ):
        db.fit("refused", "many", "y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encode": {"city": "time"}}, 'cannot be encoded as "time"; use "category"'),
        ({"encode": {"tags": "id"}}, 'cannot be encoded as "id"'),
        ({"encode": {"citty": "id"}}, 'did you mean "city"'),
        ({"encode": {"city": "one-hot"}}, "must be one of"),
        ({"encode": {"y": "category"}}, "no feature"),
        ({"exclude": ["citty"]}, 'did you mean "city"'),
        ({"exclude": ["city"], "features": "city, small"}, "is excluded"),
        ({"weight": "small", "features": "city, small"}, "is the weight"),
        ({"weight": "y"}, "cannot be a feature or the label"),
        ({"weight": "city"}, "single numbers"),
        ({"validation_split": 0}, "best epoch"),
    ],
)
def test_a_bad_option_is_explained(db, messy_model, options, message):
    with pytest.raises(psycopg.Error, match=message):
        db.autofit("refused", "messy", "y", **options)


@pytest.fixture
def gaps(table):
    """x is 1 to 101 and has gaps; z has none."""
    return table(
        "gaps",
        "AS SELECT i AS id, CASE WHEN i <= 101 THEN i END::float8 AS x, i % 3 AS z,"
        " 'c' || i % 2 AS c, i > 101 AS y FROM generate_series(1, 130) i",
    )


def test_a_missing_value_is_the_median_and_a_flag_where_training_had_one(db, table, gaps):
    db.fit("imputing", gaps, "y", nulls="impute", epochs=40)
    rows = (
        "(1, NULL::real, 1, 'c1'), (2, 'NaN', 1, 'c1'), (3, '-Infinity', 1, 'c1'), (4, 51, 1, "
        "'c1'), (5, 51, NULL, 'c1'), (6, 51, 1, NULL), (7, 51, 1, 'new')"
    )
    table("asked", f"AS SELECT id, x::float8, z, c FROM (VALUES {rows}) AS t(id, x, z, c)")
    found = probabilities(db, "imputing", "asked")[:, 1]
    assert found[0] > 0.9 > 0.1 > found[3]
    assert found == pytest.approx(found[[0, 0, 0, 3, 3, 6, 6]], abs=1e-6)
    assert [row["id"] for row in db.predict("imputing", "asked", "id", nulls="skip")] == [4, 7]
    with pytest.raises(psycopg.Error, match="in the row with"):
        db.predict("imputing", "asked", nulls="error")


def test_a_model_without_stand_ins_says_so(db, iris, iris_model):
    with pytest.raises(psycopg.Error, match="no stand-ins"):
        db.predict(iris_model, iris, nulls="impute")


@pytest.mark.parametrize("inputs", [2, 3])
def test_an_architecture_gets_flags_if_it_has_room(db, gaps, inputs):
    network = sequential([inputs], dense(1, "sigmoid"))
    db.fit("own", gaps, "y", features="x, z", architecture=network, nulls="impute", epochs=1)
    assert ("flag" in db.features("own")["x"]["detail"]) == (inputs == 3)
    assert bool(db.said("no inputs for flags")) == (inputs == 2)
    assert len(probabilities(db, "own", gaps)) == 130


def test_statistics_come_from_the_training_rows_of_all_workers(parallel):
    db = parallel
    db.run(
        "CREATE TEMP TABLE split AS SELECT i AS id, (i * i)::float8 AS x, 'c' || i AS c,"
        " i % 2 = 0 AS y"
        " FROM generate_series(1, 401) i"
    )
    options = {"encode": {"c": "category"}, "scale": "robust", "validation_split": 0.5}
    fitted = db.fit("halved", "split", "y", epochs=1, **options, **db.several())
    features = noted(db, "halved")
    trained = np.array([int(each[1:]) for each in features["c"]["categories"]]) ** 2
    assert len(trained) == fitted["rows"] == 201
    # Merged from each shard's quantiles, it is within a few rows of the exact one.
    assert features["x"]["median"][0] in trained
    assert (trained < features["x"]["median"][0]).mean() == pytest.approx(0.5, abs=0.02)
    db.run("DROP TABLE split")


def test_an_outlier_does_not_flatten_a_robust_column(db, table):
    table(
        "spiked",
        "AS SELECT i AS id, CASE i WHEN 7 THEN 1e30 ELSE sin(i) END AS x, sin(i) > 0 AS y"
        " FROM generate_series(1, 500) i",
    )
    assert db.fit("robust", "spiked", "y", scale="robust")["metrics"]["accuracy"] > 0.95


@pytest.mark.parametrize("own_network", [False, True])
def test_ids_get_an_embedding_and_unseen_ones_its_bucket(db, table, own_network):
    rows = (
        "SELECT i AS id, (i % 200)::int8 * 10000000019 AS who, hashtext((i % 200)::text) > 0 AS y"
    )
    table("visits", f"AS {rows} FROM generate_series(1, 2000) i UNION ALL SELECT 0, 5, true")
    embedding = layer("Embedding", input_dim=201, output_dim=4)
    network = (
        sequential([1], embedding, layer("Flatten"), dense(1, "sigmoid")) if own_network else None
    )
    assert (
        db.fit("ids", "visits", "y", encode={"who": "id"}, architecture=network)["metrics"][
            "accuracy"
        ]
        > 0.98
    )
    table("strangers", "AS SELECT i AS id, i::int8 AS who FROM generate_series(5, 7) i")
    assert np.ptp(probabilities(db, "ids", "strangers"), axis=0).max() < 1e-6
    assert db.said("3 rows of") and "200 values" in db.features("ids")["who"]["detail"]


@pytest.mark.parametrize("label", ["y", "y > 0"])
def test_rows_count_by_their_weights_in_any_unit(db, table, label):
    # Each x has two rows that disagree, and the first has all the weight.
    rows = (
        f"SELECT id, x, w, {label} AS y FROM (SELECT i AS id, sin(i / 2) AS x, sin(i / 2) * (1 -"
        " i % 2 * 2) AS y, 1e6 * (1 - i % 2) AS w FROM generate_series(0, 599) i) AS t"
    )
    table("weighted", f"AS {rows}")
    table("heavy", "AS SELECT * FROM weighted WHERE w > 0")
    fitted = db.fit("heeding", "weighted", "y", weight="w", validation="weighted", epochs=15)
    assert db.features("heeding")["w"]["encoding"] == "left out"
    loss = db.evaluate("heeding", "heavy")["loss"]
    assert loss < 0.1 and db.evaluate("heeding", "weighted")["loss"] > 0.6
    assert fitted["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert db.evaluate("heeding", "weighted", weight="w")["loss"] == pytest.approx(loss, rel=1e-4)
    assert db.fit("heeding", "weighted", "y", epochs=1, warm_start=True)["loss"] < 0.1


@pytest.mark.parametrize(
    ("weight", "message"),
    [("i - 2", "is -1 in"), ("0", "above 0 in no row"), ("NULLIF(i, 3)", '"w".* is NULL')],
)
def test_bad_weights_are_refused(db, table, weight, message):
    table("weighted", f"AS SELECT i AS x, {weight} AS w, i > 4 AS y FROM generate_series(1, 9) i")
    with pytest.raises(psycopg.Error, match=message):
        db.fit("refused", "weighted", "y", weight="w")


def test_json_that_is_no_object_or_has_other_types_counts_as_missing(db, table):
    table(
        "docs",
        hashed(
            "AS SELECT i AS id, json_build_object('n', r(1)) AS doc, r(1) > 500 AS y"
            " FROM generate_series(1, 200) i"
        ),
    )
    db.fit("keyed", "docs", "y", encode={"doc": "keys"}, epochs=2)
    values = [
        "NULL",
        "'[1]'",
        "'7'",
        "'{}'",
        """'{"n": "many"}'""",
        """'{"n": 1e999}'""",
        """'{"n": 900}'""",
        """'{"n": "900"}'""",
    ]
    rows = ", ".join(f"({n}, {value}::jsonb)" for n, value in enumerate(values))
    table("asked", f"AS SELECT * FROM (VALUES {rows}) AS t(id, doc)")
    found = probabilities(db, "keyed", "asked")[:, 1]
    assert found == pytest.approx(found[[0] * 6 + [6] * 2], abs=1e-6) and found[6] > found[0] + 0.01


def test_times_at_the_ends_of_their_range_have_answers(db, table):
    table(
        "days",
        "AS SELECT i AS id, date '2020-01-01' + i AS day, i % 7 = 0 AS y FROM generate_series(1,"
        " 300) i",
    )
    db.fit("weekly", "days", "y", encode={"day": "time"}, nulls="impute", epochs=15, strategy="hop")
    days = "'infinity', NULL, '4000-01-01 BC', '5000000-01-01', '2031-01-01', '2031-01-02'"
    table(
        "asked",
        f"AS SELECT id, day FROM unnest(ARRAY[{days}]::date[]) WITH ORDINALITY AS t(day, id)",
    )
    found = probabilities(db, "weekly", "asked")[:, 1]
    # The last two are a Wednesday, like the label's days, and a Thursday.
    assert (
        found[0] == pytest.approx(found[1])
        and np.isfinite(found).all()
        and found[4] > 0.5 > found[5]
    )
    table("clocks", "AS SELECT time '12:00' AS day")
    with pytest.raises(psycopg.Error, match="takes a date or a timestamp"):
        db.predict("weekly", "clocks")


def test_pgvectors_vectors_are_arrays_of_numbers(db, table, tmp_path):
    if not db.rows("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("needs a server with pgvector: run make pgvector")
    db.run("CREATE SCHEMA IF NOT EXISTS apart; CREATE EXTENSION IF NOT EXISTS vector SCHEMA apart")
    rows = (
        "SELECT i AS id, CASE WHEN i % 9 > 0 THEN ARRAY[sin(i), cos(i), 1]::apart.vector(3) END"
        " AS v, sin(i) > 0 OR i % 9 = 0 AS y"
    )
    table("embedded", f"AS {rows} FROM generate_series(1, 400) i")
    assert db.autofit("vectors", "embedded", "y")["val_metrics"]["accuracy"] > 0.95
    table("as_arrays", "AS SELECT id, v::real[] FROM embedded")
    expected = probabilities(db, "vectors", "embedded")
    assert probabilities(db, "vectors", "as_arrays") == pytest.approx(expected, abs=1e-6)
    assert keras_answers(db, "vectors", "as_arrays", tmp_path)[:, 0] == pytest.approx(
        expected[:, 1], abs=1e-5
    )
    assert db.fit("vectors", "embedded", "y", nulls="skip", epochs=1)["rows"] == 356
