"""The connection that a function runs in: queries, messages and settings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from madgpu.db.names import quote
from madgpu.errors import MadgpuError
from madgpu.host.installation import Installation

Row = dict[str, Any]

ERROR_PREFIX = "madgpu: "
_PINNED_PATH = "pg_catalog, pg_temp"
_TYPES = {str: "text", int: "int8", bytes: "bytea", list: "text[]", type(None): "text"}


def sqlstate_of(error: Any) -> str:
    """Greenplum 6 gives a database error's SQLSTATE only in its packed form."""
    packed = getattr(error, "spidata", None)
    if not packed:
        return ""
    return "".join(chr(48 + (packed[0] >> shift & 63)) for shift in range(0, 30, 6))


class Session:
    def __init__(self, plpy: Any, installation: Installation) -> None:
        self._plpy = plpy
        self.installation = installation
        self.DatabaseError: type[Exception] = plpy.SPIError
        self.version = int(self.setting("server_version_num"))
        self.greenplum: bool = self.value(
            "SELECT pg_catalog.to_regclass('pg_catalog.gp_segment_configuration') IS NOT NULL"
        )
        # -1 on the coordinator, and on PostgreSQL.
        self.content = int(self.setting("gp_contentid")) if self.greenplum else -1
        # The caller's search path, and where its new tables go.
        self.schemas: list[str] = []
        self.creation_schema: str | None = None

    def _execute(self, sql: str, parameters: Sequence[Any]) -> Any:
        try:
            if not parameters:
                return self._plpy.execute(sql)
            types = [f"pg_catalog.{_TYPES[type(value)]}" for value in parameters]
            return self._plpy.execute(self._plpy.prepare(sql, types), parameters)
        except self.DatabaseError as error:
            # What a set-returning function raises midway becomes the detail of another error.
            for text in (str(error), getattr(error, "spidata", [0, None])[1] or ""):
                if text.startswith(ERROR_PREFIX):
                    raise MadgpuError(text[len(ERROR_PREFIX) :], sqlstate_of(error)) from None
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
        self._plpy.execute("SELECT 1")

    def notice(self, text: str) -> None:
        self._plpy.notice(text)

    def debug(self, text: str) -> None:
        self._plpy.debug(text)

    def warning(self, text: str) -> None:
        self._plpy.warning(text)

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
