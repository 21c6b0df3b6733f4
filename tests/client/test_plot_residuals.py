"""A regressor's predictions against the truth, and its residuals."""

from datetime import date

import numpy as np
import pytest
from matplotlib.dates import date2num

from madgpu import MadgpuError
from madgpu.cli.main import main
from madgpu.client import residuals

ROWS = 60


@pytest.fixture(scope="module")
def sales(shared_db):
    db = shared_db
    db.run(
        "CREATE TABLE plot_sales AS SELECT i AS id, date '1990-01-01' + i % 7 AS opened,"
        " date '2024-01-01' + i AS \"Day %\", sin(i) AS price, i + 9 * sin(i) AS sold,"
        " ARRAY[i, -i]::real[] AS pair, i % 2 = 0 AS even, point(i, i) AS place"
        f" FROM generate_series(1, {ROWS}) i"
    )
    common = {"epochs": 1, "hidden_units": [2]}
    dated = {"features": 'price, "Day %"', "encode": {"Day %": "time"}}
    db.fit("plot_dated", "plot_sales", "sold", **dated, **common)
    db.fit("plot_mixed", "plot_sales", "even, sold, pair", features="price", **common)
    yield "plot_sales"
    db.run("DROP TABLE plot_sales, plot_dated, plot_mixed")


def panels(figure):
    figure.draw_without_rendering()
    return {axes.get_title("left"): axes for axes in figure.axes}


def points(axes):
    return np.array(sorted(axes.collections[0].get_offsets().tolist()))


def sampled(client, model, source, label=None, time=None):
    stored, notes = client._session.stored_model(model), []
    return residuals.sample(client._session, stored, source, label, time, notes.append), notes


def test_a_regressor_is_drawn_over_its_own_date_in_a_read_only_transaction(client, db, sales):
    expected = db.predict("plot_dated", sales, "id, sold")
    actual, predicted = np.array([[row["sold"], row["prediction"]] for row in expected]).T
    with db.connection.transaction():
        db.run("SET TRANSACTION READ ONLY")
        drawn = panels(client.plot("plot_dated", source=sales, repeats=1))
    np.testing.assert_allclose(
        points(drawn["Predicted against actual"]), sorted(zip(actual, predicted)), atol=1e-3
    )
    days = date2num(date(2024, 1, 2)) + np.arange(ROWS)
    over_time = drawn["Residuals over time"]
    np.testing.assert_allclose(points(over_time).T, [days, actual - predicted], atol=1e-3)
    assert over_time.get_xlabel() == "Day %" and "Feature importance" in drawn


def test_without_a_date_residuals_are_drawn_against_the_prediction(client, sales):
    rows = {"price": [0.1, 0.5, 0.9], "sold": [1, 2, 4.5], "even": [True, False, True]}
    rows["pair"] = [[1.0, 2.0]] * 3
    drawn = panels(client.plot("plot_mixed", source=rows, label="sold", repeats=1))
    assert drawn["Residuals"].get_xlabel() == "predicted sold"
    assert sorted(points(drawn["Residuals"]).sum(axis=1)) == pytest.approx(rows["sold"])


def test_each_numeric_label_gets_a_bounded_sample(client, sales, monkeypatch):
    monkeypatch.setattr(residuals, "MOST_POINTS", 20)
    found, notes = sampled(client, "plot_mixed", sales)
    assert [(each.label, each.time, len(each.points), each.is_sample) for each in found] == [
        ("sold", "opened", 20, True),
        ("pair", "opened", 20, True),
    ]
    assert not notes and max(point.actual for point in found[0].points) > 30


@pytest.mark.parametrize(
    ("value", "years"),
    [
        ("(ARRAY['2020-05-05', 'infinity', '9999-12-31', NULL]::date[])[1 + id % 4]", {2020, None}),
        ("timestamptz '2021-01-01 00:30+01'", {2020}),
        ("(ARRAY['2020-05-05 10:00', 'soon'])[1 + id % 2]", {2020, None}),
        ("'soon'::text", {None}),
    ],
)
def test_times_that_cannot_be_drawn_are_left_out(client, db, sales, table, value, years):
    db.run(f"CREATE TABLE {table} AS SELECT *, {value} AS at FROM {sales}")
    (found,), notes = sampled(client, "plot_dated", table, time="at")
    assert {point.time and point.time.year for point in found.points} == years
    assert bool(notes) == (found.time is None) == (years == {None})


def test_the_time_of_validation_comes_first(client, sales):
    stored = {**client._session.stored_model("plot_dated"), "validation_by": {"time": "opened"}}
    (found,) = residuals.sample(client._session, stored, sales, None, None, pytest.fail)
    assert found.time == "opened"


def test_the_command_takes_another_time(dsn, sales, tmp_path):
    path = tmp_path / "sales.svg"
    given = ["--source", sales, "--time", "id", "--output", str(path), "-o", "repeats=1"]
    assert main(["--dsn", dsn, "plot", "plot_dated", *given]) == 0
    assert "Residuals over time" in path.read_text() and "<!-- id -->" in path.read_text()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"time": "opend"}, 'no column "opend".*opened'),
        ({"time": "place"}, "type point, which cannot be the time"),
        ({"label": "price"}, 'the model has no label "price"'),
        ({"time": "id", "source": None}, "give their source too"),
    ],
)
def test_a_wrong_column_is_explained(client, sales, given, message):
    with pytest.raises(MadgpuError, match=message):
        client.plot("plot_dated", **{"source": sales, **given})
