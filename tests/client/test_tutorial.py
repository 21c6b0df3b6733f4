import re
from pathlib import Path

from matplotlib.image import imread

from tests.doc_examples import run_page

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
TABLES = "wine_train, wine_test, wine_model, wine_guesses, wine_small, wine_best"


def test_the_tutorial_goes_from_csv_to_good_predictions_and_plots(dsn, db, tmp_path):
    try:
        printed = run_page(TUTORIAL, dsn, db.connection, tmp_path)
        right = db.value("SELECT count(*) FROM wine_guesses WHERE prediction = cultivar")
    finally:
        db.run(f"DROP TABLE IF EXISTS {TABLES}")
    assert "Wrote 36 predictions" in printed
    assert right >= 31
    assert float(re.search(r"test accuracy: ([\d.]+)", printed)[1]) >= 0.85
    curves, with_timeline = (imread(tmp_path / f"wine_{name}.png") for name in ("model", "best"))
    assert len(with_timeline) > len(curves)
