"""The sections on autofit."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import madgpu
from benchmarks import harness, real_tables
from benchmarks.harness import Bench, report
from benchmarks.real_tables import Table


def _against_trees(bench: Bench, tables: Sequence[Table], **options: Any) -> float:
    ratios, times = [], []
    with bench.connect() as connection:
        client = madgpu.connect(connection, progress=False)
        for table in tables:
            train, test = table.split()
            trees, own = table.trees_error(train, test), []
            for seed in range(bench.runs):
                fitted = client.autofit(
                    "bench_model", train, table.label, seed=seed, replace=True, **options
                )
                predicted = client.predict("bench_model", test)
                (model,) = client.query(
                    "SELECT * FROM madgpu.models WHERE model ~ 'bench_model'"
                ).to_dict("records")
                answers = predicted["probabilities" if table.classifies else "prediction"]
                own.append(table.error(test, answers, model["classes"]) / trees)
                times.append(fitted["seconds"])
            ratios.append(own)
            print(
                f"{table.name}: {len(train)} rows; trees {trees:.5g}; autofit against them, by "
                f"seed: {', '.join(f'{each:.3f}' for each in own)}; "
                f"{max(times[-bench.runs :]):.0f} s",
                flush=True,
            )
    every = [ratio for own in ratios for ratio in own]
    where = f"{fitted['cpu_workers'] + fitted['gpu_workers']} workers, {bench.runs} seeds"
    report("error against the trees, geometric mean", statistics.geometric_mean(every), 1.0, where)
    report("the worst table and seed", max(every), 1.15, where)
    report("the longest fit, in seconds", max(times), 180, where)
    return statistics.geometric_mean(every)


def trees(bench: Bench) -> None:
    """autofit beside HistGradientBoosting, on six real tables"""
    _against_trees(bench, real_tables.SIX)


def more_trees(bench: Bench) -> None:
    """autofit beside HistGradientBoosting, on eight other tables"""
    _against_trees(bench, real_tables.OTHERS)


def turns(bench: Bench) -> None:
    """autofit with three workers against one, on a large table"""
    if bench.greenplum:
        print("needs PostgreSQL, where the number of workers can be chosen")
        return
    one, three = (_against_trees(bench, [real_tables.FLIGHTS], workers=n) for n in (1, 3))
    report("three workers' error against one's", three / one, 1.03, "flights")


def ids(bench: Bench) -> None:
    """autofit on ten times the rows and ten times the distinct ids"""
    seconds = []
    for customers in (100_000, 1_000_000):
        with bench.connect() as connection:
            # A customer has two orders, and every hundredth is a regular with a hundred more.
            connection.execute(
                "CREATE TEMP TABLE orders AS SELECT 'c' || c AS customer, sin(i) AS x,"
                " date '2020-01-01' + i % 1000 AS day, sin(i) + (hashtext('c' || c) & 1) AS y FROM"
                " (SELECT i, CASE WHEN i % 3 = 0 THEN i / 3 % (n / 100) ELSE i / 3 END AS c"
                f" FROM (SELECT {customers} AS n) AS size, generate_series(0,"
                f" {3 * customers - 1}) AS i) AS t",
            )
            with harness.peak_memory() as peaks:
                fitted = madgpu.connect(connection, progress=False).autofit(
                    "bench_model", "orders", "y", seed=0, replace=True
                )
        seconds.append(fitted["seconds"])
        detail = (
            f"{fitted['seconds']:.0f} s, {fitted['epochs']} epochs, a worker of "
            f"{peaks['worker_mb']:.0f} MB, validation RMSE {fitted['val_metrics']['rmse']:.3f}"
        )
        report(f"{customers} ids: a database process's MB", peaks["database_mb"], 300, detail)
    report("time for ten times the size", seconds[1] / seconds[0], 11, "3 rows an id")
