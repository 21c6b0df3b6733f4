"""Predictions inside a query: the default network on a table of 28 columns."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import subprocess
import time
from pathlib import Path
from statistics import median

from benchmarks import bare_scoring, harness, workloads
from benchmarks.harness import Bench, Connection, report, timed, value

_ROWS = 100_000
# The run must last much longer than each connection takes to import madgpu.
_CONNECTIONS, _SECONDS = 50, 40
_ALL = "SELECT avg(madgpu.predict_probability('bench_model', s, '1')) FROM scored s"
_ALL_BARE = "SELECT avg(bare_probability(to_json(s))) FROM scored s"
_BY_KEY = "SELECT madgpu.predict_class('bench_model', s) FROM scored s WHERE id = {}"
_BY_JSON = "SELECT madgpu.predict_class('bench_model', %s::jsonb)"


def _scoring_processes() -> list[Path]:
    return [path for path, command in harness.processes() if b"madgpu.scorer." in command]


def _prepare(connection: Connection) -> None:
    connection.execute("DROP TABLE IF EXISTS scored")
    workloads.load(connection, "scored", workloads.tabular(_ROWS)[0], scalar_columns=True)
    connection.execute("ALTER TABLE scored ADD id serial; CREATE INDEX ON scored (id)")
    connection.execute("ANALYZE scored")


def _first_row(bench: Bench, seed: int) -> float:
    """Times the first row when no scoring process is running and no host has seen the weights."""
    with bench.connect() as connection:
        harness.fit(connection, "scored", epochs=1, batch_size=1024, seed=seed)
    deadline = time.monotonic() + 60
    while _scoring_processes():
        if time.monotonic() > deadline:
            raise RuntimeError("something else on this machine is using madgpu; stop it")
        time.sleep(0.2)
    started = time.monotonic()
    with bench.connect() as connection:
        value(connection, _BY_KEY.format(1))
        return time.monotonic() - started


def _one_row(connection: Connection) -> None:
    row = json.dumps(value(connection, "SELECT to_json(s) FROM scored s WHERE id = 1"))
    statements = {
        "nothing": ("SELECT 1", None),
        "JSON": (_BY_JSON, [row]),
        "a table's row, by its key": (_BY_KEY.format("%s"), [1]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(10):
        for name, (sql, parameters) in statements.items():
            for _ in range(200):
                started = time.monotonic()
                connection.execute(sql, parameters, prepare=True).fetchall()
                seconds[name].append(time.monotonic() - started)
    nothing = median(seconds.pop("nothing"))
    for name, own in seconds.items():
        detail = f"{median(own) * 1e3:.3f} ms against {nothing * 1e3:.3f} ms"
        report(f"one row of {name}, against SELECT 1", median(own) / nothing, 20, detail)


def _proportional_mb(process: Path) -> float:
    """A page that several processes share counts in part for each."""
    with contextlib.suppress(OSError):
        return int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
    return 0


def _many_connections(bench: Bench) -> None:
    script = bench.directory / "score.sql"
    script.write_text(f"\\set id random(1, {_ROWS})\n{_BY_KEY.format(':id')};\n")
    options = f"--no-vacuum --protocol=prepared --client={_CONNECTIONS} --time={_SECONDS}"
    command = ["pgbench", *options.split(), f"--file={script}", bench.dsn]
    ours = theirs = 0.0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as pgbench:
        while pgbench.poll() is None:
            backends = [p for p, c in harness.processes() if re.match(b"postgres: .*_bench_", c)]
            ours = max(ours, sum(map(_proportional_mb, _scoring_processes())))
            theirs = max(theirs, sum(map(_proportional_mb, backends)))
            time.sleep(1)
        output = pgbench.communicate()[0]
    errors = output.count("aborted in command")
    if not (rate := re.search(r"tps = ([0-9]+)", output)):
        raise RuntimeError(f"pgbench failed:\n{output}")
    report(f"errors of {_CONNECTIONS} connections", errors, 0, f"{rate[1]} statements a second")
    detail = f"the server's own processes for those connections have {theirs:.0f} MB"
    report("MB of madgpu's processes", ours, 1024, detail)


def expressions(bench: Bench) -> None:
    """Predictions inside a query."""
    with bench.connect() as connection:
        _prepare(connection)
    with bench.configured(scoring_idle_seconds=1):
        seconds = [_first_row(bench, seed) for seed in range(bench.runs)]
    report("seconds to a new connection's first row", median(seconds), 1, "from a cold host")
    with bench.connect() as connection:
        _one_row(connection)
    _many_connections(bench)


def expression_scan(bench: Bench) -> None:
    """A whole table by expression, against a bare PL/Python function."""
    with bench.connect() as connection:
        _prepare(connection)
        harness.fit(connection, "scored", epochs=1, batch_size=1024)
        bare_scoring.create_function(connection)

        def both(condition: str) -> list[float]:
            queries = (f"{each} WHERE {condition}" for each in (_ALL, _ALL_BARE))
            return [timed(functools.partial(value, connection, each)) for each in queries]

        # The first rows start the processes.
        both("id <= 100")
        ours, bare = map(median, zip(*(both("true") for _ in range(bench.runs))))
    detail = f"{ours:.1f} s against {bare:.1f} s, which is {_ROWS / ours:.0f} rows a second"
    report(f"{_ROWS} rows, against a bare function", ours / bare, 2, detail)
