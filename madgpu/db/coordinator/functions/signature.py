"""Finds a user's function in the catalog, with its parameters and its result's columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from madgpu.common import errors
from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.sql_names import parse_table_name, quote
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Row, Session
from madgpu.db.segment.function_source import IS_FOR_MADGPU, MAY_RUN

_FUNCTIONS = "pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace"
_FOUND = (
    f"SELECT p.oid::int8 AS id, p.oid::regprocedure::text AS signature, nspname, proname,"
    f" {IS_FOR_MADGPU} AS is_ours, {MAY_RUN} AS may_run FROM {_FUNCTIONS}"
)


class Parameter(NamedTuple):
    column: Column
    # The SQL of its default, if it has one.
    default: str | None


@dataclass(frozen=True)
class Signature:
    oid: int
    name: str
    # The parameters after the batches.
    parameters: list[Parameter]
    results: list[Column]


async def _named(session: Session, text: str) -> list[Row]:
    if text.rstrip().endswith(")"):
        (row,) = await session.scan("SELECT $1::pg_catalog.regprocedure::oid::int8 AS id", text)
        return await session.rows(f"{_FOUND} WHERE p.oid = $1::oid", str(row["id"]))
    schema, name = parse_table_name(text, "function")
    schemas = [schema] if schema else [s for s in session.schemas if not s.startswith("pg_temp")]
    rows = await session.rows(
        f"{_FOUND} WHERE (proname = $1::name OR {IS_FOR_MADGPU}) AND (nspname = ANY ($2::name[])"
        " OR n.oid = pg_my_temp_schema() AND 'pg_temp' = ANY ($2::name[]))",
        name,
        schemas,
    )
    found = [row for row in rows if row["proname"] == name]
    if not found:
        remedy = suggestion(name, [row["proname"] for row in rows])
        raise MadgpuError(
            f"function {quote(*filter(None, [schema, name]))} does not exist{remedy}",
            errors.UNDEFINED_FUNCTION,
        )
    found = [row for row in found if row["is_ours"]] or found[:1]
    first = min((row["nspname"] for row in found), key=lambda s: 0 if schema else schemas.index(s))
    return [row for row in found if row["nspname"] == first]


async def _find(session: Session, text: str | None) -> Row:
    if text is None:
        raise MadgpuError("function must be a function's name, not NULL")
    function, *others = await _named(session, text)
    if others:
        raise MadgpuError(
            f"several functions are called {quote(function['proname'])}; name one with its "
            f"argument types, such as {function['signature']}",
            errors.AMBIGUOUS_FUNCTION,
        )
    if not function["is_ours"]:
        raise MadgpuError(
            f"madgpu cannot run {function['signature']}; it runs plpython3u functions whose first "
            "argument has the type madgpu.batches",
            errors.WRONG_OBJECT,
        )
    if not function["may_run"]:
        raise MadgpuError(
            f"permission denied for function {function['signature']}; ask its owner for EXECUTE "
            "on it, and for USAGE on its schema",
            errors.NO_PRIVILEGE,
        )
    return function


async def _columns_of_row_type(session: Session, oid: int) -> list[Column]:
    relation = await session.value(
        "SELECT typrelid::int8 FROM pg_type t JOIN pg_proc p ON t.oid = prorettype"
        " WHERE p.oid = $1::oid",
        str(oid),
    )
    return list((await catalog.columns_of(session, catalog.Table("", "", relation))).values())


async def find(session: Session, text: str | None) -> Signature:
    function = await _find(session, text)
    oid, name = function["id"], function["proname"]
    rows = await session.rows(
        "SELECT proargnames[n] AS name, coalesce(proargmodes[n], 'i') AS mode, t.oid::int8 AS type,"
        " format_type(t.oid, -1) AS declared, typtype = 'p' AS is_pseudo,"
        " pg_get_function_arg_default(id, n) AS default FROM ("
        "   SELECT *, generate_series(1, cardinality(types)) AS n FROM ("
        "     SELECT oid AS id, proargnames, proargmodes, coalesce("
        "       proallargtypes, string_to_array(proargtypes::text, ' ')::oid[]) AS types"
        "     FROM pg_proc WHERE oid = $1::oid) AS p"
        " ) AS a JOIN pg_type t ON t.oid = types[n] ORDER BY n",
        str(oid),
    )
    batches = next(row for row in rows if row["mode"] not in "ot")
    parameters, results = [], []
    for row in (row for row in rows if row is not batches):
        if row["is_pseudo"] or not row["name"]:
            raise MadgpuError(
                f"function {quote(name)} has an argument or a column of type {row['declared']}, "
                "which must have a name and a type that a table can have; create it again so",
                errors.WRONG_OBJECT,
            )
        column = Column(row["name"], await catalog.type_of(session, row["type"]), row["declared"])
        if row["mode"] in "ibv":
            parameters.append(Parameter(column, row["default"]))
        if row["mode"] in "bot":
            results.append(column)
    results = results or await _columns_of_row_type(session, oid)
    if not results:
        raise MadgpuError(
            f"function {quote(name)} declares no columns for the output; create it again with "
            "RETURNS TABLE (...)",
            errors.WRONG_OBJECT,
        )
    return Signature(oid, name, parameters, results)
