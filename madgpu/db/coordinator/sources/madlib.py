"""MADlib's tables: their summaries, and packed rows as an ordinary source."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from madgpu.common import errors
from madgpu.common.columns import Column, Type
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import parse_name, quote
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session

_FLOATS = Type(0, "pg_catalog", "_float4", element=Type(0, "pg_catalog", "float4"))


@dataclass
class Summary:
    """What `<table>_summary` says, for a packed table or a model."""

    features: list[str]
    labels: list[str]
    label_types: list[Type]
    # Each label's classes, or None for a label that was one-hot already.
    classes: list[list[str | None] | None]
    normalizing_constant: float
    compile_params: str | None

    @classmethod
    async def of(cls, session: Session, table: Table) -> Summary:
        summary = await catalog.beside(session, table, "_summary")
        if summary is None:
            raise MadgpuError(
                f"MADlib's table {table.sql} needs {quote(table.name + '_summary')} beside it",
                errors.UNDEFINED_TABLE,
            )
        sql = f"SELECT pg_catalog.row_to_json(s.*)::text AS text FROM {summary.sql} AS s LIMIT 1"
        rows = await session.scan(sql)
        try:
            return await cls._parse(session, json.loads(rows[0]["text"], parse_float=str))
        except (LookupError, TypeError, ValueError) as error:
            raise MadgpuError(
                f"{summary.sql} is not a summary that MADlib's deep-learning module wrote "
                f"({type(error).__name__}: {error})",
                errors.WRONG_OBJECT,
            ) from None

    @classmethod
    async def _parse(cls, session: Session, row: dict[str, Any]) -> Summary:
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
            label_types=[
                await catalog.type_called(session, n) for n in listed("dependent_vartype")
            ],
            classes=[classes(label) for label in labels],
            normalizing_constant=float(row["normalizing_const"] or 1),
            compile_params=row.get("compile_params"),
        )


async def unpacked(source: Source) -> Source:
    """A packed table as the rows that it was packed from. Any other source stays as it is."""
    session = source.session
    packed = [c for c in source.columns.values() if f"{c.name}_shape" in source.columns]
    if "buffer_id" not in source.columns or not any(c.type.name == "bytea" for c in packed):
        return source
    summary = await Summary.of(session, source.table)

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
        type_sql = await catalog.named_type(session, kind.schema, kind.name) or "text"
        literals = await session.value("SELECT quote_literal($1)", classes)
        columns.append(Column(name, kind, type_sql))
        values.append(f"madgpu._unpack_classes({arguments}, {literals})::{type_sql}")
    # These set-returning functions give equally many rows, so they advance together.
    named = ", ".join(f"{value} AS {quote(c.name)}" for value, c in zip(values, columns))
    return Source(
        session,
        source.table,
        {column.name: column for column in columns},
        f"(SELECT {named} FROM {source.relation} AS p OFFSET 0)",
        spread=False,
        packed_scale=summary.normalizing_constant,
        packed_classes={n: c for n, c in zip(summary.labels, summary.classes) if c},
    )
