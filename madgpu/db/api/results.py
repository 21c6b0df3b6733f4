"""Prepares a function's result rows as the JSON that its SQL wrapper turns into columns."""

from __future__ import annotations

import datetime
from typing import Any

from madgpu.db.runtime.session import Row, array_literal

# PostgreSQL 9.4 reads an array column from JSON only if it is written as an array literal.
_ARRAY_COLUMNS = ("gpu_uuids", "features", "classes", "packages")


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat()


def as_row(record: Row) -> Row:
    def column(name: str, value: Any) -> Any:
        if name in _ARRAY_COLUMNS and value is not None:
            return array_literal(value)
        return timestamp(value) if name.endswith("_at") and isinstance(value, float) else value

    return {name: column(name, value) for name, value in record.items()}
