"""Calls give the same answers under settings that change how the server writes and reads values."""

import psycopg
import pytest

from tests.helpers.pictures import as_file, insert, shuffled_digits

SETTINGS = [
    "bytea_output = escape",
    "array_nulls = off",
    "standard_conforming_strings = off",
    "quote_all_identifiers = on",
    "transform_null_equals = on",
    "extra_float_digits = -5",
    "DateStyle = 'SQL, DMY'",
    "IntervalStyle = sql_standard",
]


@pytest.fixture(scope="module")
def varied(shared_db):
    db = shared_db
    db.run("CREATE TABLE varied_pictures (id int, png bytea)")
    insert(
        db, "varied_pictures", [(n, as_file(x)) for n, x in enumerate(shuffled_digits()[0][:90])]
    )
    db.run(
        "CREATE TABLE varied_rows AS SELECT id, png, id / 7::float8 AS x,"
        " (ARRAY['NULL', 'a\\b', NULL])[id % 3 + 1] AS word,"
        " ARRAY['a', NULL, (id % 2)::text] AS tags,"
        " decode(repeat('ff', id % 3), 'hex') AS code, id % 4 * interval '1 day' AS gap,"
        " (ARRAY['NULL', 'b\\c'])[id % 2 + 1] AS y FROM varied_pictures"
    )
    return "varied_rows"


def answers(db, source):
    model, encode = "varied_model", {"code": "category", "png": "image", "gap": "category"}
    encode["tags"] = "category"
    features = "png, x, word, tags, code, gap"
    db.fit(model, source, "y", features=features, epochs=1, encode=encode, nulls="impute")
    db.call("predict", model, source, "varied_output", "id, tags, code", {"replace": True})
    db.run(
        "DROP TABLE IF EXISTS varied_scores; CREATE TABLE varied_scores AS"
        f" SELECT id, madgpu.predict_vector('{model}', s) AS p FROM {source} s"
    )
    db.call(
        "import_model", "varied_copy", db.export(model), features, "y", options={"replace": True}
    )
    db.call("evaluate", "varied_copy", source)
    db.run("RESET ALL")
    return (
        db.rows("SELECT * FROM varied_output JOIN varied_scores USING (id) ORDER BY id"),
        db.call("features", model),
    )


def test_no_setting_changes_an_answer(connect, varied):
    db = connect()
    expected = answers(db, varied)
    db.run("; ".join(f"SET {each}" for each in SETTINGS))
    rows, features = answers(db, varied)
    assert (rows, features) == expected and not db.said("never saw")
    for row in rows:
        assert row["p"] == pytest.approx(row["probabilities"], abs=1e-4) and None in row["tags"]


def test_classes_do_not_depend_on_a_segments_time_zone(connect, table):
    """A segment's process that starts under a SET keeps that value after the RESET."""
    label = "timestamptz '2020-01-02 03:00Z' + i % 2 * interval '1 day'"
    table("zoned", f"AS SELECT (i % 2)::real AS x, {label} AS y FROM generate_series(1, 200) i")
    db = connect()
    db.run("SET TimeZone = 'Asia/Tokyo'")
    db.run("SELECT count(*) FROM zoned a JOIN zoned b USING (y) GROUP BY a.y")
    db.run("RESET TimeZone")
    db.fit("zoned_model", "zoned", "y", task="classification", epochs=1)
    db.run("SET TimeZone = 'America/Lima'")
    db.fit("zoned_model", "zoned", "y", warm_start=True, epochs=1)
    classes = db.value("SELECT classes FROM madgpu.models WHERE model ~ 'zoned_model'")
    assert classes == ["2020-01-02 03:00:00+00", "2020-01-03 03:00:00+00"]


@pytest.mark.parametrize("key", ["unused", "sl"])
@pytest.mark.parametrize("depth", [600, 5000])
def test_deep_json_gets_a_class_or_a_clear_refusal(db, iris_model, key, depth):
    values = {"sl": 5, "sw": 3, "pl": 1, "pw": 0.2, key: "[" * depth + "]" * depth}
    row = "{" + ", ".join(f'"{name}": {value}' for name, value in values.items()) + "}"
    try:
        assert db.value("SELECT madgpu.predict_class(%s, %s)", iris_model, row) == "setosa"
    except psycopg.Error as error:
        assert error.sqlstate == "54000" and "nested too deeply" in str(error)


def test_an_append_optimized_table_is_updated_from_json(greenplum, table, iris, iris_model):
    """Greenplum 6 cannot pass such a table's whole row in an UPDATE or a DELETE."""
    db, rows = greenplum, f"SELECT *, NULL::float8 AS risk FROM {iris}"
    table("appended", f"WITH (appendonly = true) AS {rows} DISTRIBUTED BY (id)")
    row = "json_build_object('sl', sl, 'sw', sw, 'pl', pl, 'pw', pw)"
    db.run(
        f"UPDATE appended SET risk = madgpu.predict_probability('{iris_model}', {row}, 'setosa')"
    )
    whole = f"madgpu.predict_probability('{iris_model}', a, 'setosa')"
    assert db.value(f"SELECT max(abs(risk - {whole})) FROM appended a") < 1e-6
    assert (
        db.run(
            f"DELETE FROM appended WHERE madgpu.predict_class('{iris_model}', {row}) > ''"
        ).rowcount
        == 150
    )
