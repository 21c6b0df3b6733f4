"""Values come back exact under any settings of the server, and those settings stay as they were."""

import json
from datetime import date, datetime, timedelta, timezone

import numpy as np
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import madgpu
from madgpu import MadgpuError
from madgpu.cli.main import main
from madgpu.client.exact_numbers import shortest_real

UNUSUAL = {
    "extra_float_digits": "0",
    "DateStyle": "German, DMY",
    "IntervalStyle": "iso_8601",
    "bytea_output": "escape",
    "array_nulls": "off",
    "standard_conforming_strings": "off",
}
ROW = {
    "double": 0.1 + 0.2,
    "single": 1.2345678,
    "tenth": 0.1,
    "singles": [1.2345678, None],
    "moment": datetime(2024, 2, 1, 10, 0, 0, 1, timezone.utc),
    "day": date(2024, 2, 1),
    "span": timedelta(days=-1, microseconds=5),
    "blob": b"\\\0\xff",
    "words": ["a\\b", None, "NULL"],
}
SELECT_ROW = (
    "SELECT %s::float8 AS double, %s::real AS single, %s::real AS tenth, %s::real[] AS singles,"
    " %s AS moment, %s AS day, %s AS span, %s AS blob, %s::text[] AS words"
)


def with_settings(dsn, settings):
    options = (f"-c {name}={value.replace(' ', '')}" for name, value in settings.items())
    return make_conninfo(dsn, options=" ".join(options))


def settings_of(connection):
    return {name: connection.execute(f"SHOW {name}").fetchone()[0] for name in UNUSUAL}


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_query_is_exact_and_leaves_the_callers_settings(dsn, autocommit):
    with psycopg.connect(with_settings(dsn, UNUSUAL), autocommit=autocommit) as connection:
        client = madgpu.connect(connection, dataframes=False)
        assert client.query(SELECT_ROW, *ROW.values()) == [ROW]
        assert client.query("SELECT '01.02.2024'::date AS day") == [{"day": date(2024, 2, 1)}]
        assert settings_of(connection) == UNUSUAL
        with pytest.raises(MadgpuError, match="division by zero"):
            client.query("SELECT 1 / 0")
        assert settings_of(connection) == UNUSUAL
        connection.commit()
        assert settings_of(connection) == UNUSUAL


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_query_may_read_and_change_those_settings(dsn, autocommit):
    with psycopg.connect(with_settings(dsn, UNUSUAL), autocommit=autocommit) as connection:
        client = madgpu.connect(connection, dataframes=False)
        assert client.query("SHOW extra_float_digits") == [{"extra_float_digits": "0"}]
        client.query("SET IntervalStyle = postgres")
        client.query("SELECT set_config('extra_float_digits', '-1', false)")
        changed = {**UNUSUAL, "IntervalStyle": "postgres", "extra_float_digits": "-1"}
        assert settings_of(connection) == changed
        connection.commit()
        assert settings_of(connection) == changed


def test_a_load_is_exact(dsn, table):
    with madgpu.connect(with_settings(dsn, UNUSUAL), dataframes=False) as client:
        client.load([ROW], table)
        client.query(f"ALTER TABLE {table} ALTER single TYPE real")
        client.load([ROW], table, append=True)
        assert client.query(f"SELECT * FROM {table}") == [ROW, ROW]


def test_text_is_exact_on_a_connection_with_another_encoding(dsn, db, table):
    row = {"word": "Köln", "words": ["Köln"], "keyed": {"city": "Köln"}}
    with psycopg.connect(dsn, client_encoding="LATIN1") as connection:
        client = madgpu.connect(connection, dataframes=False)
        client.load([row], table)
        assert client.query(f"SELECT * FROM {table}") == [row]
        assert connection.execute("SHOW client_encoding").fetchone() == ("LATIN1",)
    assert db.rows(f"SELECT * FROM {table}") == [row]


def test_predictions_and_reports_are_exact(dsn, points, points_model, table, capsys):
    kept = {name: ROW[name] for name in ("double", "moment", "day", "span")}
    rows = [{**row, **kept} for row in points[:5].to_dict("records")]

    def answers(client):
        return [
            client.predict(points_model, rows),
            sorted(client.predict(points_model, table), key=lambda row: row["confidence"]),
            client.predict_vector(points_model, rows[0]),
            client.predict_probability(points_model, rows[0], "right"),
            client.thresholds(points_model, table),
            client.history(points_model),
        ]

    few_digits = {name: UNUSUAL[name] for name in ("DateStyle", "IntervalStyle")}
    few_digits = with_settings(dsn, {**few_digits, "extra_float_digits": "0"})
    with madgpu.connect(few_digits, dataframes=False) as client:
        client.load(rows, table)
        found = answers(client)
        client.query("SET extra_float_digits = 3")
        assert found == answers(client)
    assert all(row.items() >= kept.items() for row in found[0] + found[1])

    capsys.readouterr()
    assert main(["--dsn", few_digits, "predict", points_model, table, "--json"]) == 0
    printed = sorted(json.loads(capsys.readouterr().out), key=lambda row: row["confidence"])
    for name in ("double", "probabilities"):
        assert [row[name] for row in printed] == [row[name] for row in found[1]]


def test_a_real_has_the_digits_that_numpy_gives_it():
    bits = np.random.default_rng(0).integers(2**23, 0x7F800000, 5000, dtype=np.uint32)
    for real in [*bits.view(np.float32), np.finfo(np.float32).max]:
        assert shortest_real(float(f"{real:.9g}")) == float(str(real))
