"""Loading from Parquet, .npz and memory, and what a load does to its table."""

from datetime import date, datetime, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from madgpu import MadgpuError


@pytest.fixture
def stored(client, table):
    return lambda: client.query(f"SELECT * FROM {table} ORDER BY 1")


def test_a_dataframe_keeps_its_types_and_its_named_index(client, table, stored):
    frame = pd.DataFrame(
        {
            "id": [1, 2],
            "Count": pd.array([7, None], dtype="Int32"),
            "size": [0.5, np.nan],
            "kind": pd.Categorical(["a", None]),
            "flag": [True, False],
            "at": pd.to_datetime(["2024-02-01 10:00:00.000001000", None], utc=True),
            "vector": [np.array([1.5, 2.5]), np.array([3.5])],
            "image": [np.eye(2, dtype=np.uint8), None],
        }
    ).set_index("id")
    assert client.load(frame, table)["columns"] == {
        "id": "bigint",
        "Count": "integer",
        "size": "double precision",
        "kind": "text",
        "flag": "boolean",
        "at": "timestamptz",
        "vector": "double precision[]",
        "image": "smallint[]",
    }
    at = datetime(2024, 2, 1, 10, 0, 0, 1, tzinfo=timezone.utc)
    assert [list(row.values()) for row in stored()] == [
        [1, 7, 0.5, "a", True, at, [1.5, 2.5], [[1, 0], [0, 1]]],
        [2, None, None, None, False, None, [3.5], None],
    ]


def test_parquet_keeps_its_values(client, table, stored, tmp_path):
    columns = {
        "id": pa.array([1, 2], pa.uint8()),
        "hash": pa.array([2**64 - 1, 0], pa.uint64()),
        "price": [Decimal("1.10"), None],
        "day": [date(2024, 2, 1), None],
        "grid": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        "gaps": [[1.5, None], None],
        "tags": [["a", "b"], []],
    }
    pq.write_table(pa.table(columns), tmp_path / "misnamed.csv")
    client.load(tmp_path / "misnamed.csv", table)
    assert stored() == pa.table(columns).to_pylist()


def test_the_unnamed_index_that_pandas_saves_is_not_a_column(client, table, tmp_path):
    pd.DataFrame({"a": [1, 2, 3]}, index=[9, 4, 7]).to_parquet(tmp_path / "a.parquet")
    assert list(client.load(tmp_path / "a.parquet", table)["columns"]) == ["a"]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", ">i4", "uint32", "uint64", "float16", "float64"]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_npz_arrays_of_any_rank_become_array_columns(client, table, stored, tmp_path, dtype, order):
    images = np.arange(3 * 2 * 4 * 3).reshape(3, 2, 4, 3).astype(dtype, order=order)
    np.savez_compressed(tmp_path / "a.npz", n=np.arange(3), image=images, name=["a", "bé", "c"])
    client.load(tmp_path / "a.npz", table)
    assert [row["image"] for row in stored()] == images.tolist()
    assert [row["name"] for row in stored()] == ["a", "bé", "c"]


def test_rows_stay_together_across_batches(client, table, tmp_path):
    numbers = np.arange(700)
    np.savez(tmp_path / "a.npz", n=numbers, wide=np.repeat(numbers[:, None], 1000, axis=1))
    client.load(tmp_path / "a.npz", table)
    matching = client.query(f"SELECT count(DISTINCT n) FROM {table} WHERE n = ALL(wide)")
    assert matching == [{"count": 700}]


def test_npz_arrays_of_different_lengths_must_be_chosen(client, table, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.ones((3, 2)), y_train=np.ones(3), y_test=np.ones(2))
    with pytest.raises(MadgpuError, match=r"y_test \(2,\).* columns="):
        client.load(tmp_path / "a.npz", table)
    assert client.load(tmp_path / "a.npz", table, columns=["x_train", "y_train"])["rows"] == 3


def test_pickled_arrays_are_refused(client, table, tmp_path):
    np.savez(tmp_path / "a.npz", things=np.array([{"a": 1}], dtype=object))
    with pytest.raises(MadgpuError, match="pickled"):
        client.load(tmp_path / "a.npz", table)


@pytest.mark.parametrize("name", ["a.npz", "a.parquet"])
def test_a_cut_off_file_is_named(client, table, tmp_path, name):
    np.savez(tmp_path / "a.npz", a=np.arange(100))
    pq.write_table(pa.table({"a": np.arange(100)}), tmp_path / "a.parquet")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:300])
    with pytest.raises(MadgpuError, match=f"{name} is not a whole"):
        client.load(tmp_path / name, table)


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ((np.array([[1, 2]]), np.array([[5]])), [{"x": [1, 2], "y": 5}]),
        ({"a": [1], "b": np.array(["t"], dtype=object)}, [{"a": 1, "b": "t"}]),
        ([{"a": 1}, {"a": 2, "b": "t"}], [{"a": 1, "b": None}, {"a": 2, "b": "t"}]),
        (np.array([(1, 0.5)], dtype=[("a", "i4"), ("b", "f4")]), [{"a": 1, "b": 0.5}]),
        (pa.table({"a": [1]}), [{"a": 1}]),
    ],
)
def test_other_forms_of_data(client, table, stored, data, rows):
    client.load(data, table)
    assert stored() == rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1, "two"]}, '"a" has no single SQL type'),
        ({"a": [1, 2], "b": [1]}, "one entry a row"),
        ({"a": np.ones(2, dtype=complex)}, "no SQL counterpart"),
        ({"a": [object()]}, "no SQL counterpart"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), '2 columns named "a"'),
        (pd.DataFrame(np.ones((1, 1601))), "as one array"),
        (42, "cannot load a int"),
    ],
)
def test_data_that_fits_no_table_is_explained(client, table, data, message):
    with pytest.raises(MadgpuError, match=message):
        client.load(data, table)


def test_an_existing_table_is_replaced_only_on_request_and_on_success(client, table, stored):
    client.load({"id": [1]}, table)
    with pytest.raises(MadgpuError, match="already exists; use replace=True"):
        client.load({"id": [2]}, table)
    with pytest.raises(MadgpuError, match=r"\(id\)=\(3\) already exists"):
        client.load({"id": [3, 3]}, table, replace=True, key="id")
    assert stored() == [{"id": 1}]
    client.load({"id": [4]}, table, replace=True)
    assert stored() == [{"id": 4}]


def test_append_follows_the_types_of_the_table(client, table, stored, tmp_path):
    client.query(f"CREATE TABLE {table} (id int, version varchar(4), price numeric, extra int)")
    path = tmp_path / "a.csv"
    path.write_text("Price,ID,Version\n0.1,1,1.10\n")
    client.load(path, table, append=True)
    for row, message in [("1,2.5,a", "would round 2.5"), ("1,2,longer", "too long")]:
        path.write_text(f"price,id,version\n{row}\n")
        with pytest.raises(MadgpuError, match=message):
            client.load(path, table, append=True)
    with pytest.raises(MadgpuError, match='did you mean "price"'):
        client.load({"prize": [1]}, table, append=True)
    assert stored() == [{"id": 1, "version": "1.10", "price": Decimal("0.1"), "extra": None}]


def test_append_creates_a_missing_table_and_then_adds_to_it(client, table, stored):
    for number in (1, 2):
        client.load({"id": [number], "v": np.ones((1, 2))}, table, append=True)
    assert [row["id"] for row in stored()] == [1, 2]


def test_table_names_follow_sql_rules_and_stay_text(client):
    name = 'PG_TEMP."100% ""odd"".name; --"'
    client.load({"a": [1]}, name)
    client.load({"a": [1.0]}, name, append=True)
    assert client.query(f"SELECT count(*) FROM {name}") == [{"count": 2}]
    client.query(f"DROP TABLE {name}")
    with pytest.raises(MadgpuError, match="not a table name"):
        client.load({"a": [1]}, "a; DROP TABLE b")


def test_rows_spread_over_segments_whatever_the_first_column(client, db, table):
    if not db.greenplum:
        pytest.skip("needs Greenplum")
    client.load({"label": [1] * 200}, table)
    assert db.value(f"SELECT count(DISTINCT gp_segment_id) FROM {table}") > 1
