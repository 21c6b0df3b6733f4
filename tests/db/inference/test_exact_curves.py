"""evaluate's AUC and trade-offs are exact, however many distinct scores there are."""

import keras
import numpy as np
import pytest
from sklearn import metrics as sk

from tests.helpers.database import Database
from tests.helpers.networks import to_file

ROWS, CLASSES = 60_000, 40
METRICS = ["auc", "AUC(curve='PR', name='pr')", "PrecisionAtRecall(0.6, name='at')"]


@pytest.fixture(scope="module")
def scores(dsn):
    """Nearly every row has a score of its own, but one in 50 shares one with many others."""
    share = "(hashtext(i || '{}') & 16777215) / 16777216.0".format
    with Database(dsn) as db:
        db.run(
            "CREATE TABLE curve_rows AS SELECT id, x, (noise < x)::int AS y, 1 + id % 7 AS heft,"
            f" (floor(x * {CLASSES} + noise * 9))::int % {CLASSES} AS kind FROM (SELECT i AS id,"
            f" CASE WHEN i % 50 = 0 THEN 0.5 ELSE {share('x')} END::real AS x,"
            f" {share('noise')} AS noise FROM generate_series(1, {ROWS}) i) AS t"
        )
        yield "curve_rows"
        db.run("DROP TABLE curve_rows")


def expected(truths, chances):
    precision, recall, _ = sk.precision_recall_curve(truths, chances)
    found = {
        "auc": sk.roc_auc_score(truths, chances),
        "pr": sk.average_precision_score(truths, chances),
        "at": precision[recall >= 0.6].max(),
    }
    # evaluate reports ten digits.
    return pytest.approx(found, abs=2e-10)


def test_two_classes(parallel, scores):
    db = parallel
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss="binary_crossentropy")
    db.call("import_model", "curve_model", to_file(model), "x", "y", ["0", "1"], {"replace": True})
    # Greenplum prints a real with six digits, and this product exactly.
    rows = db.run(f"SELECT y, (x::float8 * 2 ^ 60)::int8 FROM {scores}").fetchall()
    truths, chances = np.array(rows).T
    assert len(set(chances)) > 3 * 2**14
    for options in (db.several(), {**db.several(), "weight": "heft"}, {}):
        found = db.evaluate("curve_model", scores, metrics=METRICS, **options)
        assert found["metrics"] == expected(truths, chances)


@pytest.mark.long
def test_pooled_classes_over_several_stretches(parallel, configure, scores):
    """The network only multiplies, so that every batch and every device gives the same scores."""
    db, factors = parallel, np.linspace(0.3, 1, CLASSES, dtype="f4")
    x = keras.Input((1,))
    model = keras.Model(x, keras.ops.multiply(x, factors[None]))
    model.compile(loss="binary_crossentropy")
    classes = list(map(str, range(CLASSES)))
    db.call("import_model", "curve_model", to_file(model), "x", "kind", classes, {"replace": True})
    rows = db.run(f"SELECT kind, (x::float8 * 2 ^ 60)::int8 FROM {scores}").fetchall()
    kinds, scaled = np.array(rows).T
    chances = (scaled / 2**60).astype("f4")[:, None] * factors
    # The scores then go to disk.
    configure(cache_mb=1)
    found = db.evaluate("curve_model", scores, metrics=METRICS, **db.several())
    assert found["metrics"] == expected(np.eye(CLASSES)[kinds].ravel(), chances.ravel())


def test_one_class_alone_has_no_area(parallel, table, scores):
    db = parallel
    model = keras.Sequential([keras.Input((1,)), keras.layers.Activation("sigmoid")])
    db.call("import_model", "curve_model", to_file(model), "x", "y", None, {"replace": True})
    table("curve_positives", f"AS SELECT * FROM {scores} WHERE y = 1")
    found = db.evaluate("curve_model", "curve_positives", metrics=METRICS, **db.several())
    assert found["metrics"] == {"auc": None, "pr": 1, "at": 1}
