"""Random tables of every type go in through each library, and come back as they were."""

from datetime import datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from psycopg.conninfo import make_conninfo

import madgpu

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
BIGINT = st.integers(-(2**63), 2**63 - 1)
# Greenplum's automatic ANALYZE overflows on the very largest doubles.
DOUBLE = st.floats(-1e307, 1e307)
MOMENT = st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1))
COLUMNS = [
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.int64(), BIGINT),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.float64(), DOUBLE),
    (pa.decimal128(30, 6), st.integers(-(10**27), 10**27).map(lambda n: Decimal(n).scaleb(-6))),
    (pa.string(), TEXT),
    (pa.dictionary(pa.int32(), pa.string()), st.sampled_from(["a", "NULL", ""])),
    (pa.binary(), st.binary(max_size=8)),
    (pa.date32(), st.dates()),
    (pa.time64("us"), st.times()),
    (pa.timestamp("us"), MOMENT),
    (pa.timestamp("us", "UTC"), MOMENT.map(lambda each: each.replace(tzinfo=timezone.utc))),
    (pa.duration("us"), st.timedeltas(timedelta(-100_000), timedelta(100_000))),
    (pa.list_(pa.int64()), st.lists(st.none() | BIGINT, max_size=3)),
    (pa.list_(pa.float64(), 2), st.lists(DOUBLE, min_size=2, max_size=2)),
    (pa.list_(pa.string()), st.lists(st.none() | TEXT, max_size=3)),
    (
        pa.struct({"a": pa.int64(), "b": pa.string()}),
        st.fixed_dictionaries({"a": BIGINT, "b": TEXT}),
    ),
]


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 4))
    columns = {"n": pa.array(range(rows))}
    for number, (arrow_type, values) in enumerate(COLUMNS):
        cells = draw(st.lists(values | st.none(), min_size=rows, max_size=rows))
        columns[f"c{number}"] = pa.array(cells, arrow_type)
    return pa.table(columns)


def as_parquet(table, folder):
    pq.write_table(table, folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


ROUTES = {
    "arrow": lambda table, _: table,
    "stream": lambda table, _: table.to_reader(max_chunksize=2),
    "parquet": as_parquet,
    "polars": lambda table, _: pl.from_arrow(table),
    "pandas": lambda table, _: table.to_pandas(types_mapper=pd.ArrowDtype),
    "dicts": lambda table, _: table.to_pylist(),
}


def comparable(rows):
    """A real comes back with its shortest digits, which mean the same float32."""
    return [{**row, "c4": row["c4"] and np.float32(row["c4"])} for row in rows]


@pytest.mark.parametrize("route", ROUTES)
def test_data_comes_back_as_it_went_in(dsn, table, tmp_path, route):
    options = "-c extra_float_digits=0 -c DateStyle=SQL,DMY -c TimeZone=Europe/Amsterdam"
    with madgpu.connect(make_conninfo(dsn, options=options)) as frames:
        lists = madgpu.connect(frames.connection, dataframes=False)
        everything = f"SELECT * FROM {table} ORDER BY n"

        def in_utc(rows):
            return [{**r, "c13": r["c13"] and r["c13"].astimezone(timezone.utc)} for r in rows]

        @seed(0)
        @settings(
            max_examples=10,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(tables())
        def round_trip(data):
            expected = comparable(data.to_pylist())
            frames.load(ROUTES[route](data, tmp_path), table, replace=True)
            assert comparable(in_utc(lists.query(everything))) == expected
            frames.load(frames.query(everything), table, replace=True)
            assert comparable(in_utc(lists.query(everything))) == expected

        round_trip()
