"""From table to stored model, and from table to predictions."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from statistics import median

import numpy as np

from benchmarks import harness, madlib, workloads
from benchmarks.harness import Bench, Json, report
from benchmarks.workloads import WORKLOADS, Workload

_AGAINST_EXPORT = {"tabular": 0.55, "columns": 0.55, "images": 0.85, "convolutional": 1.0}
_PHASES = ("start", "load", "train", "merge", "store")


def _settings(workload: Workload) -> Json:
    return {
        "architecture": workload.architecture,
        "epochs": workload.epochs,
        "batch_size": workload.batch_size,
    }


def _madgpu(bench: Bench, workload: Workload, cold: bool) -> Json:
    if cold:
        bench.cool_down()
    with bench.connect() as connection:
        with harness.peak_memory() as peaks:
            result = harness.fit(connection, workload.table, **_settings(workload))
        sql = "SELECT (metrics->>'accuracy')::float8 FROM madgpu.evaluate('bench_model', %s)"
        accuracy = harness.value(connection, sql, f"{workload.table}_test")
    return {**result, "accuracy": accuracy, "peak_mb": peaks["worker_mb"], **peaks}


def training(bench: Bench) -> None:
    """Table to stored model: madgpu, the two scripts, the floor and MADlib."""
    for name in bench.chosen_workloads:
        workload = WORKLOADS[name]
        bench.load(workload)
        for prefix, (x, y) in zip(("", "test_"), workload.data()):
            np.save(bench.directory / f"{prefix}x.npy", x)
            np.save(bench.directory / f"{prefix}y.npy", y)
        contenders: dict[str, Callable[[], Json]] = {
            "madgpu, cold": functools.partial(_madgpu, bench, workload, cold=True),
            "madgpu, warm": functools.partial(_madgpu, bench, workload, cold=False),
            "export": functools.partial(bench.baseline, "export", name),
            "floor": functools.partial(bench.baseline, "floor", name),
        }
        if name != "convolutional":
            contenders["expert"] = functools.partial(bench.baseline, "expert", name)
        if bench.madlib_dsn and name in ("tabular", "images"):
            contenders["MADlib"] = functools.partial(madlib.run, bench.madlib_dsn, workload)
        # The contenders take turns, so that a slow spell of the machine affects all of them alike.
        rounds = [{who: run() for who, run in contenders.items()} for _ in range(bench.runs)]
        print(f"\n{name:14} total " + " ".join(f"{p:>6}" for p in _PHASES) + " peak MB accuracy")
        seconds = {}
        for who in contenders:
            runs = [each[who] for each in rounds]
            seconds[who] = median(run["seconds"] for run in runs)
            phases = [median(run["phases"].get(phase, 0) for run in runs) for phase in _PHASES]
            peak, accuracy = (median(run[key] for run in runs) for key in ("peak_mb", "accuracy"))
            figures = " ".join(f"{each:6.1f}" for each in (seconds[who], *phases))
            print(f"{who:13} {figures} {peak:7.0f} {accuracy:8.3f}")
        for ours, theirs, target in (
            ("madgpu, cold", "export", _AGAINST_EXPORT[name]),
            ("madgpu, cold", "floor", 1.1 if workload.shape == (28,) else 1.2),
            ("madgpu, cold", "expert", 1),
            ("madgpu, warm", "expert", 0.7 if workload.shape == (28,) else 0.85),
        ):
            if theirs in seconds:
                ratio = seconds[ours] / seconds[theirs]
                report(f"{ours}, against {theirs}", ratio, target, f"medians of {bench.runs}")


def loading(bench: Bench) -> None:
    """Loading a million rows of 28 values into a warm worker, against a binary COPY of them."""
    for name in ("tabular", "columns"):
        workload = WORKLOADS[name]
        bench.load(workload)
        settings = {"architecture": workload.architecture, "epochs": 1, "batch_size": 8192}
        with bench.connect() as connection:
            connection.execute(f"CREATE TEMP VIEW viewed AS SELECT * FROM {workload.table}")
            harness.fit(connection, f"{workload.table}_test", **settings)
            runs = [
                (
                    harness.fit(connection, workload.table, **settings)["phases"]["load"],
                    harness.fit(connection, "viewed", **settings)["phases"]["load"],
                    bench.baseline("copy", name)["seconds"],
                )
                for _ in range(bench.runs)
            ]
        table, view, copy = map(median, zip(*runs))
        for what, ours in ((name, table), (f"{name}, through a view", view)):
            report(f"loading, {what}", ours / copy, 0.6, f"{ours:.2f} s against {copy:.2f} s")


def prediction(bench: Bench) -> None:
    """predict into a table with a warm worker, against COPY out plus model.predict."""
    for name in ("tabular", "images"):
        workload = WORKLOADS[name]
        bench.load(workload)
        with bench.connect() as connection:
            harness.fit(
                connection, f"{workload.table}_test", **{**_settings(workload), "epochs": 1}
            )
            sql = "SELECT madgpu.predict('bench_model', %s, 'guesses', NULL, '{\"replace\": true}')"
            connection.execute(sql, [f"{workload.table}_test"])
            ours = harness.median_time(
                functools.partial(connection.execute, sql, [workload.table]), bench.runs
            )
        theirs = median(bench.baseline("predict", name)["seconds"] for _ in range(bench.runs))
        report(f"predict, {name}", ours / theirs, 3, f"{ours:.2f} s against {theirs:.2f} s")


def warm(bench: Bench) -> None:
    """A second small fit in a connection, and a search against separate fits."""
    with bench.connect() as connection:
        workloads.load(connection, "small", workloads.tabular(150)[0])
    pairs = []
    for _ in range(bench.runs):
        bench.cool_down()
        with bench.connect() as connection:
            pairs.append([harness.fit(connection, "small", epochs=1)["seconds"] for _ in range(2)])
    first, second = map(median, zip(*pairs))
    report("second fit", second / first, 0.3, f"{second:.2f} s after {first:.2f} s")

    rates, sizes = [0.001, 0.003, 0.01, 0.03], [[16], [64], [64, 32]]
    apart = 0.0
    for rate in rates:
        for units in sizes:
            with bench.connect() as connection:
                chosen = {"compile_params": f"learning_rate={rate}", "hidden_units": units}
                apart += harness.fit(connection, "small", validation_split=0.2, **chosen)["seconds"]
    space = json.dumps({"learning_rate": rates, "hidden_units": sizes})
    with bench.connect() as connection:
        sql = "SELECT * FROM madgpu.tune('bench_search', 'small', 'y', %s)"
        together = harness.timed(lambda: connection.execute(sql, [space]))
    report(
        "12 trials", together / apart, 0.5, f"{together:.1f} s against {apart:.1f} s for 12 fits"
    )
