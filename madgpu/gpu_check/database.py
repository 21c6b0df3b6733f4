"""The check's connections to its server."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.rows import dict_row

from madgpu.gpu_check.report import Failed, Report

Row = dict[str, Any]

# A first job may compile the framework's kernels for the card.
_PATIENCE_SECONDS = 120


class Database:
    def __init__(self, dsn: str, report: Report) -> None:
        self.dsn, self._report = dsn, report
        self.connection = psycopg.connect(dsn, autocommit=True, row_factory=dict_row)
        self.pid = self.connection.info.backend_pid

    def close(self) -> None:
        self.connection.close()

    def rows(self, sql: str, *parameters: object) -> list[Row]:
        """Runs a statement within the time that the check has left. Dicts are passed as JSON."""
        values = [json.dumps(each) if isinstance(each, dict) else each for each in parameters]
        milliseconds = max(1000, int(1000 * self._report.seconds_left))
        self.connection.execute(f"SET statement_timeout = {milliseconds}")
        cursor = self.connection.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else []

    def fit(
        self,
        model: str,
        source: str,
        architecture: Row,
        epochs: int,
        batch_size: int,
        **options: Any,
    ) -> Row:
        (fitted,) = self.rows(
            "SELECT * FROM madgpu.fit(%s, %s, 'y', architecture := %s, epochs := %s,"
            " batch_size := %s, options := %s)",
            *(model, source, architecture, epochs, batch_size),
            {"replace": True, "device": "gpu", "seed": 1, **options},
        )
        return fitted

    def wait_until(
        self, condition: Callable[[], object], what: str, seconds: float = _PATIENCE_SECONDS
    ) -> float:
        """Returns the number of seconds that it waited."""
        started = time.monotonic()
        while not condition():
            if time.monotonic() - started > seconds or self._report.seconds_left < 0:
                raise Failed(f"gave up waiting until {what}")
            time.sleep(0.1)
        return time.monotonic() - started
