"""The sections on how autofit uses several devices."""

from __future__ import annotations

import os
from typing import Any

from psycopg.types.json import Jsonb

import madgpu
from benchmarks import real_tables
from benchmarks.harness import Bench, Connection, Json, report, value
from benchmarks.raw_tables import fit_and_test

_NOISY_RULE = """
SELECT i AS id, i % 40 AS a, sin(i) AS x, (i % 40 < 15) <> (i % 11 = 0) AS y
FROM generate_series(1, {rows}) i"""
# Friedman's first regression problem, with a category that shifts the label.
_FRIEDMAN = """
SELECT *, 10 * sin(pi() * a * b) + 20 * (c - 0.5) ^ 2 + 10 * d + 5 * e + length(kind) * a
    + 3 * random() AS y
FROM (SELECT random() AS a, random() AS b, random() AS c, random() AS d, random() AS e,
    random() AS noise, repeat('k', 1 + (9 * random())::int) AS kind
    FROM generate_series(1, {rows})) AS t"""


def _autofit(connection: Connection, **options: Any) -> Json:
    call = "SELECT row_to_json(f) FROM madgpu.autofit('bench_model', 'raw', 'y', options := %s) f"
    return dict(value(connection, call, Jsonb({"seed": 1, "replace": True, **options})))


def _warm_up(connection: Connection, **options: Any) -> None:
    """Has the hosts import the framework, so that the first of two calls does not pay for both."""
    connection.execute(f"CREATE TEMP TABLE raw AS {_NOISY_RULE.format(rows=100)}")
    _autofit(connection, max_seconds=0.01, **options)
    connection.execute("DROP TABLE raw")


def busy_gpus(bench: Bench) -> None:
    """autofit with a simulated GPU for each of three segments, against one GPU"""
    segments = {} if bench.greenplum else {"workers": 3}
    for rows in (20_000, 200_000):
        with bench.configured(simulated_gpus=3), bench.connect() as connection:
            _warm_up(connection, **segments)
            connection.execute(f"CREATE TEMP TABLE raw AS {_NOISY_RULE.format(rows=rows)}")
            free = _autofit(connection, **segments)
            busy = value(connection, "SELECT sum(seconds) FROM madgpu.devices_used('bench_model')")
            latest = "SELECT gpu_seconds FROM madgpu.usage ORDER BY finished_at DESC LIMIT 1"
            leased = value(connection, latest)
            one = _autofit(connection, device="gpu", max_gpus=1, **segments)
        detail = f"{free['gpu_workers']} GPUs, {busy:.1f} of {leased:.1f} s"
        report(f"{rows} rows: idle share of the leased time", 1 - busy / leased, 0.25, detail)
        detail = f"{free['seconds']:.1f} s and {one['seconds']:.1f} s"
        report(f"{rows} rows: time against one GPU", free["seconds"] / one["seconds"], 1.05, detail)


def two_workers(bench: Bench) -> None:
    """autofit on two CPU workers of one thread each, against one such worker"""
    if bench.greenplum:
        print("needs PostgreSQL, where the number of workers can be chosen")
        return
    one_core = bench.configured(reserve_cores=len(os.sched_getaffinity(0)) - 1)
    with one_core, bench.connect() as connection:
        _warm_up(connection)
        connection.execute("SELECT setseed(0)")
        for name, rows in (("raw", 500_000), ("unseen", 100_000)):
            connection.execute(f"CREATE TEMP TABLE {name} AS {_FRIEDMAN.format(rows=rows)}")
        seconds, errors = [], []
        for workers in (1, 2):
            seconds.append(_autofit(connection, workers=workers)["seconds"])
            measured = "SELECT metrics FROM madgpu.evaluate('bench_model', 'unseen')"
            errors.append(value(connection, measured)["rmse"])
    detail = f"500,000 rows, {seconds[1]:.0f} s and {seconds[0]:.0f} s"
    report("two workers' time against one's", seconds[1] / seconds[0], 1 / 1.6, detail)
    detail = f"RMSE {errors[1]:.4f} and {errors[0]:.4f}"
    report("two workers' error against one's", errors[1] / errors[0], 1.01, detail)


def member_hopping(bench: Bench) -> None:
    """The error of autofit with four workers against one, on a large real table"""
    if bench.greenplum:
        print("needs PostgreSQL, where the number of workers can be chosen")
        return
    with bench.connect() as connection:
        client = madgpu.connect(connection, progress=False)
        options = {"seed": 0, "validation_by": "random"}
        one, four = (
            fit_and_test(client, real_tables.FLIGHTS, **options, workers=n) for n in (1, 4)
        )
    detail = f"flights, RMSE {four[1]:.3f} and {one[1]:.3f}"
    report("four workers' error against one's", four[1] / one[1], 1.01, detail)
