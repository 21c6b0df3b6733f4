"""`madgpu demo`: train a network on handwritten digits, from an empty database to its accuracy."""

from __future__ import annotations

import functools
import lzma
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from madgpu.client.connections import open_connection
from madgpu.common.errors import NOT_READY, MadgpuError

_DIGITS_FILE = Path(__file__).with_name("data") / "mnist_5k.xz"
_PIXELS = 28 * 28
_HELD_OUT_EVERY = 5
_FIT = """\
SELECT * FROM madgpu.fit('{schema}digit_model', '{schema}digits_train', label := 'digit',
    validation := '{schema}digits_test',
    options := '{{"hidden_units":[256,128],"scale":255,"seed":1}}')"""
_EVALUATE = "SELECT * FROM madgpu.evaluate('{schema}digit_model', '{schema}digits_test')"

Log = Callable[[str], None]


def run_demo(dsn: str | None, log: Log = print) -> float:
    """Return the test accuracy. Without `dsn`, use a private server that is removed afterwards."""
    if dsn is not None:
        return _demonstrate(dsn, log, temporary=True)
    with _temporary_server(log) as private_dsn:
        return _demonstrate(private_dsn, log, temporary=False)


def read_digits() -> list[tuple[bytes, int]]:
    """Return the pixels and the digit of 5,000 MNIST images. data/README.md has their credit."""
    content = lzma.decompress(_DIGITS_FILE.read_bytes())
    starts = range(0, len(content), _PIXELS + 1)
    return [(content[start : start + _PIXELS], content[start + _PIXELS]) for start in starts]


def load_digits(
    connection: psycopg.Connection[Any],
    train: str = "digits_train",
    test: str = "digits_test",
    temporary: bool = False,
) -> None:
    """Create two tables of (id, pixels, digit), with 4,000 and 1,000 rows."""
    images = read_digits()
    create = sql.SQL("CREATE {} TABLE {} (id int PRIMARY KEY, pixels real[], digit int)")
    with connection.transaction(), connection.cursor() as cursor:
        for name, held_out in ((train, False), (test, True)):
            table = sql.Identifier("pg_temp", name) if temporary else sql.Identifier(name)
            cursor.execute(create.format(sql.SQL("TEMPORARY" if temporary else ""), table))
            with cursor.copy(sql.SQL("COPY {} FROM STDIN (FORMAT binary)").format(table)) as copy:
                copy.set_types(["int4", "float4[]", "int4"])
                for number, (pixels, digit) in enumerate(images):
                    if (number % _HELD_OUT_EVERY == 0) == held_out:
                        copy.write_row((number, list(map(float, pixels)), digit))


def _demonstrate(dsn: str, log: Log, temporary: bool) -> float:
    schema = "pg_temp." if temporary else ""
    with (
        open_connection(dsn) as connection,
        # Behind a pooler, a temporary table can be used only in the transaction that made it.
        connection.transaction(force_rollback=temporary),
    ):
        if not connection.execute("SELECT 1 FROM pg_extension WHERE extname = 'madgpu'").rowcount:
            raise MadgpuError(
                f'database "{connection.info.dbname}" has no madgpu; '
                "run madgpu install on its host, then CREATE EXTENSION madgpu",
                NOT_READY,
            )
        log("Loading 5,000 MNIST digits (LeCun, Cortes and Burges); every fifth is held out")
        load_digits(connection, temporary=temporary)
        # The cache makes each different notice appear only once.
        log_once = functools.cache(log)
        connection.add_notice_handler(lambda notice: log_once(f"  {notice.message_primary}"))

        log("\nSELECT * FROM madgpu.device_map();")
        for segment, host, device, gpu_name, reason in connection.execute(
            "SELECT segment_id, hostname, device, gpu_name, reason FROM madgpu.device_map()"
        ):
            log(f"  segment {segment} on {host}: {gpu_name or device} ({reason})")

        fit = _FIT.format(schema=schema)
        log(f"\n{fit};")
        connection.execute(fit)

        evaluate = _EVALUATE.format(schema=schema)
        log(f"\n{evaluate};")
        [(rows, accuracy)] = connection.execute(
            f"SELECT rows, (metrics ->> 'accuracy')::float8 FROM ({evaluate}) AS result"
        )
    log(f"  Test accuracy: {accuracy:.3f} on {rows:,} held-out digits")
    return float(accuracy)


@contextmanager
def _temporary_server(log: Log) -> Iterator[str]:
    from madgpu.devserver import server
    from madgpu.devserver.account import Account
    from madgpu.devserver.layout import Layout

    # /tmp is often small or forbids running programs, and root's TMPDIR may be private.
    account = Account.for_new_server()
    places = map(Path, filter(None, [os.environ.get("TMPDIR"), "/var/tmp"]))
    parent = next((p for p in places if os.access(p, os.W_OK) and account.can_execute(p)), None)
    with tempfile.TemporaryDirectory(prefix="madgpu-demo-", dir=parent) as scratch:
        os.chmod(scratch, 0o711)
        directory = Path(scratch, "server")
        try:
            yield server.up(directory, log=log)
        finally:
            if Layout(directory).record.exists():
                server.down(directory)
