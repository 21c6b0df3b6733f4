"""Finds the user's tables, columns and types in the system catalogs."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.common import errors
from madgpu.common.columns import Column, Type
from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.sql_names import parse_table_name, quote
from madgpu.db.runtime.session import Session

_READABLE_KINDS = "rpvmf"


@dataclass(frozen=True)
class Table:
    schema: str
    name: str
    # Both are None for a table that does not exist yet.
    oid: int | None = None
    kind: str | None = None

    @property
    def sql(self) -> str:
        return quote(self.schema, self.name)

    @property
    def is_temporary(self) -> bool:
        return self.schema.startswith("pg_temp")


async def _lookup(session: Session, schemas: list[str], name: str) -> Table | None:
    rows = await session.rows(
        "SELECT n.nspname, c.relname, c.oid::int8 AS id, c.relkind FROM pg_class c"
        " JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relname = $1::name AND"
        " (n.nspname = ANY ($2::name[])"
        " OR n.oid = pg_my_temp_schema() AND 'pg_temp' = ANY ($2::name[]))",
        name,
        schemas,
    )
    rows.sort(key=lambda row: schemas.index(row["nspname"]) if len(schemas) > 1 else 0)
    return (
        Table(*(rows[0][key] for key in ("nspname", "relname", "id", "relkind"))) if rows else None
    )


async def find(session: Session, text: str | None, what: str) -> Table | None:
    schema, name = parse_table_name(text, what)
    return await _lookup(session, [schema] if schema else session.schemas, name)


async def _name_in_restore(session: Session, text: str | None) -> str | None:
    if not all(schema.startswith("pg_") for schema in session.schemas):
        return None
    meant: str | None = await session.value("SELECT madgpu._name_in_restore($1)", text)
    return meant


async def existing(session: Session, text: str | None, what: str) -> Table:
    table = await find(session, text, what)
    if table is None and (meant := await _name_in_restore(session, text)):
        table = await find(session, meant, what)
    if table is None:
        schema, name = parse_table_name(text, what)
        visible = await session.rows(
            "SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
            " WHERE n.nspname = ANY ($1::name[]) AND n.nspname <> 'pg_catalog'"
            " AND strpos($2, c.relkind::text) > 0 LIMIT 5000",
            [schema] if schema else session.schemas,
            _READABLE_KINDS,
        )
        nearest = suggestion(name, [row["relname"] for row in visible])
        raise MadgpuError(
            f"{what} {quote(*filter(None, [schema, name]))} does not exist{nearest}",
            errors.UNDEFINED_TABLE,
        )
    if str(table.kind) not in _READABLE_KINDS:
        raise MadgpuError(f"{what} {table.sql} is not a table or a view", errors.WRONG_OBJECT)
    return table


async def target(session: Session, text: str | None, what: str) -> Table:
    """Where CREATE TABLE would put this name, and what is there now."""
    schema, name = parse_table_name(text, what)
    schema = schema or session.creation_schema
    if schema is None:
        raise MadgpuError(f"search_path has no schema to create {what} in; write schema.{name}")
    return await _lookup(session, [schema], name) or Table(schema, name)


async def beside(session: Session, table: Table, suffix: str) -> Table | None:
    return await _lookup(session, [table.schema], table.name + suffix)


async def type_of(session: Session, oid: int) -> Type:
    (row,) = await session.rows(
        "SELECT n.nspname, t.typname, t.typtype, t.typcategory, t.typbasetype::int8 AS base,"
        " t.typelem::int8 AS element FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace"
        " WHERE t.oid = $1::oid",
        str(oid),
    )
    if row["typtype"] == "d":
        return await type_of(session, row["base"])
    element = await type_of(session, row["element"]) if row["typcategory"] == "A" else None
    is_text = row["typcategory"] == "S" or row["typname"] == "char"
    return Type(oid, row["nspname"], row["typname"], row["typtype"] == "e", is_text, element)


async def named_type(session: Session, schema: str, name: str) -> str | None:
    """The type as SQL, or None if it does not exist.

    This keeps a name that is stored in a model from going into a statement unchecked.
    """
    found: str | None = await session.value(
        "SELECT format_type(t.oid, -1) FROM pg_type t JOIN pg_namespace n"
        " ON n.oid = t.typnamespace WHERE n.nspname = $1::name AND t.typname = $2::name"
        " AND t.typtype IN ('b', 'e')",
        str(schema),
        str(name),
    )
    return found


async def type_called(session: Session, text: str) -> Type:
    """The type that a name in SQL's spelling stands for, under the caller's search path."""
    (row,) = await session.scan("SELECT $1::pg_catalog.regtype::oid::int8 AS id", text)
    return await type_of(session, row["id"])


async def enum_order(session: Session, enum: Type) -> list[str]:
    rows = await session.rows(
        "SELECT enumlabel FROM pg_enum WHERE enumtypid = $1::oid ORDER BY enumsortorder",
        str(enum.oid),
    )
    return [row["enumlabel"] for row in rows]


async def columns_of(session: Session, table: Table) -> dict[str, Column]:
    identity = "a.attidentity <> ''" if session.version >= 100000 else "false"
    collation = "NULL"
    if session.version >= 120000:
        collation = (
            "(SELECT collnamespace::regnamespace::text || '.' || quote_ident(collname)"
            " FROM pg_collation c WHERE c.oid = a.attcollation AND NOT collisdeterministic)"
        )
    rows = await session.rows(
        "SELECT a.attname, a.atttypid::int8 AS type, format_type(a.atttypid, a.atttypmod) AS sql,"
        " EXISTS (SELECT 1 FROM pg_index i WHERE i.indrelid = a.attrelid AND i.indisprimary"
        "   AND a.attnum = ANY (i.indkey)) AS primary,"
        f" {identity} OR EXISTS (SELECT 1 FROM pg_attrdef d WHERE d.adrelid = a.attrelid"
        "   AND d.adnum = a.attnum AND pg_get_expr(d.adbin, d.adrelid) LIKE 'nextval(%') AS serial,"
        f" {collation} AS collation,"
        " has_column_privilege(a.attrelid, a.attnum, 'SELECT') AS readable"
        " FROM pg_attribute a WHERE a.attrelid = $1::oid AND a.attnum > 0 AND NOT a.attisdropped"
        " ORDER BY a.attnum",
        str(table.oid),
    )
    types = {oid: await type_of(session, oid) for oid in {row["type"] for row in rows}}
    return {
        row["attname"]: Column(
            row["attname"],
            types[row["type"]],
            row["sql"],
            row["primary"],
            row["serial"],
            row["readable"],
            row["collation"],
        )
        for row in rows
    }


async def pages_to_scan(session: Session, table: Table) -> int | None:
    """The table's number of pages, if the caller can read it efficiently by ranges of ctid."""
    pages: int | None = None
    if session.version >= 140000:
        pages = await session.value(
            "SELECT pg_relation_size(c.oid) / current_setting('block_size')::int8"
            " FROM pg_class c JOIN pg_am a ON a.oid = relam WHERE c.oid = $1::oid"
            " AND amname = 'heap' AND NOT relhassubclass AND NOT relrowsecurity"
            " AND has_table_privilege(c.oid, 'SELECT')",
            str(table.oid),
        )
    return pages


async def has_only_inline_values(session: Session, table: Table) -> bool:
    """Whether it is a plain table of which no value is stored out of line, as large values are."""
    if session.greenplum or table.kind not in ("r", "m"):
        return False
    inline: bool = await session.value(
        "SELECT NOT relhassubclass AND coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0) = 0"
        " FROM pg_class WHERE oid = $1::oid",
        str(table.oid),
    )
    return inline


async def is_spread_over_segments(session: Session, table: Table) -> bool:
    """Whether each row is stored on one segment, so that a scan meets it there."""
    if not session.greenplum or table.kind not in ("r", "p", "m"):
        return False
    external = "c.relstorage IN ('x', 'f')" if session.version < 100000 else "c.relkind = 'f'"
    spread: bool = await session.value(
        "WITH RECURSIVE family(id) AS (SELECT $1::oid UNION"
        "   SELECT i.inhrelid FROM pg_inherits i JOIN family f ON i.inhparent = f.id)"
        f" SELECT bool_and(coalesce(p.policytype = 'p', false) AND NOT {external}"
        "   AND has_table_privilege($1::oid, 'SELECT')) FROM family f"
        " JOIN pg_class c ON c.oid = f.id LEFT JOIN gp_distribution_policy p ON p.localoid = f.id",
        str(table.oid),
    )
    return spread


async def is_model(session: Session, table: Table) -> bool:
    return bool(await session.value("SELECT madgpu._is_model($1::oid)", str(table.oid)))


async def require_writable(session: Session, table: Table) -> None:
    if await session.callers_setting("transaction_read_only") == "on" and not (
        table.oid and table.is_temporary
    ):
        raise MadgpuError(
            f"cannot write {table.sql} in a read-only transaction; run this in one that may write",
            errors.READ_ONLY_TRANSACTION,
        )
