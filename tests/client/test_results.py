"""What `query` and `predict` return is exact or refused, and can be loaded again."""

import math
from decimal import Decimal

import pandas as pd
import pytest

import madgpu
from madgpu import MadgpuError


@pytest.fixture
def frames(db):
    return madgpu.connect(db.connection, progress=False)


def test_kept_ids_beside_a_null_come_back_whole(frames, points_model, table):
    ids = [1700000000000000001, 1700000000000000002, None]
    data = pd.DataFrame({"account": pd.array(ids), "Across, cm": 5.0, "up": [1.0, 2.0, 3.0]})
    frames.load(data, table)
    for source, options in [(table, {}), (data, {}), (data, {"device": "cpu"})]:
        found = frames.predict(points_model, source, keep="account, up", **options)
        assert found.sort_values("up")["account"].tolist() == [*ids[:2], pd.NA]


def test_a_dataframe_tells_null_from_nan_and_integers_from_floats(frames):
    found = frames.query(
        "SELECT x::float8, j::jsonb FROM"
        " (VALUES (1, 'NaN', '9007199254740993'), (2, NULL, '0.5')) v(n, x, j) ORDER BY n"
    )
    assert math.isnan(found["x"][0]) and found["x"][1] is pd.NA
    assert found["j"].tolist() == [9007199254740993, 0.5]


def test_numbers_in_json_keep_their_digits(client):
    [row] = client.query("SELECT '[0.1, 0.12345678901234567890123]'::jsonb AS j")
    assert row["j"] == [0.1, Decimal("0.12345678901234567890123")]


def test_two_columns_of_one_name_must_agree(client):
    assert client.query("SELECT 1 AS a, 1 AS a") == [{"a": 1}]
    with pytest.raises(MadgpuError, match='two different columns named "a"'):
        client.query("SELECT 1 AS a, 2 AS a")


def test_a_month_is_not_taken_for_thirty_days(client):
    with pytest.raises(MadgpuError, match=r'"1 mon" has months.* cast its column to text'):
        client.query("SELECT interval '1 month'")


# Each value's SQL, and the type of its column after it has been returned and loaded again.
RETURNED = {
    """'{"plan": "pro", "n": [1, 0.12345678901234567890123]}'::jsonb""": "jsonb",
    """'[1, "two", [3]]'::jsonb""": "jsonb",
    """'[1, 2]'::jsonb""": "bigint[]",
    "md5('a')::uuid": "uuid",
    "ARRAY[md5('a')::uuid, NULL]": "uuid[]",
    "9007199254740993": "bigint",
    "123456789012345678901234567890.10": "numeric",
    "'NaN'::numeric": "numeric",
    "0.1::real": "double precision",
    "ARRAY[[0.1, 'NaN'], [NULL, 3]]::real[]": "double precision[]",
    "'10:00+02'::timetz": "timetz",
    "'0001-01-01 00:00:00.000001'::timestamp": "timestamp",
    "'2024-10-27 01:30Z'::timestamptz": "timestamptz",
    "'100000 days 0.000001 seconds'::interval": "interval",
    "'192.0.2.1/24'::inet": "inet",
    "'192.0.2.0/24'::cidr": "cidr",
    "int4range(1, 5)": "text",
    "decode('00ff', 'hex')": "bytea",
    "true": "boolean",
    "'{}'::integer[]": "text[]",
}


@pytest.mark.parametrize("dataframes", [True, False])
def test_returned_rows_can_be_loaded_again(db, table, dataframes):
    client = madgpu.connect(db.connection, dataframes=dataframes)
    values = ", ".join(f"CASE WHEN n = 1 THEN {sql} END AS c{i}" for i, sql in enumerate(RETURNED))
    db.run(f"CREATE TABLE {table} AS SELECT n, {values} FROM generate_series(1, 2) n")
    rows = client.query(f"SELECT * FROM {table} ORDER BY n")
    client.load(rows, table, append=True)
    copies = db.column(f"SELECT count(*) FROM {table} t GROUP BY t::text")
    assert copies == [2, 2]
    types = client.load(rows, table, replace=True)["columns"]
    assert list(types.values()) == ["bigint", *RETURNED.values()]


def test_returned_rows_can_be_scored(client, points_model):
    rows = client.query(
        """SELECT 5 AS "Across, cm", 0 AS up, '{"a": [1]}'::jsonb AS settings,"""
        " md5('a')::uuid AS id"
    )
    for options in ({}, {"device": "cpu"}):
        [found] = client.predict(points_model, rows, **options)
        assert (found["settings"], found["id"]) == ({"a": [1]}, rows[0]["id"])
