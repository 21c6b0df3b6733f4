"""Runs statements and the extension's functions on one connection, and explains their errors."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Number
from typing import Any

import psycopg
from psycopg import sql
from psycopg.adapt import Dumper
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import tuple_row

from madgpu.client import results
from madgpu.client.connections import CONNECTION_FAILURE
from madgpu.client.names import existing_table
from madgpu.client.results import Result, Row
from madgpu.client.server_settings import exact_text
from madgpu.client.statements import execute
from madgpu.common.errors import NOT_READY, MadgpuError

_ERROR_PREFIX = re.compile(r"^((plpy|spiexceptions)\.\w+: |madgpu: )+")
_NO_EXTENSION = re.compile(
    r'(schema "madgpu"|relation "madgpu\.(gpus|hosts|jobs|models|submissions|usage)") does not'
)
# A single SET, RESET or SHOW must see the settings as the caller left them.
_ABOUT_SETTINGS = re.compile(r"\s*(set|reset|show)\b[^;]*;?\s*", re.IGNORECASE)


class EncodedArray(bytes):
    """A parameter that is an array in the server's binary form."""


class _EncodedArrayDumper(Dumper):
    format = Format.BINARY

    def dump(self, obj: EncodedArray) -> bytes:
        return obj


def to_json(value: Any) -> str:
    try:
        return json.dumps(_plain(value), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise MadgpuError(
            f"an argument cannot be sent as JSON ({error}); "
            "use text, finite numbers, lists and dicts"
        ) from error


class Session:
    def __init__(
        self, connection: psycopg.Connection[Any], before_use: Callable[[], None] = lambda: None
    ) -> None:
        self.connection = connection
        self._before_use = before_use

    @property
    def commits_each_call(self) -> bool:
        is_idle = self.connection.info.transaction_status == TransactionStatus.IDLE
        return self.connection.autocommit and is_idle

    def is_direct(self) -> bool:
        """Whether there is no pooler, so that temporary tables last beyond a transaction."""
        # A pooler answers the handshake itself, with a process id that it makes up.
        [row] = self.query("SELECT pg_catalog.pg_backend_pid() AS pid", binary=True).rows
        return bool(row["pid"] == self.connection.info.backend_pid)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Run the block as a transaction, or as a savepoint within the caller's transaction."""
        self._before_use()
        with explained_errors(self.connection):
            is_idle = self.connection.info.transaction_status == TransactionStatus.IDLE
            if is_idle and not self.connection.autocommit:
                # Begin the caller's transaction, or psycopg would make the block one and commit it.
                execute(self.connection, "SHOW server_version")
            with self.connection.transaction():
                yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Work like `atomic`, and also keep values exact while they are written into a table."""
        # Greenplum analyzes a new table at once, and its segments send their samples as text.
        with self.atomic(), exact_text(self.connection, sends_arrays=True, restore=True):
            yield

    def query(
        self,
        statement: str | sql.Composed,
        parameters: Sequence[Any] | None = None,
        *,
        binary: bool = False,
    ) -> Result:
        """Return the statement's rows, with exact values whatever the server's settings are.

        `binary` needs no change of settings, but it works only for the types that psycopg
        knows, so it is for the client's own statements.
        """
        if binary or (isinstance(statement, str) and _ABOUT_SETTINGS.fullmatch(statement)):
            settings: AbstractContextManager[None] = nullcontext()
        else:
            settings = exact_text(
                self.connection,
                sends_arrays=any(isinstance(each, list) for each in parameters or ()),
                restore=not self.commits_each_call,
            )
        with (
            self.atomic(),
            settings,
            psycopg.Cursor(self.connection, row_factory=tuple_row) as cursor,
        ):
            results.use_exact_loaders(cursor)
            cursor.adapters.register_dumper(EncodedArray, _EncodedArrayDumper)
            cursor.execute(statement, parameters, prepare=False, binary=binary)
            return results.fetch(cursor)

    def call(self, function: str, /, **arguments: Any) -> Result:
        """Call madgpu.<function>, leaving the arguments that are None to their defaults."""
        return self.query(*_call(function, arguments), binary=True)

    def call_text(self, function: str, /, **arguments: Any) -> str:
        """Return the text of the statement that `call` would run, with its values filled in."""
        with explained_errors(self.connection), psycopg.ClientCursor(self.connection) as cursor:
            return cursor.mogrify(*_call(function, arguments))

    def stored_model(self, model: str) -> Row | None:
        """The model's row of the `models` view, if there is such a model."""
        with self.atomic():
            table = existing_table(self.connection, model)
        if table is None:
            return None
        # Compared as text, because another connection may drop one of the other models meanwhile.
        rows = self.query(
            "SELECT m.* FROM madgpu.models m,"
            " pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
            " WHERE c.oid = %s::regclass"
            " AND m.model = quote_ident(nspname) || '.' || quote_ident(relname)",
            [table.as_string(self.connection)],
        ).rows
        return rows[0] if rows else None


def _call(function: str, arguments: Mapping[str, Any]) -> tuple[sql.Composed, list[Any]]:
    given = {name: value for name, value in arguments.items() if value is not None}
    # Greenplum 6 has no "=>".
    named = sql.SQL(", ").join(sql.SQL("{} := %s").format(sql.Identifier(n)) for n in given)
    statement = sql.SQL("SELECT * FROM {}({})").format(sql.Identifier("madgpu", function), named)
    return statement, [_parameter(value) for value in given.values()]


def _parameter(value: Any) -> Any:
    """Send numbers as text, which fits any argument. A bigint might match no function."""
    if isinstance(value, Mapping):
        return to_json(value)
    return str(value) if isinstance(value, Number) else value


def _plain(value: Any) -> Any:
    """Convert NumPy values and ranges to the Python values that JSON knows."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def message_of(error: psycopg.Error) -> str:
    message = _ERROR_PREFIX.sub("", error.diag.message_primary or str(error)).strip()
    return "\n".join(filter(None, (message, error.diag.message_detail, error.diag.message_hint)))


@contextmanager
def explained_errors(connection: psycopg.Connection[Any]) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        raise MadgpuError(
            f"cannot send {error.object[error.start : error.end]!r} to the server as "
            f"{error.encoding}; remove it, or use a database and a locale with UTF-8"
        ) from error
    except psycopg.Error as error:
        message = message_of(error)
        if _NO_EXTENSION.match(message):
            raise MadgpuError(
                f'database "{connection.info.dbname}" does not have madgpu; connect to one that '
                "does, or run madgpu install and then CREATE EXTENSION madgpu CASCADE",
                NOT_READY,
            ) from error
        sqlstate = error.sqlstate or (CONNECTION_FAILURE if connection.closed else "22000")
        raise MadgpuError(message, sqlstate) from error
