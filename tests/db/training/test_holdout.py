"""Holding rows out at random, by time and by group. A row keeps its side."""

import numpy as np
import psycopg
import pytest

from tests.helpers.networks import dense, sequential

# Each id has a weight of its own, which stays 0 until its row is trained on.
MARKER = {
    "features": "item",
    "architecture": sequential(
        [1],
        {"class_name": "CategoryEncoding", "config": {"num_tokens": 400}},
        dense(1, use_bias=False, kernel_initializer="zeros"),
    ),
    "compile_params": "optimizer=SGD(lr=1), loss='mae'",
    "epochs": 1,
}


def rows_from(first, last):
    return f"SELECT i AS item, 1000::real AS y FROM generate_series({first}, {last}) i"


def untouched(db, rows):
    return set(np.flatnonzero(np.frombuffer(db.state("marked"), "float32", rows) == 0))


def test_a_row_keeps_its_side(parallel, table):
    db = parallel
    table("growing", f"AS {rows_from(0, 199)}")
    assert db.fit("marked", "growing", "y", **MARKER, validation_split=0.25)["rows"] == 150
    held_out = untouched(db, 200)
    assert len(held_out) == 50
    db.run(f"INSERT INTO growing {rows_from(200, 399)}; ALTER TABLE growing ALTER y TYPE float8")
    # Neither the seed nor the number of workers moves it.
    again = {"epochs": 1, "warm_start": True, "seed": 2, **db.several()}
    db.fit("marked", "growing", "y", validation_split=0.25, **again)
    assert untouched(db, 200) == held_out and 25 < len(untouched(db, 400) - held_out) < 75
    db.fit("marked", "growing", "y", validation_split=0.1, **again)
    assert len(untouched(db, 400)) == 40 and not db.said("flatter")
    db.fit("marked", "growing", "y", validation_split=0.3, **again)
    assert db.said("may have trained on rows that are held out now")


@pytest.mark.parametrize("seed", range(3))
def test_rare_classes(parallel, table, seed):
    db = parallel
    label = "CASE WHEN i = 1 THEN 'alone' WHEN i < 4 THEN 'pair' ELSE 'usual' END"
    table("lopsided", f"AS SELECT sin(i) AS x, {label} AS y FROM generate_series(1, 300) i")
    params = "metrics=['true_positives', 'false_negatives']"
    options = {"validation_split": 0.1, "positive": "pair", "seed": seed, **db.several()}
    fitted = db.fit("stratified", "lopsided", "y", compile_params=params, epochs=1, **options)
    assert fitted["rows"] == 270
    assert sum(fitted["metrics"].values()) == sum(fitted["val_metrics"].values()) == 1
    assert db.said('the class "alone" of label "y" is too rare to have a row in validation')


def test_few_distinct_rows_are_split_too(parallel, table):
    table("repeated", "AS SELECT i % 2 AS x, i % 2 = 0 AS y FROM generate_series(1, 300) i")
    options = {"features": "x", "validation_split": 0.2, **parallel.several()}
    assert 234 <= parallel.fit("copies", "repeated", "y", epochs=1, **options)["rows"] <= 240
    assert parallel.said("count as separate cases")


def marked(db, source, **options):
    """The items that were held out."""
    db.fit("marked", source, "y", **{**MARKER, **options})
    return untouched(db, db.value(f"SELECT max(item) + 1 FROM {source}"))


def test_identical_rows_stay_together(parallel, table):
    db = parallel
    table("joined", f"AS SELECT t.* FROM ({rows_from(0, 199)}) t, generate_series(1, 4)")
    assert len(marked(db, "joined", validation_split=0.25, **db.several())) == 50
    assert db.value("SELECT validation_by FROM madgpu.models WHERE model ~ 'marked'") == "random"


@pytest.mark.parametrize(
    "when",
    [
        "date '2024-01-01' + item / 10",
        "timestamptz '2024-01-01' + item / 10 * interval '1 second'",
        "(date '2024-01-01' + item / 10)::text",
        "1990 + item / 10",
    ],
)
def test_the_latest_rows_are_held_out(parallel, table, when):
    db = parallel
    # Rows without a time are trained on, and those without a label do not count.
    label = "CASE WHEN item < 200 THEN y END AS y"
    columns = f'item, {label}, CASE WHEN item > 0 THEN {when} END AS "When"'
    table("dated", f"AS SELECT {columns} FROM ({rows_from(0, 259)}) t")
    options = {"validation_by": {"time": "When"}, "nulls": "skip", **db.several()}
    assert marked(db, "dated", **options) == set(range(160, 260))
    listed = db.row("SELECT * FROM madgpu.models WHERE model ~ 'marked'")
    assert listed["validation_by"] == {"time": "When"}


def test_whole_groups_are_held_out_and_keep_their_side(parallel, table):
    db = parallel
    table("visits", f"AS SELECT *, 'p' || item % 40 AS patient FROM ({rows_from(0, 199)}) t")
    options = {"validation_by": {"group": "patient"}, "validation_split": 0.25}
    held_out = marked(db, "visits", **options, **db.several())
    patients = {item % 40 for item in held_out}
    assert len(patients) == 10 and len(held_out) == 50
    db.run(f"INSERT INTO visits SELECT *, 'p' || item % 40 FROM ({rows_from(200, 399)}) t")
    db.fit("marked", "visits", "y", epochs=1, warm_start=True, validation_split=0.25)
    assert untouched(db, 400) == {item for item in range(400) if item % 40 in patients}
    assert not db.said("flatter")


def test_a_search_holds_out_by_time(db, table):
    table(
        "jump",
        "AS SELECT i AS day, sin(i) AS x, 100.0 * (i / 81) AS y FROM generate_series(1, 100) i",
    )
    options = {"features": "x", "epochs": 1, "validation_by": {"time": "day"}}
    (trial,) = db.tune("searched", "jump", "y", {"learning_rate": [0.001]}, **options)
    assert trial["val_loss"] == pytest.approx(100**2, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_by": "time"}, '"random", {"time"'),
        ({"validation_by": {"time": "x", "group": "x"}}, '"random", {"time"'),
        ({"validation_by": {"time": "nothing"}}, 'no column "nothing"'),
        ({"validation_by": {"time": "list"}}, "name a column of dates"),
        ({"validation_by": {"group": "list"}}, "name a column of single values"),
        ({"validation_by": {"time": "same"}}, '"same" needs rows of two times'),
        ({"validation_by": {"group": "same"}}, '"same" needs rows of two groups'),
        ({"validation_by": "random", "validation_split": 0}, "needs rows to hold out"),
        ({"validation_by": "random", "validation": "undivided"}, "not both"),
    ],
)
def test_a_division_that_cannot_be_made_is_refused(db, table, options, message):
    columns = "i AS x, 1 AS same, ARRAY[i] AS list, sin(i) AS y"
    table("undivided", f"AS SELECT {columns} FROM generate_series(1, 50) i")
    with pytest.raises(psycopg.Error, match=message):
        db.fit("refused", "undivided", "y", features="x", epochs=1, **options)


def test_a_validation_table_that_shares_rows_with_the_source_is_noticed(parallel, table):
    db = parallel
    for name, first, last in (("learning", 1, 200), ("apart", 201, 300), ("shared", 151, 250)):
        table(name, f"AS SELECT sin(i) AS x, cos(i) AS y FROM generate_series({first}, {last}) i")
    db.fit("overlapping", "learning", "y", validation="apart", epochs=1, **db.several())
    assert not db.said("flatter")
    db.fit("overlapping", "learning", "y", validation="shared", epochs=1, **db.several())
    assert db.said("50% of the validation rows are also in the source")


def test_a_very_frequent_kind_of_row_is_on_both_sides(parallel, table):
    """Rows with an x of 0 have either class, so at best half of those are right."""
    db, x = parallel, "CASE WHEN i % 10 < 6 THEN 0 ELSE (i % 2 * 2 - 1) * (1 + sin(i) / 2) END"
    table("silent", f"AS SELECT {x} AS x, i % 2 = 1 AS y FROM generate_series(1, 900) i")
    fitted = db.fit("halves", "silent", "y", epochs=3, validation_split=0.3, **db.several())
    assert fitted["val_metrics"]["accuracy"] == pytest.approx(0.7, abs=0.08)
