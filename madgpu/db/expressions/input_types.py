"""Finds the types to read an input's values as: the row's own, or else those used in training."""

from __future__ import annotations

from madgpu.common.columns import JSONB, TEXT, TEXTS, Column, Type
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoding import Encoding

# These stand for the row type of JSON, of a text, and of a subquery's row. In all three cases the
# types of the columns are unknown.
OF_JSON, OF_TEXT, OF_SUBQUERY = UNTYPED = "", "text", "record"


async def of_row(session: Session, row_type: str) -> dict[str, Column]:
    """Returns the columns of a row type, which madgpu._row_type gives as "oid/hash"."""
    return await catalog.columns_of(session, Table("", "", int(row_type.partition("/")[0])))


async def _as_trained(session: Session, encoder: Encoder) -> Type:
    name = "textout($1)" if session.version < 90600 else "$1"
    # The column's domain may have been dropped since training. The query then looks for a built-in
    # type with the name of the encoder's family.
    oid = encoder.declared and await session.value(
        f"SELECT coalesce(to_regtype({name}), (SELECT oid FROM pg_type WHERE typname = $2::name"
        " AND typnamespace = 11))::int8",
        encoder.declared,
        encoder.family,
    )
    if not oid:
        return encoder.plain_type if encoder.key is None else JSONB
    kind = await catalog.type_of(session, oid)
    scalar = kind.element or kind
    # The model's author chose this type's name, and must not be able to make the caller run the
    # author's own casts or checks.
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
