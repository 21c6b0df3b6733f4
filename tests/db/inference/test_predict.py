"""What predict keeps, and which rows it answers."""

import psycopg
import pytest

KEPT = {
    "single": "(1.2345678 + i / 7.0)::real",
    "double": "1700000000.123456 + i / 7.0::float8",
    "doubles": "ARRAY[i / 7.0::float8, NULL, 'NaN']",
    "spot": "point(i / 7.0::float8, i / 3.0::float8)",
    "day": "date '2020-01-02' + i",
    "moment": "timestamptz '2020-03-04 05:06:07.123456+05:30' + i * interval '1 day'",
    "span": "interval '-1 year 2 months -3 days 04:05:06.789' * i",
    "negative_span": "interval '-3 days -04:05:06' * i",
    "exact": "i / 7.0::numeric",
    "blob": "decode(md5(i::text), 'hex')",
    "words": "ARRAY['NULL', NULL, 'a \"b\", \\c' || i]",
    "document": "json_build_object('i', i / 7.0::float8)::jsonb",
    "relation": "'flowers'::regclass",
}
SETTINGS = [
    "extra_float_digits = -3; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard",
    "extra_float_digits = 0; SET DateStyle = 'Postgres, MDY'; SET IntervalStyle = iso_8601;"
    " SET TimeZone = 'Asia/Kolkata'; SET bytea_output = escape",
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("source", ["typed", "typed_view"])
def test_kept_values_come_back_exact(db, table, iris, iris_model, source, settings):
    columns = ", ".join(f"{value} AS {name}" for name, value in KEPT.items())
    table("typed", f"AS SELECT f.*, {columns} FROM {iris} f, generate_series(1, 3) i")
    table("typed_view", "AS SELECT * FROM typed", "VIEW")
    kept = ", ".join(KEPT)
    with db.connection.transaction(force_rollback=True):
        db.run(f"SET {settings}")
        db.call("predict", iris_model, source, "kept", kept)
        with db.connection.cursor(binary=True) as cursor:
            stored = []
            for name in ("typed", "kept"):
                found = cursor.execute(f"SELECT {kept} FROM {name}").pgresult
                cells = range(found.nfields)
                stored.append(sorted([found.get_value(r, c) for c in cells] for r in range(450)))
    assert stored[0] == stored[1]


def test_a_call_leaves_the_callers_settings_as_they_were(db, iris, iris_model):
    every = "SELECT name, setting FROM pg_settings WHERE context = 'user' ORDER BY 1"
    with db.connection.transaction(force_rollback=True):
        db.run("SET extra_float_digits = 0; SET IntervalStyle = iso_8601")
        before = db.rows(every)
        db.predict(iris_model, iris)
        assert db.rows(every) == before


def test_a_kept_array_does_not_lose_its_nulls(connect, table, iris, iris_model):
    table("with_words", f"AS SELECT *, ARRAY['a', NULL] AS words FROM {iris}")
    db = connect()
    db.run("SET array_nulls = off")
    assert db.predict(iris_model, "with_words", keep="words")[0]["words"] == ["a", None]


def test_nulls(db, table, iris, iris_model):
    table("holed", f"AS SELECT id, nullif(sl, 5) AS sl, sw, pl, pw FROM {iris}")
    holes = db.value("SELECT count(*) - count(sl) FROM holed")
    assert sum(row["prediction"] is None for row in db.predict(iris_model, "holed")) == holes > 0
    skipped = db.predict(iris_model, "holed", nulls="skip")
    assert len(skipped) == 150 - holes and all(row["prediction"] for row in skipped)
    assert [row["id"] for row in skipped] == db.column(
        "SELECT id FROM holed WHERE sl > 0 ORDER BY 1"
    )
    with pytest.raises(psycopg.DataError, match=r'column "sl" .* is NULL in the row with id ='):
        db.predict(iris_model, "holed", nulls="error")


def test_a_view_that_only_orca_can_plan(greenplum, table, iris):
    db = greenplum
    innermost = f"SELECT max(c.id) FROM {iris} c WHERE c.id = b.id AND c.sl = a.sl"
    inner = f"SELECT max(b.sw) FROM {iris} b WHERE b.id = ({innermost})"
    table("skipping", f"AS SELECT id, ({inner}) AS widest, pl, species FROM {iris} a", "VIEW")
    with db.connection.transaction(force_rollback=True):
        with pytest.raises(psycopg.errors.FeatureNotSupported), db.connection.transaction():
            db.run("SET optimizer = off; SELECT * FROM skipping")
        db.run("SET optimizer = on")
        assert db.fit("from_orca", "skipping", "species", epochs=1)["rows"] == 150
        assert len(db.predict("from_orca", "skipping")) == 150


@pytest.mark.parametrize(
    "call",
    [
        "fit('m', 'missing', 'y')",
        "fit('m', 'failing', 'x')",
        "history('flowers')",
        'device_map(\'{"device": "gpu"}\')',
        "plan_devices('{}')",
    ],
)
def test_an_ordinary_error_has_no_traceback(db, table, iris, call):
    table("failing", f"AS SELECT sl, (1 / (id - 7))::real AS x FROM {iris}", "VIEW")
    with pytest.raises(psycopg.Error) as caught:
        db.run(f"SELECT * FROM madgpu.{call}")
    assert "Traceback" not in str(caught.value) and ".py" not in str(caught.value)


def test_replace_keeps_a_table_whose_columns_are_the_same(db, table, iris, iris_model):
    table("few_flowers", f"AS SELECT * FROM {iris} WHERE id < 10")
    with db.connection.transaction(force_rollback=True):
        db.call("predict", iris_model, iris, "nightly", "id")
        db.run(
            "GRANT SELECT ON nightly TO madgpu_user; CREATE INDEX nightly_id ON nightly (id);"
            f" CREATE VIEW doubtful AS SELECT f.* FROM {iris} f JOIN nightly USING (id)"
            " WHERE id < 5"
        )
        for source, rows in (("few_flowers", 10), ("doubtful", 5)):
            db.call("predict", iris_model, source, "nightly", "id", {"replace": True})
            assert db.value("SELECT count(*) FROM nightly") == rows
        assert db.exists("nightly_id") and db.exists("doubtful")
        assert db.value("SELECT has_table_privilege('madgpu_user', 'nightly', 'SELECT')")
        with pytest.raises(psycopg.errors.DependentObjectsStillExist), db.connection.transaction():
            db.call("predict", iris_model, iris, "nightly", "id, sl", {"replace": True})
        db.run("DELETE FROM few_flowers")
        db.call("predict", iris_model, "few_flowers", "nightly", "id", {"replace": True})
        assert db.value("SELECT count(*) FROM nightly") == 0


@pytest.mark.parametrize("distribution", ["BY (id)", "REPLICATED"])
def test_append_matches_columns_by_name(db, table, iris, iris_model, distribution):
    columns = "probabilities real[], run int DEFAULT 7, confidence real, id int, prediction text"
    table("appended_to", f"({columns}){db.distributed(distribution)}")
    for _ in range(2):
        call = db.call("predict", iris_model, iris, "appended_to", "id", {"append": True})
        assert call == [{"predict": 150}]
    expected = [{**row, "run": 7} for row in db.predict(iris_model, iris, "id") for _ in range(2)]
    assert db.rows("SELECT * FROM appended_to ORDER BY id") == expected


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("id int, prediction text", {}, '"confidence" of type real, but .* lacks it'),
        ("id int, prediction text, confidence int", {}, '"confidence" .* has it as integer'),
        ("id int", {"replace": True}, "either replace"),
    ],
)
def test_append_refuses_another_table(db, table, iris, iris_model, columns, options, message):
    table("appended_to", f"({columns})")
    with pytest.raises(psycopg.Error, match=message):
        db.call("predict", iris_model, iris, "appended_to", "id", {"append": True, **options})


def test_a_trigger_that_takes_rows_elsewhere_gets_them_all(postgresql, iris, iris_model):
    db = postgresql
    with db.connection.transaction(force_rollback=True):
        db.call("predict", iris_model, iris, "routed", "id", {"append": True})
        db.run(
            f"CREATE VIEW many AS SELECT f.* FROM {iris} f, generate_series(1, 250);"
            " CREATE TABLE elsewhere (id int); CREATE FUNCTION route() RETURNS trigger LANGUAGE"
            " plpgsql AS $$ BEGIN INSERT INTO elsewhere VALUES (NEW.id); RETURN NULL; END $$;"
            " CREATE TRIGGER route BEFORE INSERT ON routed FOR EACH ROW EXECUTE PROCEDURE route()"
        )
        db.call("predict", iris_model, "many", "routed", "id", {"append": True})
        assert db.value("SELECT count(*) FROM elsewhere") == 37_500
        db.run("CREATE RULE nothing AS ON INSERT TO routed DO INSTEAD NOTHING")
        with pytest.raises(psycopg.Error, match="discards inserts"):
            db.call("predict", iris_model, iris, "routed", "id", {"append": True})
