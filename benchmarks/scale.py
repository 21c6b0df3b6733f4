"""More rows, more workers and larger models."""

from __future__ import annotations

import json
import os
from statistics import mean

from benchmarks import harness, workloads
from benchmarks.harness import Bench, Connection, report, value
from benchmarks.workloads import WORKLOADS, perceptron, sequential
from madgpu.cli.demo import load_digits

_SEEDS = (1, 2, 3)
_DIGITS = {"hidden_units": [256, 128], "batch_size": 50, "validation": "digits_test"}


def rows(bench: Bench) -> None:
    """Ten times the rows, with a cache that the larger table does not fit."""
    workload, cache_mb = WORKLOADS["tabular"], 128
    settings = {"architecture": workload.architecture, "batch_size": 256, "epochs": 1}
    results = {}
    for count in (1_000, 500_000, 5_000_000):
        with bench.connect() as connection:
            workloads.load(connection, "many", workloads.tabular(count)[0])
            connection.execute(
                "SELECT madgpu.configure_host('*', %s)", [f'{{"cache_mb": {cache_mb}}}']
            )
            with harness.peak_memory() as peaks:
                # A small fit comes first, or the framework's import would make the ratio look
                # better.
                connection.execute("CREATE TEMP VIEW few AS SELECT * FROM many LIMIT 999")
                harness.fit(connection, "few", **settings)
                results[count] = {**harness.fit(connection, "many", **settings)}
            results[count].update(peaks)
            connection.execute("DROP TABLE many CASCADE; SELECT madgpu.configure_host('*', '{}')")
    tiny, small, large = results.values()
    detail = f"{large['seconds']:.1f} s against {small['seconds']:.1f} s"
    report("ten times the rows", large["seconds"] / small["seconds"], 11, detail)
    report("database process, private MB", large["database_mb"], 300, "5,000,000 rows")
    detail = f"{large['worker_mb']:.0f} MB, {tiny['worker_mb']:.0f} MB with 1,000 rows"
    report(
        "worker beyond the framework, MB", large["worker_mb"] - tiny["worker_mb"], cache_mb, detail
    )


def _accuracy(connection: Connection, source: str, **options: object) -> float:
    fits = (harness.fit(connection, source, "digit", seed=s, **_DIGITS, **options) for s in _SEEDS)
    return mean(float(fit["val_metrics"]["accuracy"]) for fit in fits)


def accuracy(bench: Bench) -> None:
    """Many workers against one, on 4,000 MNIST digits, as the mean of three seeds."""
    with bench.connect() as connection:
        load_digits(connection)
        several: dict[str, object] = {"workers": 8}
        sources, alone = ["digits_train"], "digits_train"
        if bench.greenplum:
            several, alone = {}, "digits_together"
            connection.execute(
                "CREATE TABLE digits_together AS SELECT 0 AS id, pixels, digit FROM digits_train"
                " DISTRIBUTED BY (id); CREATE TABLE digits_by_label AS SELECT * FROM"
                " digits_train DISTRIBUTED BY (digit)"
            )
            sources.append("digits_by_label")
        one = _accuracy(connection, alone)

        def compare(what: str, many: float, points: float) -> None:
            workers = value(connection, "SELECT count(*) FROM madgpu.devices_used('bench_model')")
            detail = f"{many:.4f} against {one:.4f}"
            report(f"points lost, {what}, {workers} workers", 100 * (one - many), points, detail)

        for source in sources:
            compare(source, _accuracy(connection, source, **several), 1.5)
        compare("hop", _accuracy(connection, sources[-1], strategy="hop", **several), 1.5)
        if bench.greenplum:
            sql = (
                "SELECT (val_metrics->>'accuracy')::float8 FROM madgpu.tune('bench_model',"
                " 'digits_train', 'digit', '{\"hidden_units\": [[256, 128]]}', batch_size := 50,"
                " validation := 'digits_test', options := %s)"
            )
            options = (json.dumps({"seed": seed, "replace": True}) for seed in _SEEDS)
            compare("hopped trial", mean(value(connection, sql, each) for each in options), 1)


def images(bench: Bench) -> None:
    """Many workers against one, on the 60,000 images with default settings; three seeds."""
    bench.load(WORKLOADS["images"])
    with bench.connect() as connection:
        alone, several = "images", {"workers": 8}
        if bench.greenplum:
            alone, several = "images_together", {}
            connection.execute(
                f"CREATE TABLE {alone} AS SELECT 0 AS id, x, y FROM images DISTRIBUTED BY (id)"
            )

        def accuracy_of(source: str, **options: object) -> float:
            common = {"features": "x", "validation": "images_test", **options}
            fits = (harness.fit(connection, source, seed=seed, **common) for seed in _SEEDS)
            return mean(float(fit["val_metrics"]["accuracy"]) for fit in fits)

        one, many = accuracy_of(alone), accuracy_of("images", **several)
        workers = value(connection, "SELECT count(*) FROM madgpu.devices_used('bench_model')")
    detail = f"{many:.4f} against {one:.4f}"
    report(f"points lost, {workers} workers", 100 * (one - many), 0.5, detail)


def large(bench: Bench) -> None:
    """One round of a 600 MB model."""
    with bench.connect() as connection, harness.peak_memory() as peaks:
        workloads.load(connection, "large_rows", workloads.tabular(96)[0])
        network = sequential((28,), perceptron(12_600, 12_500, 2))
        several = {} if bench.greenplum else {"workers": 2}
        settings = {"architecture": network, "compile_params": "optimizer='sgd'", "epochs": 1}
        fit = harness.fit(connection, "large_rows", **settings, **several)
        size = value(connection, "SELECT sum(length(data)) FROM bench_model") / 2**20
    phases = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in fit["phases"].items())
    report(f"database process with a {size:.0f} MB model, MB", peaks["database_mb"], 300, phases)


def placement(bench: Bench) -> None:
    """device_map, a plan for 1,000 segments, and how soon a freed GPU is granted again."""
    gpus = [{"name": "T4", "memory_mb": 16000}] * 4
    cluster = {
        "segments": [{"content": i, "hostname": f"h{i % 250}"} for i in range(1000)],
        "hosts": {
            f"h{h}": {
                "cores": 32,
                "gpus": [{**g, "uuid": f"GPU-{h}-{i}"} for i, g in enumerate(gpus)],
            }
            for h in range(250)
        },
    }
    with bench.connect() as connection:
        first = harness.timed(lambda: connection.execute("SELECT * FROM madgpu.device_map()"))
        later = harness.median_time(
            lambda: connection.execute("SELECT * FROM madgpu.device_map()"), 9
        )
        report("device_map, s", later, 0.5, f"{first:.2f} s as a connection's first call")
        sql, described = "SELECT count(*) FROM madgpu.plan_devices(%s)", json.dumps(cluster)
        seconds = harness.median_time(lambda: connection.execute(sql, [described]), 9)
        report(
            "plan for 1,000 segments, s", seconds, 0.1, f"through SQL, on {os.cpu_count()} cores"
        )
    report(
        "freed GPU granted again, s", _hand_over(bench), 1, "from a cancel to the next job's start"
    )


def _hand_over(bench: Bench) -> float:
    with bench.connect() as watcher, bench.connect() as first, bench.connect() as second:
        workloads.load(watcher, "queue_rows", workloads.tabular(96)[0])
        watcher.execute("SELECT madgpu.configure_host('*', '{\"simulated_gpus\": 1}')")

        def wait_until(connection: Connection, condition: str) -> None:
            sql = f"SELECT count(*) FROM madgpu.jobs WHERE pid = %s AND {condition}"
            while not value(
                watcher, sql + " AND pg_sleep(0.01) IS NOT NULL", connection.info.backend_pid
            ):
                pass

        for name, connection, state in (("a", first, "epoch > 0"), ("b", second, "reason > ''")):
            call = f"fit('queue_{name}', 'queue_rows', 'y', epochs := 1000000)"
            connection.execute("SET client_min_messages = error")
            connection.pgconn.send_query(f"SELECT madgpu.{call}".encode())
            wait_until(connection, state)
        first.cancel_safe()
        seconds = harness.timed(lambda: wait_until(second, "state = 'running'"))
        watcher.execute("SELECT madgpu.configure_host('*', '{}')")
        first.close()
        second.close()
    return seconds
