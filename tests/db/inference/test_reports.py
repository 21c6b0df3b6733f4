"""The reports, against scikit-learn on what predict stores."""

import numpy as np
import psycopg
import pytest
from sklearn import metrics

from tests.helpers.messy import hashed

LABEL = "(ARRAY['ant', 'bee', 'cat'])[1 + (r(1) + r(2) / 2) / 500]"


@pytest.fixture(scope="module")
def animals(shared_db):
    """A weak classifier. Its test rows have more distinct scores than a metric's curve keeps."""
    db, columns = shared_db, f"i AS id, r(1) AS x, r(3) AS z, i % 2 AS side, {LABEL} AS y"
    db.run(hashed(f"CREATE TABLE animals AS SELECT {columns} FROM generate_series(1, 600) i"))
    db.run(
        hashed(f"CREATE TABLE animals_test AS SELECT {columns} FROM generate_series(601, 30000) i")
    )
    db.run(
        "UPDATE animals_test SET y = CASE id % 200 WHEN 0 THEN 'dog' ELSE 'élan' END"
        " WHERE id % 100 = 0"
    )
    db.fit("animal_model", "animals", "y", epochs=3)
    rows = db.predict("animal_model", "animals_test", "id, y")
    # Greenplum 6 prints a real with six digits.
    exact = db.column("SELECT probabilities::float8[] FROM predicted ORDER BY id")
    return (
        np.array([r["y"] for r in rows]),
        np.array([r["prediction"] for r in rows]),
        np.array(exact),
    )


def read_only(db, function, source="animals_test", **options):
    with db.connection.transaction():
        db.run("SET TRANSACTION READ ONLY")
        return db.call(function, "animal_model", source, {**options, **db.several()})


def test_the_confusion_matrix(parallel, animals):
    actual, predicted, _ = animals
    names = ["ant", "bee", "cat", "dog", "élan"]
    matrix = metrics.confusion_matrix(actual, predicted, labels=names)
    expected = [(names[a], names[p], matrix[a, p]) for a, p in np.argwhere(matrix)]
    assert [tuple(row.values()) for row in read_only(parallel, "confusion_matrix")] == expected


def test_the_class_report(parallel, animals):
    actual, predicted, scores = animals
    report = read_only(parallel, "class_report")
    figures = metrics.precision_recall_fscore_support(actual, predicted, zero_division=0)
    for column, expected in zip(("precision", "recall", "f1", "rows"), figures):
        assert [row[column] for row in report] == pytest.approx(expected, abs=1e-12)
    areas = [
        metrics.roc_auc_score(actual == row["class"], own) for row, own in zip(report, scores.T)
    ]
    assert [row["auc"] for row in report] == pytest.approx([*areas, None, None], abs=1e-7)


def test_the_thresholds(parallel, animals):
    actual, _, scores = animals
    report = read_only(parallel, "thresholds", positive="bee")
    assert len(report) > 40 and report[0]["flagged"] == len(actual)
    for row in report:
        flagged = scores[:, 1] >= row["threshold"]
        (quiet, alarms), _ = metrics.confusion_matrix(actual == "bee", flagged)
        assert row == pytest.approx(
            {
                "threshold": row["threshold"],
                "precision": metrics.precision_score(actual == "bee", flagged),
                "recall": metrics.recall_score(actual == "bee", flagged),
                "false_positive_rate": alarms / (quiet + alarms),
                "flagged": flagged.sum(),
            }
        )
    (none,) = read_only(parallel, "thresholds", positive="bee", thresholds=[1])
    assert (none["flagged"], none["precision"], none["recall"]) == (0, None, 0)


def test_importance_is_the_rise_in_loss_even_of_the_distribution_key(parallel, animals):
    db = parallel
    db.run(
        "CREATE TEMP TABLE coarse AS SELECT id, x / 500 * 600 + 200 AS x, z, side, y"
        " FROM animals_test"
        f" WHERE y < 'd'{db.distributed('BY (x)')}"
    )
    # On average, a shuffle gives each row each value of x as often as the table has it.
    rise = -db.evaluate("animal_model", "coarse")["loss"]
    for x, share in db.run(
        "SELECT x, count(*) / sum(count(*)) OVER () FROM coarse GROUP BY x"
    ).fetchall():
        db.run(f"CREATE OR REPLACE TEMP VIEW swapped AS SELECT {x} AS x, z, side, y FROM coarse")
        rise += float(share) * db.evaluate("animal_model", "swapped")["loss"]
    first, *others = report = read_only(db, "feature_importance", "coarse")
    assert (first["feature"], first["importance"]) == ("x", pytest.approx(rise, rel=0.02))
    assert 0 < first["deviation"] < 0.05 * rise
    assert len(others) == 2 and all(abs(each["importance"]) < 0.05 * rise for each in others)
    assert read_only(db, "feature_importance", "coarse") == report
    db.run("DROP TABLE coarse CASCADE")


def test_a_json_column_is_shuffled_whole(db, messy_model):
    report = db.call("feature_importance", messy_model, "messy_test", {"repeats": 1})
    assert {row["feature"] for row in report[:4]} == {"day", "doc", "skewed", "tags"}


def test_evaluate_takes_any_metric(parallel, animals):
    actual, predicted, _ = animals
    asked = ["Recall", "F1Score(average='weighted')"]
    (row,) = read_only(parallel, "evaluate", metrics=asked, positive="cat")
    assert row["metrics"] == pytest.approx(
        {
            "Recall": metrics.recall_score(actual == "cat", predicted == "cat"),
            "F1Score": metrics.f1_score(actual, predicted, average="weighted"),
        }
    )


def test_one_unit_for_two_classes_and_a_single_row(db, table, messy_model):
    predicted = db.predict(messy_model, "messy_test", "id, y")
    half = next(
        r for r in db.call("thresholds", messy_model, "messy_test") if r["threshold"] == 0.5
    )
    assert half["flagged"] == sum(row["prediction"] for row in predicted)
    table("one", "AS SELECT * FROM messy_test WHERE id = 2001")
    (row,) = db.call("class_report", messy_model, "one")
    assert (row["class"], row["rows"], row["auc"]) == (str(predicted[0]["y"]).lower(), 1, None)


def test_a_report_that_does_not_suit_the_model_says_why(db, animals):
    with pytest.raises(psycopg.Error, match=r'3 classes; choose .* "positive"'):
        db.call("thresholds", "animal_model", "animals")
    db.fit("two_labels", "animals", "y, side", epochs=1)
    with pytest.raises(psycopg.Error, match='choose with "label"'):
        db.call("class_report", "two_labels", "animals")
    report = db.call("class_report", "two_labels", "animals", {"label": "side"})
    assert [(row["class"], row["rows"]) for row in report] == [("0", 300), ("1", 300)]
    db.fit("quantity", "animals", "x", task="regression", epochs=1)
    with pytest.raises(psycopg.Error, match="predicts no class"):
        db.call("confusion_matrix", "quantity", "animals")
    with pytest.raises(psycopg.Error, match="needs a classifier"):
        db.evaluate("quantity", "animals", metrics=["accuracy"])
