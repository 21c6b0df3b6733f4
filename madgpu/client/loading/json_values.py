"""Dicts, structs and other nested values as jsonb."""

from __future__ import annotations

import datetime
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np
from psycopg.types.json import Jsonb

from madgpu.client import exact_json
from madgpu.client.loading.dataset import Column, bad_data


def json_values(column: Column, cells: Iterable[Any]) -> list[Jsonb | None]:
    try:
        texts = [None if cell is None else exact_json.dumps(cell, _plain) for cell in cells]
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_data(
            f'column "{column.name}" has a value that JSON cannot hold ({error}); use text keys, '
            "and values that are text, finite numbers, booleans, None, lists or dicts"
        ) from error
    return [None if text is None else Jsonb(text, dumps=str) for text in texts]


def _plain(value: Any) -> Any:
    """Times and UUIDs become text, as they do in SQL's to_json."""
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (uuid.UUID, np.datetime64)):
        return str(value)
    if isinstance(value, np.ndarray) and value.ndim:
        return list(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    raise TypeError(f"it contains a {type(value).__name__}")
