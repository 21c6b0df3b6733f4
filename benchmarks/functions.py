"""Measures `madgpu.apply` against a script that reads and writes the same table through ADBC."""

from __future__ import annotations

from statistics import median
from urllib.parse import quote, urlencode

from psycopg.conninfo import conninfo_to_dict

from benchmarks.harness import Bench, Connection, median_time, peak_memory, report, timed, value

_ROWS = 1_000_000
# Each kind of column: how many there are, their type, and the value of column `c` in row `i`.
_KINDS = (
    (6, "integer", "(i * {c}) % 1000"),
    (2, "bigint", "i::int8 * 1000003 * {c}"),
    (6, "double precision", "sin(i + {c}) * 100"),
    (4, "real", "CASE WHEN i % 10 > 0 THEN cos(i + {c}) END"),
    (4, "text", "'category ' || (i + {c}) % 50"),
    (1, "text", "md5(i::text)"),
    (2, "boolean", "i % {c} = 0"),
    (1, "date", "date '2020-01-01' + i % 2000"),
    (1, "timestamp", "timestamp '2020-01-01' + i * interval '1.5 s'"),
    (1, "numeric(12,2)", "i / 7.0"),
)
_COLUMNS = [(kind, formula) for count, kind, formula in _KINDS for _ in range(count)]
_GROUPS = 1000


def _prepare(connection: Connection, rows: int) -> None:
    listed = ", ".join(
        f"({formula.format(c=number)})::{kind} AS c{number}"
        for number, (kind, formula) in enumerate(_COLUMNS, 1)
    )
    connection.execute("DROP TABLE IF EXISTS mixed, few_mixed, applied CASCADE")
    connection.execute(f"CREATE TABLE mixed AS SELECT {listed} FROM generate_series(1, {rows}) i")
    connection.execute(f"CREATE TABLE few_mixed AS SELECT * FROM mixed LIMIT {_GROUPS}")
    connection.execute("VACUUM ANALYZE mixed")
    define = "CREATE OR REPLACE FUNCTION {}(batches madgpu.batches) RETURNS {} LANGUAGE plpython3u"
    counts = "$$return {'rows': sum(batch.num_rows for batch in batches)}$$"
    connection.execute(f"{define.format('reads', 'TABLE (rows bigint)')} AS {counts}")
    connection.execute(f"{define.format('returns', 'SETOF mixed')} AS 'yield from batches'")


def _apply(
    connection: Connection, function: str, source: str, group_by: str | None = None
) -> float:
    connection.execute("DROP TABLE IF EXISTS applied")
    call = "SELECT madgpu.apply(%s, %s, 'applied', group_by := %s)"
    return timed(lambda: value(connection, call, function, source, group_by))


def _script(dsn: str, writes: bool) -> float:
    """It streams the batches, and writes each one through a second connection."""
    from adbc_driver_postgresql import dbapi

    uri = "postgresql:///?" + urlencode(conninfo_to_dict(dsn), quote_via=quote)
    with dbapi.connect(uri) as reading, dbapi.connect(uri) as writing:

        def run() -> None:
            with reading.cursor() as source, writing.cursor() as target:
                source.execute("SELECT * FROM mixed")
                batches = source.fetch_record_batch()
                if writes:
                    target.adbc_ingest("scripted", batches, mode="replace")
                    writing.commit()
                else:
                    sum(batch.num_rows for batch in batches)

        return timed(run)


def functions(bench: Bench) -> None:
    """apply on a million rows of 28 mixed columns, against a script that uses ADBC."""
    with bench.connect() as connection:
        _prepare(connection, _ROWS)
        _apply(connection, "reads", "few_mixed")
        for function, writes, target in (("reads", False, 1.5), ("returns", True, 2.0)):
            pairs = [
                (_apply(connection, function, "mixed"), _script(bench.dsn, writes))
                for _ in range(bench.runs)
            ]
            ours, theirs = map(median, zip(*pairs))
            detail = f"{ours:.2f} s against {theirs:.2f} s"
            report(f"a function that {function} every row", ours / theirs, target, detail)
        trivial = median_time(lambda: _apply(connection, "reads", "few_mixed"), 5 * bench.runs)
        report("seconds of a trivial call", trivial, 0.3, f"{_GROUPS} rows")
        grouped = median_time(lambda: _apply(connection, "reads", "few_mixed", "c7"), bench.runs)
        each_ms = 1000 * (grouped - trivial) / (_GROUPS - 1)
        report("milliseconds for each further group", each_ms, 10, f"{_GROUPS} groups")


def function_rows(bench: Bench) -> None:
    """apply's time and memory with ten times the rows, for a function that returns them all."""
    seconds = []
    with bench.connect() as connection, bench.configured(cache_mb=128):
        for rows in (_ROWS // 2, 5 * _ROWS):
            _prepare(connection, rows)
            _apply(connection, "reads", "few_mixed")
            with peak_memory() as peaks:
                seconds.append(_apply(connection, "returns", "mixed"))
        connection.execute("DROP TABLE mixed, applied CASCADE")
    detail = f"{seconds[0]:.1f} s and {seconds[1]:.1f} s"
    report("time for ten times the rows", seconds[1] / seconds[0], 11, detail)
    detail = f"a worker has {peaks['worker_mb']:.0f} MB"
    report("MB of a database process", peaks["database_mb"], 300, detail)
