"""Creates a function for `apply` from a Python function, and writes its arguments as JSON."""

from __future__ import annotations

import datetime
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import sql

from madgpu.client import exact_json
from madgpu.client.function_source import body_of
from madgpu.client.function_types import NO_DEFAULT, Argument, arguments_of, columns_of
from madgpu.client.names import name_parts
from madgpu.client.session import Session, message_of
from madgpu.client.statements import execute
from madgpu.common.errors import NO_PRIVILEGE, MadgpuError

Connection = psycopg.Connection[Any]

_DUPLICATE_FUNCTION = "42723"
_LONGEST_NAME_BYTES = 63
_EARLIER = """
SELECT p.oid::regprocedure::text, proacl::text FROM pg_catalog.pg_proc p
JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
WHERE proname = %s::name AND proargtypes[0] = 'madgpu.batches'::regtype
    AND COALESCE(%s, current_schema()) IN (
        nspname, CASE n.oid WHEN pg_catalog.pg_my_temp_schema() THEN 'pg_temp' END
    )
"""
_GRANTEES = """
SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE quote_ident(pg_get_userbyid(grantee)) END,
    is_grantable
FROM pg_catalog.aclexplode(%s::aclitem[])
"""


def arguments_json(value: Any) -> str:
    try:
        return exact_json.dumps(value, _plain)
    except (TypeError, ValueError) as error:
        raise MadgpuError(
            f"an argument cannot be sent as JSON ({error}); use text, finite numbers, lists and "
            "dicts"
        ) from error


def _plain(value: Any) -> Any:
    """A value that JSON lacks becomes the text that its SQL type reads."""
    if isinstance(value, (datetime.date, datetime.time, uuid.UUID)):
        return str(value)
    if isinstance(value, datetime.timedelta):
        return f"{value.days} days {value.seconds}.{value.microseconds:06} seconds"
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it contains a {type(value).__name__}")


def create(
    session: Session,
    function: Callable[..., Any],
    returns: str | Mapping[str, Any],
    name: str | None,
    replace: bool,
) -> str:
    body, arguments, columns = body_of(function), arguments_of(function), columns_of(returns)
    # JSON reaches a body as text, as it does in PL/Python.
    parsing = [
        f'{each.name} = {each.name} and __import__("json").loads({each.name})\n'
        for each in arguments
        if each.is_parsed
    ]
    name, connection = name or function.__name__, session.connection
    parts = name_parts(name, "function")
    with session.atomic(), _unchecked_bodies(connection):
        if connection.info.parameter_status("is_superuser") == "off":
            raise MadgpuError(
                "only a superuser may create a function, because its code runs as the server's "
                "user; have one create it, and grant you EXECUTE on it",
                NO_PRIVILEGE,
            )
        statement = sql.SQL(
            "CREATE OR REPLACE FUNCTION {}({}) RETURNS TABLE ({}) LANGUAGE plpython3u AS {}"
        ).format(
            sql.Identifier(*parts),
            sql.SQL(", ").join(_declared_argument(connection, each) for each in arguments),
            sql.SQL(", ").join(_declared(connection, *each) for each in columns),
            "".join([*parsing, body]),
        )
        if not replace and _named(connection, parts):
            raise MadgpuError(
                f"the function {name} exists already; pass replace=True", _DUPLICATE_FUNCTION
            )
        if not _redefines(connection, statement, parts):
            _recreate(connection, statement, parts)
    return name


def _declared(connection: Connection, name: str, sql_type: str) -> sql.Composed:
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        raise MadgpuError(
            f'the name "{name}" is longer than {_LONGEST_NAME_BYTES} bytes; shorten it'
        )
    try:
        # The server spells the type, so that the caller's text never becomes SQL.
        [(spelled,)] = execute(connection, "SELECT %s::regtype::text", [sql_type])
    except (psycopg.ProgrammingError, psycopg.DataError) as error:
        raise MadgpuError(
            f'"{name}" needs a SQL type, such as bigint or real[], not {sql_type!r} '
            f"({message_of(error)})"
        ) from error
    return sql.Identifier(name) + sql.SQL(f" {spelled}")


def _declared_argument(connection: Connection, argument: Argument) -> sql.Composed:
    declared, default = _declared(connection, argument.name, argument.sql_type), argument.default
    if default is NO_DEFAULT:
        return declared
    if argument.is_parsed and default is not None:
        default = arguments_json(default)
    return declared + sql.SQL(" DEFAULT {}").format(
        list(default) if isinstance(default, tuple) else default
    )


def _named(connection: Connection, parts: list[str]) -> list[tuple[Any, ...]]:
    """The signature and the privileges of each function for `apply` that has this name."""
    return execute(connection, _EARLIER, [parts[-1], parts[0] if len(parts) > 1 else None])


def _redefines(connection: Connection, statement: sql.Composed, parts: list[str]) -> bool:
    """Runs the statement, unless the earlier function has other arguments or columns."""
    with suppress(psycopg.errors.InvalidFunctionDefinition), connection.transaction():
        execute(connection, statement)
        if len(_named(connection, parts)) > 1:
            raise psycopg.Rollback
        return True
    return False


def _recreate(connection: Connection, statement: sql.Composed, parts: list[str]) -> None:
    """Drops the earlier function. Its grants are kept, or else everyone could run the new one."""
    privileges = None
    for signature, granted in _named(connection, parts):
        execute(connection, f"DROP FUNCTION {signature}")
        privileges = privileges or granted
    execute(connection, statement)
    if privileges:
        [(signature, _)] = _named(connection, parts)
        execute(connection, f"REVOKE ALL ON FUNCTION {signature} FROM PUBLIC")
        for grantee, is_grantable in execute(connection, _GRANTEES, [privileges]):
            option = " WITH GRANT OPTION" if is_grantable else ""
            execute(connection, f"GRANT EXECUTE ON FUNCTION {signature} TO {grantee}{option}")


@contextmanager
def _unchecked_bodies(connection: Connection) -> Iterator[None]:
    """The server's Python may be older than the workers', and would refuse newer syntax."""
    [(before,)] = execute(connection, "SHOW check_function_bodies")
    execute(connection, "SET LOCAL check_function_bodies = off")
    # After an error, the rollback undoes the change.
    yield
    execute(connection, sql.SQL("SET LOCAL check_function_bodies = {}").format(before))
