"""Every way of moving rows brings each row once."""

import psycopg
import pytest

from tests.helpers.database import Database

TINY = {"epochs": 1, "batch_size": 4096, "hidden_units": [], "shuffle": False}


@pytest.fixture(scope="module")
def long_table(shared_db):
    shared_db.run(
        "CREATE TABLE long_table AS SELECT sin(i)::real AS a, cos(i) AS b,"
        " repeat('é', i % 7) AS c, i % 3 = 0 AS y"
        " FROM generate_series(1, 45000) i; DELETE FROM long_table WHERE a < -0.94"
    )
    shared_db.run("CREATE VIEW long_view AS SELECT * FROM long_table")
    return shared_db.value("SELECT count(*) FROM long_table")


def test_a_table_and_its_view_give_the_same_rows(db, long_table):
    assert db.fit("batched", "long_table", "y", **TINY)["rows"] == long_table
    from_table, from_view = (db.evaluate("batched", name) for name in ("long_table", "long_view"))
    assert from_table["rows"] == from_view["rows"] == long_table
    assert from_view["loss"] == pytest.approx(from_table["loss"], rel=1e-6)
    db.call("predict", "batched", "long_view", "batched_out", "a, b, y", {"replace": True})
    chance = "probabilities[1 + y::int]"
    found = db.row(f"SELECT count(DISTINCT (a, b)), avg(-ln({chance})) FROM batched_out")
    assert found == {"count": long_table, "avg": pytest.approx(from_table["loss"], rel=1e-5)}


def test_rows_of_this_transaction_and_of_child_tables(db, table, long_table):
    table("parent_rows", "(LIKE long_table)")
    with db.connection.transaction():
        db.run("INSERT INTO parent_rows SELECT * FROM long_table")
        assert db.fit("batched_2", "parent_rows", "y", **TINY)["rows"] == long_table
        db.run("CREATE TABLE child_rows () INHERITS (parent_rows)")
        db.run("INSERT INTO child_rows SELECT * FROM long_table UNION ALL SELECT * FROM long_table")
        assert db.evaluate("batched_2", "parent_rows")["rows"] == 3 * long_table


def test_an_error_in_a_view_keeps_its_own_words(db, table, iris, iris_model):
    db.run(
        "CREATE OR REPLACE FUNCTION refuse(id int) RETURNS real IMMUTABLE LANGUAGE plpgsql AS $$"
        " BEGIN IF id = 140 THEN RAISE 'row é' USING ERRCODE = '22012', DETAIL = 'd', HINT = 'h';"
        " END IF; RETURN 1; END $$"
    )
    table("failing", f"AS SELECT refuse(id) AS sl, sw, pl, pw, species FROM {iris}", "VIEW")
    with db.connection.transaction():
        with pytest.raises(psycopg.errors.DivisionByZero) as caught, db.connection.transaction():
            db.evaluate(iris_model, "failing")
        assert db.evaluate(iris_model, iris)["rows"] == 150
    found = caught.value.diag
    assert found.message_primary.startswith("row é")
    assert (found.message_detail, found.message_hint) == ("d", "h")


def test_a_database_in_another_encoding(db):
    locale = "ENCODING 'LATIN1' LC_CTYPE 'C' LC_COLLATE 'C'"
    db.run(f"CREATE DATABASE madgpu_latin TEMPLATE template0 {locale}")
    try:
        with Database(psycopg.conninfo.make_conninfo(db.dsn, dbname="madgpu_latin")) as latin:
            latin.run("CREATE EXTENSION IF NOT EXISTS plpython3u; CREATE EXTENSION madgpu")
            latin.run(
                "CREATE TABLE t AS SELECT i AS id, (ARRAY['é', 'ÿ'])[1 + i % 2] AS c,"
                " (ARRAY['ü', 'ß'])[1 + i % 2] AS y FROM generate_series(1, 400) i"
            )
            latin.fit("m", "t", "y", features="c", epochs=20)
            rows = latin.predict("m", "t", "c")
            assert {(row["c"], row["prediction"]) for row in rows} == {("é", "ü"), ("ÿ", "ß")}
    finally:
        db.drop_database("madgpu_latin")
