"""What `load` takes from memory or from Parquet arrives exactly, or is refused."""

import subprocess
import sys
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from madgpu import MadgpuError

BIG = 2**53 + 1
NOON = datetime(2024, 2, 1, 12)
NOON_UTC = NOON.replace(tzinfo=timezone.utc)
DAYS = [date(2024, 1, day) for day in (1, 2, 3)]
NAN = float("nan")


@pytest.fixture
def column(client, table):
    """Loads values as a column, and returns those that the table then has."""

    def column(values, **options):
        client.load({"n": range(len(values)), "v": values}, table, **options)
        return [row["v"] for row in client.query(f"SELECT v FROM {table} ORDER BY n")]

    return column


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([BIG, None, NAN, pd.NA], [BIG, None, None, None]),
        ([BIG, 0.5], [Decimal(BIG), Decimal("0.5")]),
        ([2**70, -1], [Decimal(2**70), Decimal(-1)]),
        ([1, 0.5, NAN], [1.0, 0.5, NAN]),
        ([np.float32(0.5), 0.1], [0.5, 0.1]),
        ([Decimal("1.10"), Decimal("2.5"), 0.1], [Decimal("1.10"), Decimal("2.5"), Decimal("0.1")]),
        ([date(2024, 2, 1), NOON], [datetime(2024, 2, 1), NOON]),
        ([np.datetime64(NOON, "ns"), pd.Timestamp(NOON), pd.NaT], [NOON, NOON, None]),
        ([time(1, tzinfo=timezone.utc)], [time(1, tzinfo=timezone.utc)]),
        ([UUID(int=1), None], [UUID(int=1), None]),
        ([{"a": 1}, {"b": [np.int64(2)]}, "c", None], [{"a": 1}, {"b": [2]}, "c", None]),
        ([[BIG, 0.5]], [[Decimal(BIG), Decimal("0.5")]]),
        ([[0.5, NAN, None]], [[0.5, NAN, None]]),
        ([[date(2024, 2, 1), NOON]], [[datetime(2024, 2, 1), NOON]]),
        ([[[1], [2, 3]]], [[[1], [2, 3]]]),
        ([np.array([[BIG]]), np.array([[0.5]])], [[[Decimal(BIG)]], [[Decimal("0.5")]]]),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), [[1, None]]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (pd.Series([BIG, None], dtype="Int64").astype("category"), [BIG, None]),
        (pd.Series([pd.Period("2024Q2"), None]), [date(2024, 4, 1), None]),
        (pd.Series([pd.Period(NOON, "h")]), [NOON]),
        (pd.Series([pd.Period("2024")], dtype="category"), [date(2024, 1, 1)]),
        (pl.Series([{"a": 1, "b": DAYS[0]}]), [{"a": 1, "b": "2024-01-01"}]),
        (pl.Series([UUID(int=1)], dtype=pl.Object), [UUID(int=1)]),
        (pl.Series([2**100], dtype=pl.Int128), [Decimal(2**100)]),
        (pl.Series([["a"], None], dtype=pl.List(pl.Categorical)), [["a"], None]),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), [{"a": 1}]),
        (pa.array(['{"a": 1}'], pa.json_()), [{"a": 1}]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 1, 2), int)), [[[1, 1]]]),
    ],
    ids=lambda values: str(values)[:40],
)
def test_a_column_takes_the_type_that_holds_all_its_values(column, values, stored):
    # As text, so that types count and NaN equals NaN.
    assert repr(column(values)) == repr(stored)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([NOON, NOON_UTC], "give all of them a time zone, or none"),
        (pd.Series([NOON_UTC, NOON]), "give all of them a time zone, or none"),
        ([date(2024, 2, 1), NOON_UTC], "give all of them a time zone, or none"),
        ([NOON, 5], "no single SQL type"),
        ([timedelta(1), 5], "no single SQL type"),
        ([0.5, True], "no single SQL type"),
        (["a", b"a"], "no single SQL type"),
        ([pd.Timestamp(1)], "only microseconds"),
        (np.array([1], "timedelta64[ns]"), "only microseconds"),
        (pa.array([1], pa.time64("ns")), "only microseconds"),
        (pa.array([[1]], pa.list_(pa.timestamp("ns"))), "only microseconds"),
        (pa.array([2**60], pa.timestamp("s")), "check its unit"),
        (pa.array([[[1], [2, 3]]]), "the same length"),
        ([{1: "a"}], "the key 1 is not text"),
        ([{"a": NAN}], "JSON cannot hold"),
        (np.array([b"\xff"]), "not UTF-8"),
        (np.array(["a\0b"]), "0x00|NUL"),
        (np.ones((1, 1), np.longdouble), "up to 64 bits"),
        ({0: "a"}, "is a dict; give a list"),
        (pd.Series(pd.interval_range(0, 1)), "no SQL counterpart.* columns="),
    ],
    ids=lambda values: str(values)[:40],
)
def test_values_that_a_column_would_change_are_refused(column, values, message):
    with pytest.raises(MadgpuError, match=message):
        column(values)


@pytest.mark.parametrize(
    ("sql_type", "kept", "changed"),
    [
        ("real", [0.1, 1.2345678, 2.0**-30, float("inf")], 0.1 + 0.2),
        ("real", [2**24], 2**24 + 1),
        ("real[]", [[0.1, None]], [0.1 + 0.2]),
        ("float8", [2**60, None], BIG),
        ("float8", [Decimal("0.30000000000000004"), Decimal("0.1")], Decimal("0." + "1" * 25)),
        ("numeric(6, 2)", [1.25], 1.255),
        ("numeric(6, 2)", [Decimal("1.25")], Decimal("1.255")),
        ("timestamp(0)", [NOON], NOON.replace(microsecond=1)),
        ("timestamp", [NOON], NOON_UTC),
        ("time", [time(12)], NOON),
        ("date", [DAYS[0]], NOON),
    ],
)
def test_an_append_never_rounds(client, table, column, sql_type, kept, changed):
    client.query(f"CREATE TABLE {table} (n int, v {sql_type})")
    stored = column(kept, append=True)
    if sql_type in ("real", "float8"):
        number = np.dtype("f4" if sql_type == "real" else "f8").type
        stored, kept = ([v and number(v) for v in values] for values in (stored, kept))
    assert stored == kept
    with pytest.raises(MadgpuError, match=r"which would (round|drop the)"):
        column([changed], append=True)


@pytest.mark.parametrize("sql_type", ["numeric", "text"])
def test_an_appended_float_keeps_all_its_digits(client, table, column, sql_type):
    client.query(f"CREATE TABLE {table} (n int, v {sql_type})")
    stored = column([0.1 + 0.2, 0.1, 2.0], append=True)
    assert list(map(str, stored)) == ["0.30000000000000004", "0.1", "2"]


SPENT = {"spent": [1.5, 2.5, 3.5]}
MONTHS = pd.period_range("2024-01", periods=3, freq="M")
MONTH_STARTS = [date(2024, month, 1) for month in (1, 2, 3)]
INDEXED = {
    "named range": (
        pd.DataFrame(SPENT, index=pd.RangeIndex(1001, 1004, name="customer")),
        {"customer": [1001, 1002, 1003]},
    ),
    "days": (
        pd.DataFrame(SPENT, index=pd.date_range("2024-01-01", periods=3)),
        {"index": [datetime.combine(day, time()) for day in DAYS]},
    ),
    "months": (pd.DataFrame({**SPENT, "month": MONTHS}), {"month": MONTH_STARTS}),
    "index of months": (pd.DataFrame(SPENT, index=MONTHS), {"index": MONTH_STARTS}),
    "two levels": (
        pd.DataFrame(SPENT, index=[list("abc"), list("xyz")]),
        {"index": list("abc"), "index_2": list("xyz")},
    ),
    "also a column": (pd.DataFrame(SPENT).set_index("spent", drop=False), {}),
    "row numbers": (pd.DataFrame(SPENT, index=[9, 4, 7]), {}),
}


def as_parquet(frame, folder):
    frame.to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


ROUTES = [lambda frame, _: frame, lambda frame, _: pa.Table.from_pandas(frame), as_parquet]


@pytest.mark.parametrize("route", ROUTES, ids=["frame", "arrow", "parquet"])
@pytest.mark.parametrize("case", INDEXED)
def test_a_pandas_index_and_periods_arrive_by_every_route(client, table, tmp_path, case, route):
    frame, others = INDEXED[case]
    client.load(route(frame, tmp_path), table)
    rows = client.query(f"SELECT * FROM {table} ORDER BY spent")
    assert {name: [row[name] for row in rows] for name in rows[0]} == {**SPENT, **others}


@pytest.mark.parametrize("route", ROUTES, ids=["frame", "arrow", "parquet"])
def test_an_index_that_differs_from_its_namesake_is_refused(client, table, tmp_path, route):
    frame = pd.DataFrame(SPENT, index=pd.Index([9, 4, 7], name="spent"))
    with pytest.raises(MadgpuError, match='both named "spent"'):
        client.load(route(frame, tmp_path), table)


@pytest.mark.parametrize("route", ROUTES, ids=["frame", "arrow", "parquet"])
def test_a_source_gains_no_column_from_its_index(client, points, points_model, tmp_path, route):
    frame = points[:3].set_axis(pd.RangeIndex(3, name="customer"))
    assert "customer" not in client.predict(points_model, route(frame, tmp_path))[0]


def test_periods_are_read_in_a_process_that_has_not_used_pandas(client, dsn, table, tmp_path):
    path = as_parquet(INDEXED["months"][0], tmp_path)
    subprocess.run([sys.executable, "-m", "madgpu", "--dsn", dsn, "load", path, table], check=True)
    assert [row["month"] for row in client.query(f"TABLE {table} ORDER BY 1")] == MONTH_STARTS


def test_the_index_of_a_parquet_file_may_be_its_only_wanted_column(client, table, tmp_path):
    client.load(as_parquet(INDEXED["named range"][0], tmp_path), table, columns=["customer"])
    assert client.query(f"SELECT sum(customer) FROM {table}") == [{"sum": 3006}]


def test_sparks_far_dates_do_not_wrap_around(client, table, tmp_path):
    data = pa.table({"until": [datetime(9999, 12, 31)]})
    pq.write_table(data, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    client.load(tmp_path / "a.parquet", table)
    assert client.query(f"TABLE {table}") == data.to_pylist()


def test_polars_frames_load(client, table):
    assert client.load(pl.DataFrame({"x": [1, 2]}), table)["rows"] == 2
    with pytest.raises(MadgpuError, match=r"collect\(\)"):
        client.load(pl.LazyFrame({"x": [1, 2]}), table, replace=True)


def test_polars_and_streams_that_can_be_read_once_are_sources(client, points, table):
    many = pd.concat([points] * 4, ignore_index=True)
    frame = pl.from_pandas(many)
    client.fit(table, (frame.drop("Side"), frame.select("Side")), epochs=1)
    for rows in (3, len(many)):
        stream = pa.Table.from_pandas(many[:rows]).to_reader()
        expected = [row["confidence"] for row in client.predict(table, many[:rows])]
        for source in (stream, frame[:rows]):
            found = [row["confidence"] for row in client.predict(table, source)]
            assert found == pytest.approx(expected, abs=1e-5)
