"""validation_split: a row keeps its side, and a rare class is on both."""

import numpy as np
import pytest

from tests.networks import dense, sequential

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
