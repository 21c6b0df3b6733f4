"""The option "key" with Keras models. test_pretrained.py has it with pretrained ones."""

import psycopg
import pytest


@pytest.fixture
def garden(db, iris, iris_model, table):
    storage = "WITH (appendonly = true)" if db.greenplum else ""
    more = """'{"a": 1}'::json AS note, 'plot ' || id / 10 AS plot, id % 10 AS place"""
    yield table("garden", f"{storage} AS SELECT *, {more} FROM {iris}")
    db.run("DROP TABLE IF EXISTS fresh")


def refresh(db, function="predict", model="flower_model", keep=None, **options):
    return db.call(function, model, "garden", "fresh", keep, {"key": "id", **options})[0][function]


def is_current(db, model="flower_model"):
    expected = db.predict(model, "garden", order="id")
    found = db.rows("SELECT * FROM fresh ORDER BY id")
    return len(found) == len(expected) and all(
        row[name] == (pytest.approx(value, abs=1e-5) if name[:4] in ("conf", "prob") else value)
        for row, wanted in zip(found, expected)
        for name, value in wanted.items()
    )


def test_only_new_and_changed_rows_are_computed(db, garden):
    assert refresh(db) == 150
    db.run("CREATE INDEX fresh_ids ON fresh (id); ALTER TABLE fresh ADD seen boolean")
    db.run("UPDATE fresh SET seen = true")
    db.run("UPDATE garden SET pl = pl + 1 WHERE id < 3; UPDATE garden SET pw = NULL WHERE id = 3")
    db.run(
        """UPDATE garden SET note = '{"a": 2}' WHERE id < 20; DELETE FROM garden WHERE id > 144"""
    )
    db.run("INSERT INTO garden VALUES (500, 5, 3, 1, 0.2), (NULL, 7, 3, 6, 2)")
    assert refresh(db) == 6
    assert db.said("2 rows are new, 4 have changed, and 5 are gone")
    assert is_current(db) and db.exists("fresh_ids")
    assert db.value("SELECT count(seen) FROM fresh") == 141
    jobs = db.value("SELECT count(*) FROM madgpu.usage")
    assert refresh(db) == 0
    db.run("DELETE FROM garden")
    assert refresh(db) == db.value("SELECT count(*) FROM fresh") == 0
    assert db.value("SELECT count(*) FROM madgpu.usage") == jobs


def test_another_model_or_layer_redoes_all_rows(db, garden, table):
    table("changing", "(LIKE flower_model)")
    db.run("INSERT INTO changing TABLE flower_model")
    assert (refresh(db), refresh(db, model="changing")) == (150, 0)
    db.fit("changing", "flowers", "species", epochs=1, warm_start=True)
    assert refresh(db, model="changing") == 150 and is_current(db, "changing")
    assert refresh(db, "embed", replace=True) == 150 and refresh(db, "embed") == 0
    assert refresh(db, "embed", layer="hidden_1") == 150


def test_a_key_of_several_columns_is_always_kept(db, garden):
    assert refresh(db, keep="", key=["plot", "place"]) == 150
    assert list(db.rows("TABLE fresh")[0])[:4] == ["plot", "place", "madgpu_hash", "prediction"]
    db.run("UPDATE garden SET sl = 1 WHERE id = 7")
    assert refresh(db, keep="", key="plot, place") == 1


def test_an_output_made_without_a_key_or_changed_by_hand_is_repaired(db, garden):
    db.call("predict", "flower_model", "garden", "fresh")
    assert (refresh(db), refresh(db)) == (150, 0)
    db.run("INSERT INTO fresh SELECT * FROM fresh WHERE id = 1; DELETE FROM fresh WHERE id = 2")
    assert refresh(db) == 2 and is_current(db)


def test_readers_go_on_and_refreshes_take_turns(db, garden, connect):
    refresh(db)
    db.run("INSERT INTO garden VALUES (500, 5, 3, 1, 0.2); DELETE FROM garden WHERE id < 10")
    reader, rival = connect(), connect()
    reader.run("SET statement_timeout = '20s'")
    with db.connection.transaction():
        assert refresh(db) == 1
        waiting = rival.later(
            "call", "predict", "flower_model", "garden", "fresh", None, {"key": "id"}
        )
        assert reader.value("SELECT count(*) FROM fresh") == 150
    assert waiting.result() == [{"predict": 0}]
    assert reader.value("SELECT count(*) FROM fresh") == 141


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "plot"}, r'the key "plot" is not unique .* \("plot 0"\)'),
        ({"key": "idd"}, 'did you mean "id"'),
        ({"key": []}, "one or more columns"),
        ({"append": True}, "either key"),
        ({"chunks": True}, "is for pretrained models"),
    ],
)
def test_a_bad_key_is_refused(db, garden, options, cause):
    with pytest.raises(psycopg.Error, match=cause):
        refresh(db, **options)
    assert not db.exists("fresh")


def test_a_table_of_other_columns_is_not_taken_for_an_output(db, garden):
    db.run("CREATE TABLE fresh AS SELECT 1 AS id")
    with pytest.raises(psycopg.Error, match="lacks it"):
        refresh(db)
    assert db.rows("TABLE fresh") == [{"id": 1}]
