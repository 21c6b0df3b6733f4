"""The sections on autofit."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import madgpu
from benchmarks import harness, real_tables
from benchmarks.harness import Bench, Json, report
from benchmarks.real_tables import Table


def fit_and_test(client: Any, table: Table, **options: Any) -> tuple[Json, float]:
    """Returns autofit's row, and the model's error on the table's test rows."""
    train, test = table.split()
    fitted = client.autofit("bench_model", train, table.label, replace=True, **options)
    predicted = client.predict("bench_model", test)
    listed = client.query("SELECT classes FROM madgpu.models WHERE model ~ 'bench_model'")
    answers = predicted["probabilities" if table.classifies else "prediction"]
    return fitted, table.error(test, answers, listed["classes"][0])


def _against_trees(bench: Bench, tables: Sequence[Table]) -> None:
    of_trees, of_catboost, times = [], [], []
    with bench.connect() as connection:
        client = madgpu.connect(connection, progress=False)
        for table in tables:
            rows = table.split()
            runs = [fit_and_test(client, table, seed=seed) for seed in range(bench.runs)]
            error = statistics.geometric_mean(error for _, error in runs)
            of_trees.append(error / table.trees_error(*rows))
            of_catboost.append(error / table.catboost_error(*rows))
            times.append(max(fitted["seconds"] for fitted, _ in runs))
            print(
                f"{table.name}: {len(rows[0])} rows; {of_trees[-1]:.3f} of HistGradientBoosting, "
                f"{of_catboost[-1]:.3f} of CatBoost; {times[-1]:.0f} s",
                flush=True,
            )
    where = f"{len(tables)} tables, {bench.runs} seeds"
    report("error against HistGradientBoosting", statistics.geometric_mean(of_trees), 0.97, where)
    report("error against CatBoost", statistics.geometric_mean(of_catboost), 0.98, where)
    report("the worst table against HistGradientBoosting", max(of_trees), 1.06, where)
    report("the longest fit, in seconds", max(times), 180, where)


def trees(bench: Bench) -> None:
    """autofit beside boosted trees, on the tables that had no part in its design"""
    _against_trees(bench, real_tables.SET_ASIDE)


def design_tables(bench: Bench) -> None:
    """autofit beside boosted trees, on the tables that it was designed on"""
    _against_trees(bench, real_tables.DESIGN)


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
