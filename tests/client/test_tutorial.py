import re

import pytest
from matplotlib.image import imread

from tests.helpers import paths
from tests.helpers.doc_examples import run_page

TUTORIAL = paths.DOCS / "tutorial.md"
TABLES = "flights_train, flights_test, late_model, late_guesses, late_small, late_best"


@pytest.mark.long
def test_the_tutorial_goes_from_a_messy_file_to_good_predictions_and_plots(dsn, db, tmp_path):
    try:
        printed = run_page(TUTORIAL, dsn, db.connection, tmp_path)
        right = db.value("SELECT avg((prediction = late)::int) FROM late_guesses")
        found = db.features("late_model")
    finally:
        db.run(f"DROP TABLE IF EXISTS {TABLES}")
    assert "Wrote 2,000 predictions" in printed and "gives the label away" in printed
    assert right > 0.87
    kinds = {"rownames": "left out", "year": "left out", "time_hour": "time", "tailnum": "id"}
    assert {name: found[name]["encoding"] for name in kinds} == kinds
    assert float(re.search(r"test accuracy: ([\d.]+)", printed)[1]) >= 0.85
    with_reports, with_timeline = (
        imread(tmp_path / f"late_{name}.png") for name in ("model", "best")
    )
    assert len(with_reports) > len(with_timeline) > 500
