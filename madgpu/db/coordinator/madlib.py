"""MADlib's tables: their summaries, and packed rows as an ordinary source."""

from __future__ import annotations

import array
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from madgpu import errors
from madgpu.db.coordinator.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Column, Table, Type
from madgpu.db.runtime.names import parse_name, quote
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError

_FLOATS = Type(0, "pg_catalog", "_float4", element=Type(0, "pg_catalog", "float4"))


@dataclass
class Summary:
    """What `<table>_summary` says, for a packed table or a model."""

    features: list[str]
    labels: list[str]
    label_types: list[Type]
    # None for a label that was one-hot already.
    classes: list[list[str | None] | None]
    normalizing_constant: float
    compile_params: str | None

    @classmethod
    def of(cls, session: Session, table: Table) -> Summary:
        summary = catalog.beside(session, table, "_summary")
        if summary is None:
            raise MadgpuError(
                f"MADlib's table {table.sql} needs {quote(table.name + '_summary')} beside it",
                errors.UNDEFINED_TABLE,
            )
        rows = session.scan(f"SELECT pg_catalog.row_to_json(s) FROM {summary.sql} AS s LIMIT 1")
        try:
            return cls._parse(session, json.loads(rows[0]["row_to_json"], parse_float=str))
        except (LookupError, TypeError, ValueError) as error:
            raise MadgpuError(
                f"{summary.sql} is not a summary that MADlib's deep-learning module wrote "
                f"({type(error).__name__}: {error})",
                errors.WRONG_OBJECT,
            ) from None

    @classmethod
    def _parse(cls, session: Session, row: dict[str, Any]) -> Summary:
        def listed(key: str) -> list[str]:
            # Before version 1.18 there was one feature and one label, and no arrays.
            return [str(v) for v in (row[key] if isinstance(row[key], list) else [row[key]])]

        def classes(label: str) -> list[str | None] | None:
            values = row.get(f"{label}_class_values") or row.get("class_values")
            texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values or []]
            return texts or None

        labels = [parse_name(name) or name for name in listed("dependent_varname")]
        return cls(
            features=[parse_name(name) or name for name in listed("independent_varname")],
            labels=labels,
            label_types=[catalog.type_called(session, n) for n in listed("dependent_vartype")],
            classes=[classes(label) for label in labels],
            normalizing_constant=float(row["normalizing_const"] or 1),
            compile_params=row.get("compile_params"),
        )


def open_source(session: Session, name: str | None, what: str) -> Source:
    """Any table or view. A packed table is seen as the rows that it was packed from."""
    source = Source.of(session, catalog.existing(session, name, what))
    packed = [c for c in source.columns.values() if f"{c.name}_shape" in source.columns]
    if "buffer_id" not in source.columns or not any(c.type.name == "bytea" for c in packed):
        return source
    summary = Summary.of(session, source.table)

    def buffer(name: str, older_name: str) -> str:
        name = older_name if older_name in source.columns else source.column(name).name
        return f"p.{quote(name)}, p.{quote(source.column(f'{name}_shape').name)}::int4[]"

    columns, values = [], []
    for name in summary.features:
        arguments = buffer(name, "independent_var")
        columns.append(Column(name, _FLOATS, "real[]"))
        values.append(f"madgpu._unpack({arguments}, '{summary.normalizing_constant!r}')")
    for name, kind, classes in zip(summary.labels, summary.label_types, summary.classes):
        arguments = buffer(name, "dependent_var")
        if classes is None:
            columns.append(Column(name, _FLOATS, "real[]"))
            values.append(f"madgpu._unpack({arguments}, NULL)")
            continue
        type_sql = catalog.named_type(session, kind.schema, kind.name) or "text"
        literals = session.value("SELECT quote_literal($1)", classes)
        columns.append(Column(name, kind, type_sql))
        values.append(f"madgpu._unpack_classes({arguments}, {literals})::{type_sql}")
    names = ", ".join(quote(column.name) for column in columns)
    # Set-returning functions side by side, with as many rows each, advance together.
    sql = f"(SELECT {', '.join(values)} FROM {source.table.sql} AS p OFFSET 0) AS s({names})"
    unpacked = Source(session, source.table, {c.name: c for c in columns}, sql, spread=False)
    unpacked.packed_scale = summary.normalizing_constant
    unpacked.packed_classes = {n: c for n, c in zip(summary.labels, summary.classes) if c}
    return unpacked


def _rows(data: bytes, shape: list[int], code: str) -> Iterator[array.array[Any]]:
    values: array.array[Any] = array.array(code)
    if min(shape) < 1 or len(data) != math.prod(shape) * values.itemsize:
        raise MadgpuError(
            f"a packed buffer of {len(data)} bytes does not have the shape {shape}; pack it again",
            errors.WRONG_OBJECT,
        )
    values.frombytes(data)
    width = len(values) // shape[0]
    return (values[start : start + width] for start in range(0, len(values), width))


def unpack(data: bytes, shape: list[int], constant: float | None) -> Iterator[list[float]]:
    """Features with their normalization undone or, without a constant, a label's int16 values."""
    rows = _rows(data, shape, "h" if constant is None else "f")
    return ([value * (constant or 1) for value in row] for row in rows)


def unpack_classes(data: bytes, shape: list[int], classes: list[str | None]) -> list[str | None]:
    hot = [row.index(max(row)) for row in _rows(data, shape, "h")]
    return [classes[index] if index < len(classes) else None for index in hot]
