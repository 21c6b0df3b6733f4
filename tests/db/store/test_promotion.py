"""The manual's recipe for promoting a model, month after month."""

import pytest

from tests.helpers import paths
from tests.helpers.doc_examples import examples

PAGE = paths.DOCS / "predictions.md"
RISK = "SELECT madgpu.predict_probability('public.{}', s, 'yes') FROM subscribers s WHERE id = 1"


def block_with(text):
    (code,) = [each.code for each in examples(PAGE) if text in each.code]
    return code


@pytest.fixture
def in_use(db):
    """A model with a grant, and a view that names it."""
    db.run(
        "CREATE TABLE subscribers AS SELECT i AS id, i % 7 AS tenure,"
        " CASE WHEN i % 7 < 3 THEN 'yes' ELSE 'no' END AS churned FROM generate_series(1, 30) i"
    )
    db.fit("churn", "subscribers", "churned", epochs=1)
    db.run(f"GRANT SELECT ON churn TO madgpu_user; CREATE VIEW live_risk AS {RISK.format('churn')}")
    yield
    db.run("ROLLBACK")
    db.run("DROP TABLE IF EXISTS subscribers, churn, churn_candidate, churn_previous CASCADE")


def test_promoting_and_rolling_back_work_every_month(db, in_use):
    def live():
        return db.state("churn"), db.value("TABLE live_risk")

    for month in (1, 2, 3):
        db.run(f"UPDATE subscribers SET tenure = tenure + id % {month + 1}")
        before = live()
        db.run(block_with("fit('churn_candidate'"))
        db.run(block_with("INSERT INTO churn TABLE churn_candidate"))
        assert live() == (db.state("churn_candidate"), db.value(RISK.format("churn_candidate")))
        assert live()[1] != before[1] == db.value(RISK.format("churn_previous"))
        if month == 1:
            db.run("GRANT SELECT ON churn_previous TO madgpu_user")
            db.run("CREATE VIEW previous_revision AS SELECT revision FROM churn_previous")
        else:
            db.run(block_with("INSERT INTO churn TABLE churn_previous"))
            assert live() == before
    for name in ("churn", "churn_previous"):
        assert db.value("SELECT has_table_privilege('madgpu_user', %s, 'SELECT')", name)
