"""Runs a submission's statement, and gives its rows as JSON with no value changed or left out."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.cursor import Cursor
from psycopg.pq import TransactionStatus
from psycopg.rows import RowMaker
from psycopg.types.string import TextLoader

_FLOATS = ("float4", "float8")
# Python holds the values of these types exactly, and JSON can represent them.
_PLAIN = ("bool", "int2", "int4", "int8", "oid", "record")


class _Json(str):
    """A text that is JSON already."""


class _JsonLoader(Loader):
    def load(self, data: Buffer) -> str:
        return _Json(bytes(data).decode())


class _NumericLoader(Loader):
    """JSON has no NaN or infinity, so those values stay strings."""

    def load(self, data: Buffer) -> str:
        text = bytes(data).decode()
        return self._number(text) if text[-1].isdigit() else text

    def _number(self, text: str) -> str:
        return _Json(text)


class _DoubleLoader(_NumericLoader):
    """Older servers print more digits than the value needs, and this drops them."""

    precision: type[np.floating[Any]] = np.float64

    def _number(self, text: str) -> str:
        return _Json(self.precision(text))


class _RealLoader(_DoubleLoader):
    precision = np.float32


_LOADERS: dict[str, type[Loader]] = {
    "json": _JsonLoader,
    "jsonb": _JsonLoader,
    "numeric": _NumericLoader,
    "float4": _RealLoader,
    "float8": _DoubleLoader,
}


def _as_json(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_as_json, value))}]"
    return value if isinstance(value, _Json) else json.dumps(value)


def _distinct(names: Sequence[str]) -> list[str]:
    """A second column called count becomes count_2, unless a column has that name."""
    keys: list[str] = []
    for name in names:
        key, number = name, 1
        while key in keys or (key != name and key in names):
            number += 1
            key = f"{name}_{number}"
        keys.append(key)
    return keys


def _object_row(cursor: Cursor[Any]) -> RowMaker[str]:
    keys = [json.dumps(key) for key in _distinct([each.name for each in cursor.description or ()])]
    return lambda values: f"{{{', '.join(f'{k}: {_as_json(v)}' for k, v in zip(keys, values))}}}"


def returns_floats(connection: psycopg.Connection[Any], statement: str) -> bool:
    """Returns False for a statement that has an error. Running the statement then reports it."""
    connection.pgconn.prepare(b"", statement.encode())
    described, types = connection.pgconn.describe_prepared(b""), connection.adapters.types
    floats = {oid for name in _FLOATS for oid in (types[name].oid, types[name].array_oid)}
    return any(described.ftype(column) in floats for column in range(described.nfields))


def json_rows(connection: psycopg.Connection[Any], statement: str) -> Iterator[str]:
    """Yields a JSON object for each row.

    Streaming bounds the runner's memory, and also refuses a text with several statements.
    """
    with connection.cursor(row_factory=_object_row) as cursor:
        for kind in connection.adapters.types:
            if kind.name not in _PLAIN:
                cursor.adapters.register_loader(kind.oid, _LOADERS.get(kind.name, TextLoader))
        try:
            yield from cursor.stream(statement.encode())
        except psycopg.ProgrammingError as error:
            # That is how psycopg reports a statement that succeeds and returns no rows.
            if error.sqlstate or connection.info.transaction_status != TransactionStatus.INTRANS:
                raise
