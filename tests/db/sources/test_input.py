"""Ordinary tables work, and bad ones are refused with a reason and nothing left behind."""

import psycopg
import pytest

from tests.helpers.networks import dense, layer, sequential


def test_every_ordinary_type(db, table):
    table("mood", "AS ENUM ('sad', 'ok', 'glad')", "TYPE")
    table("score", "AS numeric CHECK (VALUE >= 0)", "DOMAIN")
    table("pair", "AS integer[]", "DOMAIN")
    table(
        "zoo",
        "(n serial, gone int, a int2, b int4, c int8, d real, e float8, f numeric(8, 2), g bool,"
        " h score, i varchar(5), j char(3), k mood, l pair, m numeric[], o bool[], p real[],"
        " y mood)",
        "TEMPORARY TABLE",
    )
    db.run("ALTER TABLE zoo DROP gone")
    db.run(
        "INSERT INTO zoo (a, b, c, d, e, f, g, h, i, j, k, l, m, o, p, y)"
        " SELECT i, i, i, i, i * 1e-60, i, i > 9, i, mod(i, 2), mod(i, 3), 'ok'::mood,"
        " '[5:6]={1,2}'::int[],"
        " ARRAY[[i, 1], [2, 3]], ARRAY[i > 3], ARRAY[i],"
        " (ARRAY['sad', 'ok', 'glad'])[1 + i / 34]::mood"
        " FROM generate_series(0, 99) i"
    )
    result = db.fit("pg_temp.zoo_model", "zoo", "y", epochs=30)
    assert result["rows"] == 100 and result["metrics"]["accuracy"] > 0.8
    model = db.row("SELECT * FROM madgpu.models WHERE model LIKE '%.zoo_model'")
    assert model["features"] == list("abcdefghijklmop")
    assert model["classes"] == ["sad", "ok", "glad"]
    db.predict("zoo_model", "zoo")
    assert db.value("SELECT avg((prediction = y)::int) FROM predicted") > 0.8
    db.run("DROP TABLE predicted, zoo_model")


@pytest.mark.parametrize(
    ("label", "loss", "type_name", "classes"),
    [
        ("i > 20", None, "boolean", ["false", "true"]),
        ("(i / 14 * 5)::int8", None, "bigint", ["0", "5", "10"]),
        ("date '2020-01-01' + i / 21", None, "date", ["2020-01-01", "2020-01-02"]),
        (
            "CASE WHEN i > 20 THEN round(1, mod(i, 3)) ELSE 0.5 END",
            "binary_crossentropy",
            "numeric",
            ["0.5", "1"],
        ),
        ("(i / 21 * 0.1)::real", "categorical_crossentropy", "real", ["0", "0.1"]),
        ("i", "mse", "integer", None),
        ("i::numeric", None, "numeric", None),
        ("ARRAY[i, -i]::float8[]", None, "double precision[]", None),
    ],
)
def test_the_prediction_has_the_labels_type(db, table, label, loss, type_name, classes):
    table("typed", f"AS SELECT i::real AS x, {label} AS y FROM generate_series(1, 40) i")
    rate = "optimizer=Adam(lr=0.03)" + (f", loss='{loss}'" if loss else "")
    db.fit("typed_model", "typed", "y", compile_params=rate, epochs=25, hidden_units=[16])
    assert db.value("SELECT classes FROM madgpu.models WHERE model ~ 'typed_model'") == classes
    rows = db.predict("typed_model", "typed", keep="x, y", order="x DESC")
    assert db.value("SELECT pg_typeof(prediction)::text FROM predicted LIMIT 1") == type_name
    last = rows[0]
    assert last["prediction"] == (last["y"] if classes else pytest.approx(last["y"], abs=5))


def test_awkward_names_stay_names(db, table):
    table('"Odd; Schema"', "", "SCHEMA")
    source = '"Odd; Schema"."Таблица $$ ""x"".y"'
    labels = ["it's", 'a "b", c\\d', "$$; DROP TABLE t; --", "猫", "", "NULL", "(%s)"]
    table(source, """("Size, cm" real, "it's ""X"" $1" text, "Класс; y" text)""")
    with db.connection.cursor().copy(f"COPY {source} FROM STDIN") as copy:
        for row in range(140):
            copy.write_row([row % 7, labels[row % 7], labels[row % 7]])
    model, output = '"Odd; Schema"."M $$;"', '"Odd; Schema"."O\'ut"'
    features = '"Size, cm", "it\'s ""X"" $1"'
    db.fit(model, source, "Класс; y", features=features, epochs=30)
    db.call("predict", model, source, output)
    pairs = db.run(f'SELECT DISTINCT "Класс; y", prediction FROM {output}').fetchall()
    assert sorted(pairs) == sorted(zip(labels, labels))


def test_kept_columns_come_through_unchanged(db, table, iris, iris_model):
    extras = (
        "id / 7.0::float8 AS third, NULL::int AS nothing, now() + id * interval '1 us' AS at,"
        " ARRAY['a,b', NULL, ''] AS list, decode('00ff', 'hex') AS raw, ''::text AS empty,"
        ' \'{"k": "\\\\"}\'::jsonb AS doc,'
        " repeat('é', CASE id WHEN 9 THEN 2000000 ELSE 1 END) AS long"
    )
    table("laden", f"AS SELECT *, {extras} FROM {iris}")
    assert db.call("predict", iris_model, "laden", "laden_out")[0]["predict"] == 150
    kept = "id, species, third, nothing, at, list, raw, empty, doc, long"
    assert db.rows(f"SELECT {kept} FROM laden EXCEPT SELECT {kept} FROM laden_out") == []
    assert db.value("SELECT avg((prediction = species)::int) FROM laden_out") > 0.9
    assert list(db.predict(iris_model, iris, keep="")[0]) == [
        "prediction",
        "confidence",
        "probabilities",
    ]


@pytest.fixture
def holed(table):
    table("holed", "(id int PRIMARY KEY, x float8, v real[], c text, y int)")
    rows = "SELECT i, i, ARRAY[i, 1], 'c' || mod(i, 2), i / 21 FROM generate_series(1, 40) i"
    return f"INSERT INTO holed {rows}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("x = NULL", '"x" .* is NULL'),
        ("x = 'NaN'", '"x" .* has a NaN'),
        ("x = '-Infinity'", '"x" .* an infinity'),
        ("x = 1e300", '"x" .* beyond 3.4e38'),
        ("v = NULL", '"v" .* is NULL'),
        ("v = '{1,NULL}'", '"v" .* has a NULL element'),
        ("v = '{1,Infinity}'", '"v" .* an infinity'),
        ("c = NULL", '"c" .* is NULL'),
        ("y = NULL", '"y" .* is NULL'),
    ],
)
@pytest.mark.parametrize("features", ["x, v, c", "v, x, c"])
def test_an_incomplete_row_is_named_or_skipped(db, holed, change, message, features):
    db.run(f"{holed}; UPDATE holed SET {change} WHERE id = 17; DROP TABLE IF EXISTS holed_model")
    with pytest.raises(psycopg.DataError, match=f"{message}.* in the row with id = 17; .*skip"):
        db.fit("holed_model", "holed", "y", features=features)
    assert not db.exists("holed_model")
    assert (
        db.fit("holed_model", "holed", "y", features=features, epochs=1, nulls="skip")["rows"] == 39
    )
    assert db.said("skipped 1 rows")
    unpredicted = [r["id"] for r in db.predict("holed_model", "holed") if r["prediction"] is None]
    assert unpredicted == ([] if change == "y = NULL" else [17])


def test_arrays_of_any_layout_give_the_same_values(db, table, holed):
    # A row's last digit depends on its place in a batch, and ORCA would distribute at random.
    by_id = db.distributed("BY (id)")
    db.run(holed)
    db.fit("laid_out", "holed", "y", features="v", epochs=1)
    expected = db.predict("laid_out", "holed", keep="id")
    # An array that once held a NULL keeps its bitmap of NULLs.
    db.run("UPDATE holed SET v = '[7:8]={NULL,1}'; UPDATE holed SET v[7] = id")
    assert db.predict("laid_out", "holed", keep="id") == expected
    for kind in ("int2", "real", "float8"):
        table(f"as_{kind}", f"AS SELECT id, ARRAY[[id], [1]]::{kind}[] AS v FROM holed{by_id}")
        assert db.predict("laid_out", f"as_{kind}", keep="id") == expected, kind


@pytest.mark.parametrize("value", ["{1,2,3}", "{}", "{{1},{2}}"])
@pytest.mark.parametrize("features", ["x, v", "v, x"])
def test_ragged_arrays(db, holed, value, features):
    db.run(f"{holed}; UPDATE holed SET v = '{value}' WHERE id = 40")
    with pytest.raises(psycopg.DataError, match=r'"v" .* has shape .* id = 40; .* one shape'):
        db.fit("ragged_model", "holed", "y", features=features, nulls="skip")


def test_values_first_seen_after_training(db, table, holed):
    db.run(holed)
    table(
        "later",
        "AS SELECT id, x, v, 'new'::text AS c, CASE WHEN id > 30 THEN 7 ELSE y END AS y FROM holed",
    )
    result = db.fit("unseeing", "holed", "y", validation="later", epochs=20)
    assert db.said("10 rows of")
    right = sum(row["prediction"] == row["y"] for row in db.predict("unseeing", "later"))
    assert 15 < right <= 30
    assert result["val_metrics"]["accuracy"] == pytest.approx(right / 40)
    assert db.evaluate("unseeing", "later")["rows"] == 40
    with pytest.raises(psycopg.DataError, match="a class that the model does not have"):
        db.fit("unseeing", "later", "y", warm_start=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "flowerz"}, '"flowerz" does not exist; did you mean "flowers"'),
        ({"source": "flowers; DROP TABLE flowers"}, "must be a name"),
        ({"source": None}, "not NULL"),
        ({"source": "no_rows"}, "has no rows"),
        ({"source": "one_class"}, "has one class"),
        ({"source": "dated"}, '"day" is date, but a feature must be'),
        ({"source": "identifiers"}, "more than 10000 distinct values"),
        ({"label": "specie"}, 'no column "specie"; did you mean "species"'),
        ({"features": "sl, species"}, "is the label"),
        ({"features": "sl, sl"}, "twice"),
        ({"validation": "dated"}, 'no column "sl"'),
        ({"epochs": 0}, '"epochs" must be'),
        ({"batch_size": None}, '"batch_size" must be'),
        ({"patiense": 1}, 'did you mean "patience"'),
        ({"class_weight": {"setossa": 2}}, 'did you mean "setosa"'),
        ({"compile_params": "loss='mse'"}, "needs numbers"),
        ({"compile_params": "optimizer='adom'"}, 'did you mean "Adam"'),
        ({"architecture": sequential([5], dense(3))}, r"shape \(5,\), but .* give 4 values"),
        ({"architecture": sequential([4], dense(7))}, r"shape \(7,\), but .* has 3 classes"),
        ({"architecture": sequential([4], layer("Conv2D", filters=3, kernel_size=3))}, "Conv2D"),
        ({"hidden_units": [10**5, 10**5]}, "parameters, and the limit is"),
        ({"warm_start": True}, "does not exist"),
    ],
)
def test_a_bad_request(db, table, iris, arguments, message):
    table("no_rows", f"AS SELECT * FROM {iris} WHERE false", "VIEW")
    table("one_class", f"AS SELECT * FROM {iris} WHERE id < 9", "VIEW")
    table("dated", f"AS SELECT current_date AS day, species FROM {iris}", "VIEW")
    many = "SELECT i::text AS name, i > 9 AS species FROM generate_series(1, 10001) i"
    table("identifiers", f"AS {many}", "VIEW")
    with pytest.raises(psycopg.Error, match=f"madgpu: .*{message}"):
        db.fit(**{"model": "refused", "source": iris, "label": "species", **arguments})
    assert not db.exists("refused")


def test_nothing_is_overwritten_unasked(db, iris, iris_model):
    with pytest.raises(psycopg.errors.DuplicateTable, match="replace"):
        db.fit(iris_model, iris, "species", replace=False)
    with pytest.raises(psycopg.errors.WrongObjectType, match="is not a madgpu model"):
        db.fit(iris, iris, "species", replace=True)
    with pytest.raises(psycopg.errors.DuplicateTable):
        db.call("predict", iris_model, iris, iris)
    for output in (iris, iris_model):
        with pytest.raises(psycopg.Error, match="is the source or a model"):
            db.call("predict", iris_model, iris, output, None, {"replace": True})
    assert db.evaluate(iris_model, iris)["rows"] == 150


def test_predicting_nothing_makes_an_empty_table(db, table, iris, iris_model):
    assert db.predict(iris_model, table("no_rows", f"AS SELECT * FROM {iris} LIMIT 0")) == []


def test_results_can_be_stored_with_create_table_as(db, table, iris, iris_model):
    table("scores", f"AS SELECT * FROM madgpu.evaluate('{iris_model}', '{iris}')")
    assert db.value("SELECT rows FROM scores") == 150
    table("curve", f"AS SELECT * FROM madgpu.history('{iris_model}')")
    assert db.value("SELECT count(*) FROM curve") == 30
