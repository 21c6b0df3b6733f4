"""A little data is scored without a table, and one row by an expression."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest

import madgpu
from madgpu import MadgpuError


def through_a_table(client, *arguments, **named):
    return client.predict(*arguments, **named, device="cpu")


@pytest.mark.parametrize("keep", [None, "", ["up", "100% %s"]])
def test_it_gives_what_a_table_would_also_when_read_only(db, points, points_model, keep, capsys):
    client = madgpu.connect(db.connection)
    data = points[:20].assign(
        **{
            "100% %s": "it's",
            "when": pd.Timestamp("2024-03-04 05:06:07", tz="Asia/Kolkata"),
            "day": datetime.date(2024, 1, 2),
            "span": pd.Timedelta(hours=30),
            "exact": decimal.Decimal("1.10"),
            "blob": b"\0\xff",
            "single": np.float32(0.1),
            "listed": [[1.5, None]] * 20,
            "nothing": None,
        }
    )
    data.index += 100
    data.loc[103, "up"] = np.nan
    expected, said = through_a_table(client, points_model, data, keep=keep), capsys.readouterr()
    with db.connection.transaction():
        db.run("SET TRANSACTION READ ONLY")
        found = client.predict(points_model, data, keep=keep)
    assert capsys.readouterr() == said and "1 rows have a NULL" in said.err
    for each in (found, expected):
        each["probabilities"] = each["probabilities"].str[1]
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_predictions_have_their_labels_types(client, table):
    data = {"x": np.arange(24.0).reshape(6, 2, 2), "kind": [1, 2] * 3, "y": [[0.5, 1.5]] * 6}
    client.fit(table, data, ["kind", "y"], epochs=1)
    found, expected = client.predict(table, data), through_a_table(client, table, data)
    for row, wanted in zip(found, expected, strict=True):
        assert row == {name: pytest.approx(value, abs=1e-5) for name, value in wanted.items()}
        assert type(row["prediction_kind"]) is int


def test_a_model_too_large_for_the_scorers_goes_through_a_table(configure, client, points, table):
    client.fit(table, points[:8], "Side", epochs=1, hidden_units=[3000, 3000])
    configure(scoring_mb=64)
    with pytest.raises(MadgpuError, match="scoring_mb"):
        client.predict_class(table, points.iloc[0])
    assert len(client.predict(table, points[:3])) == 3


def test_one_row(client, points, points_model):
    (expected,) = through_a_table(client, points_model, points[:1])
    for row in (points.iloc[0], points.iloc[0].to_dict()):
        assert client.predict_class(points_model, row) == expected["prediction"]
        vector = client.predict_vector(points_model, row)
        assert vector == pytest.approx(expected["probabilities"], abs=1e-5)
        assert client.predict_probability(points_model, row, "right") == pytest.approx(vector[1])
    for missing in (None, np.nan, pd.NA):
        assert client.predict_class(points_model, {"Across, cm": np.int8(1), "up": missing}) is None
    with pytest.raises(MadgpuError, match="use predict_class"):
        client.predict_value(points_model, points.iloc[0])
    with pytest.raises(MadgpuError, match="predict takes many rows"):
        client.predict_class(points_model, points)


def test_pythons_values_are_read_as_a_table_would_hold_them(client, table):
    data = pd.DataFrame(
        {
            "when": pd.date_range("2024-01-01", periods=40, freq="31h", tz="Asia/Kolkata"),
            "span": pd.to_timedelta(np.arange(40), "h"),
            "flag": np.arange(40) % 2 == 0,
            "y": np.arange(40) % 3 == 0,
        }
    )
    client.fit(table, data, "y", epochs=1, encode={"when": "time", "span": "number"})
    expected = through_a_table(client, table, data)[7]["probabilities"][1]
    assert client.predict_probability(table, data.iloc[7], True) == pytest.approx(
        expected, abs=1e-5
    )
