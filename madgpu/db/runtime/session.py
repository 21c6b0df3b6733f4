"""The connection that a function runs in: queries, messages and settings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.db.runtime import process as backend
from madgpu.db.runtime.names import quote
from madgpu.errors import MadgpuError
from madgpu.host.installation import Installation

Row = dict[str, Any]

ERROR_PREFIX = "madgpu: "
_PINNED_PATH = "pg_catalog, pg_temp"
_TYPES = {str: "text", int: "int8", bytes: "bytea", list: "text[]", type(None): "text"}


def _sqlstate_of(error: Any) -> str:
    """Greenplum 6 gives a database error's SQLSTATE only in its packed form."""
    packed = getattr(error, "spidata", None)
    if not packed:
        return ""
    return "".join(chr(48 + (packed[0] >> shift & 63)) for shift in range(0, 30, 6))


@dataclass(frozen=True)
class Backend:
    """What never changes in a database process."""

    version: int
    greenplum: bool = False
    # -1 on the coordinator, and on PostgreSQL.
    content: int = -1
    # Whether its queries reach Greenplum's segments.
    dispatches: bool = False

    @classmethod
    def of(cls, plpy: Any) -> Backend:
        def setting(name: str) -> str:
            return str(plpy.execute(f"SELECT pg_catalog.current_setting('{name}') AS v")[0]["v"])

        version = int(setting("server_version_num"))
        if not plpy.execute("SELECT pg_catalog.to_regclass('pg_catalog.gp_id') AS v")[0]["v"]:
            return cls(version)
        return cls(version, True, int(setting("gp_contentid")), setting("gp_role") == "dispatch")


class Session:
    def __init__(self, plpy: Any, installation: Installation, process: Backend) -> None:
        self._plpy = plpy
        self.installation = installation
        self.DatabaseError: type[Exception] = plpy.SPIError
        self.version, self.greenplum = process.version, process.greenplum
        self.content, self.dispatches = process.content, process.dispatches
        self._uninterrupted: Callable[[], contextlib.AbstractContextManager[None]] = (
            backend.holding_interrupts if self.dispatches else contextlib.nullcontext
        )
        # The caller's search path, and where its new tables go.
        self.schemas: list[str] = []
        self.creation_schema: str | None = None

    def _execute(self, sql: str, parameters: Sequence[Any]) -> Any:
        """On Greenplum, a query with parameters cannot be cancelled while it waits for a table's
        lock; so the first query of a user's table has none."""
        if self.dispatches:
            sql = f"SELECT madgpu._resume(); {sql}"
        try:
            if not parameters:
                with self._uninterrupted():
                    return self._plpy.execute(sql)
            types = [f"pg_catalog.{_TYPES[type(value)]}" for value in parameters]
            with self._uninterrupted():
                plan = self._plpy.prepare(sql, types)
                return self._plpy.execute(plan, parameters)
        except self.DatabaseError as error:
            # What a set-returning function raises midway becomes the detail of another error.
            for text in (str(error), getattr(error, "spidata", [0, None])[1] or ""):
                if text.startswith(ERROR_PREFIX):
                    raise MadgpuError(text[len(ERROR_PREFIX) :], _sqlstate_of(error)) from None
            raise

    def rows(self, sql: str, *parameters: Any) -> list[Row]:
        return list(self._execute(sql, parameters))

    def value(self, sql: str, *parameters: Any) -> Any:
        rows = self.rows(sql, *parameters)
        return next(iter(rows[0].values())) if rows else None

    def change(self, sql: str) -> int:
        """Runs a statement, and returns how many rows it touched."""
        return int(self._execute(sql, ()).nrows())

    def setting(self, name: str) -> str:
        return str(self.value("SELECT pg_catalog.current_setting($1)", name))

    def pause(self) -> None:
        """Lets a cancel or a timeout through; the server cannot while Python runs."""
        self._execute("SELECT 1", ())

    def _say(self, level: str, text: str) -> None:
        # Greenplum 6 would give a cancel that arrived here another SQLSTATE.
        with self._uninterrupted():
            getattr(self._plpy, level)(text)

    def debug(self, text: str) -> None:
        self._say("debug", text)

    def notice(self, text: str) -> None:
        self._say("notice", text)

    def warning(self, text: str) -> None:
        self._say("warning", text)

    @contextlib.contextmanager
    def settings(self, wanted: Mapping[str, str]) -> Iterator[None]:
        before = {name: self.setting(name) for name in wanted}
        changed = [name for name in wanted if wanted[name] != before[name]]
        for name in changed:
            self._set(name, wanted[name])
        try:
            yield
        except Exception:
            # The rollback would do it too, but the error may be handled on the way up.
            with contextlib.suppress(self.DatabaseError):
                for name in changed:
                    self._set(name, before[name])
            raise
        for name in changed:
            self._set(name, before[name])

    def _set(self, name: str, value: str) -> None:
        self.rows("SELECT pg_catalog.set_config($1, $2, true)", name, value)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Notes the caller's search path, then resolves names in pg_catalog alone."""
        (caller,) = self.rows(
            "SELECT pg_catalog.current_schemas(true) AS path, pg_catalog.current_schema() AS first"
        )
        outer = self.schemas, self.creation_schema
        self.schemas, self.creation_schema = caller["path"], caller["first"]
        try:
            with self.settings({"search_path": _PINNED_PATH}):
                yield
        finally:
            self.schemas, self.creation_schema = outer

    def scan(self, sql: str, *parameters: Any) -> list[Row]:
        """A query of a user's table. Its views and policies may rely on the caller's path.

        So `sql` must qualify each function, and use operators only on exactly matching types.
        """
        own = [quote(name) for name in self.schemas if not name.startswith("pg_")]
        with self.settings({"search_path": ", ".join(["pg_catalog", *own, "pg_temp"])}):
            return self.rows(sql, *parameters)
