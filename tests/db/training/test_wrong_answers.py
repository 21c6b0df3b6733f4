"""Each script in cases/wrong_answers, with the result that its first line expects."""

import psycopg
import pytest

from tests.helpers import paths
from tests.helpers.networks import dense, sequential

CASES = paths.CASES / "wrong_answers"


@pytest.fixture
def case(db):
    """Runs a script, and gives the first row of each statement that has rows."""

    def run(name):
        cursor = db.connection.execute((CASES / f"{name}.sql").read_text())
        return [cursor.fetchone() for _ in cursor.results() if cursor.description]

    with db.connection.transaction(force_rollback=True):
        yield run


def test_every_case_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in CASES.glob("*.sql"))


def test_bce_multiclass(case):
    (fitted,), (evaluated,), _, (truth,) = case("bce_multiclass")
    assert evaluated == dict.fromkeys(fitted, pytest.approx(float(truth)))
    assert fitted == dict.fromkeys(fitted, pytest.approx(0.11, abs=0.04))


def test_category_drift(db, case):
    case("category_drift")
    assert (
        len(db.said('400 rows of "category_drift"."later" have a category in column "member"')) == 2
    )
    assert len(db.said("is boolean, but in training it was text")) == 2


def test_constant_column(db, case):
    _, (same,), (raised,), _, (_, _, lowest, highest) = case("constant_column")
    assert raised == pytest.approx(same) and same["mae"] < 0.5 and -11 < lowest < highest < 11
    assert db.said('"budget" is constant')


def test_embedding_range(db, case, backends):
    case("embedding_range")
    for backend in backends:
        rows = db.predict("m", "later", keep="item", backend=backend)
        answered = {row["item"]: row["prediction"] for row in rows}
        assert answered == {0: False, 9: True, 10: None, 5000: None, -1: None}
    assert db.said('3 rows have no prediction, because column "item" has an id outside')
    db.run("UPDATE t SET item = 10 WHERE id = 7")
    with pytest.raises(psycopg.DataError, match=r'"item" has the id 10, .* from 0 to 9'):
        db.evaluate("m", "t")


def test_epoch_float32(case):
    (epoch,), (control,) = case("epoch_float32")
    assert epoch["accuracy"] == pytest.approx(control["accuracy"], abs=0.01)
    assert epoch["accuracy"] > 0.97


def test_integer_quantity(db, case):
    case("integer_quantity")
    assert db.said('label "price" looks like a quantity')
    db.notices.clear()
    assert db.fit("m", "t", "price", task="regression")["metrics"]["mae"] < 3000
    db.fit("m", "t", "price", task="classification", epochs=1)
    assert not db.said("looks like a quantity")


def test_logits_mismatch(db, case):
    refused = pytest.raises(psycopg.DataError, match=r"sigmoid, but the loss .* takes scores")
    with refused, db.connection.transaction():
        case("logits_mismatch")
    db.run("CREATE TABLE signs AS SELECT sin(i) AS x, sin(i) > 0 AS y FROM generate_series(1, 9) i")
    linear = {"architecture": sequential(None, dense(1)), "compile_params": "loss='bce'"}
    with pytest.raises(psycopg.DataError, match=r"linear, but the loss .* takes probabilities"):
        db.fit("m", "signs", "y", **linear)


def test_outlier(db, case):
    assert case("outlier")[1][0]["accuracy"] > 0.97
    assert len(db.said('extreme values in column "x"')) == 1


def test_r2_offset(case):
    (fitted,), (evaluated,), _, (truth,) = case("r2_offset")
    assert evaluated["r2"] == pytest.approx(truth, abs=1e-6)
    assert 0.45 < fitted["r2"] < 0.51 and 0.45 < truth < 0.51


def test_rare_class_split(case):
    for (metrics,) in case("rare_class_split"):
        assert metrics["true_positives"] + metrics["false_negatives"] == 1
        assert metrics["auc"] is not None


def test_scaled_ids(case):
    assert case("scaled_ids")[0][0]["accuracy"] == 1


def test_small_label(case):
    assert case("small_label")[0][0]["r2"] > 0.99


def test_warm_split_leak(db, case):
    _, (trained, first), (same,), (grown,) = case("warm_split_leak")
    assert trained["accuracy"] > 0.75 and not db.said("flatter")
    assert all(0.35 < metrics["accuracy"] < 0.65 for metrics in (first, same, grown))


def test_which_class(db, case):
    case("which_class")
    assert db.said('recall: for the class "stayed" of label "y"; the option "positive"')
    churned = db.value("SELECT avg((prediction = y)::int) FROM p WHERE y = 'churned'")
    assert db.evaluate("m", "t", positive="churned")["metrics"] == {"recall": churned}
