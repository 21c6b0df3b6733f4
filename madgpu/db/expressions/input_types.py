"""The types by which an input's values are read: a row's own, or else those of training."""

from __future__ import annotations

from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.model.columns import TEXT, TEXTS, Column, Type
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.encoding import Encoding


async def of_row(session: Session, row_type: str) -> dict[str, Column]:
    """See madgpu._row_type."""
    return await catalog.columns_of(session, Table("", "", int(row_type.partition("/")[0])))


async def _as_trained(session: Session, encoder: Encoder) -> Type:
    name = "textout($1)" if session.version < 90600 else "$1"
    # A domain may have been dropped since.
    oid = encoder.declared and await session.value(
        f"SELECT coalesce(to_regtype({name}), (SELECT oid FROM pg_type WHERE typname = $2::name"
        " AND typnamespace = 11))::int8",
        encoder.declared,
        encoder.family,
    )
    if not oid:
        return encoder.plain_type
    kind = await catalog.type_of(session, oid)
    scalar = kind.element or kind
    # The model's author names the type, and must not get the casts or checks of their own run.
    if scalar.schema == "pg_catalog" or (
        not scalar.is_enum and await catalog.named_type(session, scalar.schema, scalar.name)
    ):
        return kind
    return TEXTS if kind.element else TEXT


async def of_training(session: Session, encoding: Encoding) -> dict[str, Column]:
    types: dict[object, Type] = {}
    columns = {}
    for name, (first, *_) in encoding.by_column().items():
        if (described := (first.declared, first.family, first.plain_type)) not in types:
            types[described] = await _as_trained(session, first)
        columns[name] = Column(name, types[described], first.declared or first.plain_type.name)
    return columns
