"""One call's use of its connection: queries, messages and settings. It does no I/O itself."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Union

from madgpu.common.sql_names import quote
from madgpu.db.runtime.process import Process
from madgpu.db.runtime.statements import Action, Result, Statement
from madgpu.devices.host.installation import Installation

Row = dict[str, Any]
# A list is sent as the text of an array, so its statement must cast it.
Parameter = Union[str, Sequence[Union[str, None]], None]

_PINNED_PATH = "pg_catalog, pg_temp"
_PAUSE_SECONDS = 0.05


def array_literal(values: Iterable[object]) -> str:
    def element(value: object) -> str:
        text = str(value).replace("\\", "\\\\").replace('"', '\\"')
        return "NULL" if value is None else f'"{text}"'

    return "{" + ",".join(map(element, values)) + "}"


def _as_json(sql: str) -> str:
    return f"SELECT pg_catalog.json_agg(found.*), NULL::pg_catalog.bytea[] FROM ({sql}) AS found"


class Session:
    """Its queries see the database as it was at the call's start, or at the last `new_snapshot`."""

    def __init__(
        self, process: Process, installation: Installation, check_cancel: Callable[[], None]
    ) -> None:
        self.process = process
        self.version, self.greenplum = process.version, process.greenplum
        self.installation = installation
        # Code that waits outside a coroutine calls this. It has no effect on Greenplum's
        # coordinator.
        self.check_cancel = check_cancel
        # The caller's search path, and where its new tables go.
        self.schemas: list[str] = []
        self.creation_schema: str | None = None
        # The driver sends these ahead of the next statement.
        self.messages: deque[Statement] = deque()
        # The settings that the next statement needs, those in force now, and the caller's own.
        self._wanted: dict[str, str] = {}
        self._applied: dict[str, str] = {}
        self._callers: dict[str, str] = {}
        self._last_statement = time.monotonic()

    async def pin_search_path(self) -> None:
        """Notes the caller's search path. From here on, names resolve in pg_catalog alone."""
        (caller,) = await self.rows(
            "SELECT pg_catalog.current_schemas(true) AS path, pg_catalog.current_schema() AS first"
        )
        self.schemas, self.creation_schema = caller["path"], caller["first"]
        self.use_settings({"search_path": _PINNED_PATH})

    def use_settings(self, settings: Mapping[str, str]) -> None:
        """Uses these settings for the rest of the call."""
        self._wanted.update(settings)

    def callers_path(self) -> dict[str, str]:
        """The search path for a statement that runs the caller's views, policies or domains.

        Such a statement must name the schema of each function, and use an operator only on exactly
        its own types. Otherwise a user's function or operator could take its place.
        """
        own = [quote(name) for name in self.schemas if not name.startswith("pg_")]
        return {"search_path": ", ".join(["pg_catalog", *own, "pg_temp"])}

    async def callers_setting(self, name: str) -> str:
        if name in self._callers:
            return self._callers[name]
        return str(await self.value("SELECT pg_catalog.current_setting($1)", name))

    def overridden_settings(self) -> dict[str, str]:
        """The caller's values of the settings that this call has chosen for itself."""
        return dict(self._callers)

    async def restore_settings(self) -> None:
        self._wanted = {}
        await self._apply({})

    def note_rollback(self) -> None:
        self._applied, self._callers = {}, {}

    async def _apply(self, settings: Mapping[str, str]) -> None:
        wanted = {**self._callers, **self._wanted, **settings}
        if new := [name for name in wanted if name not in self._callers]:
            found = await self._for_each(
                "pg_catalog.current_setting({name})", dict.fromkeys(new, "")
            )
            self._callers.update(found)
            self._applied.update(found)
        # On Greenplum each change is a round trip to every segment.
        if changes := {
            name: wanted[name] for name in wanted if wanted[name] != self._applied[name]
        }:
            await self._for_each("pg_catalog.set_config({name}, {value}, true)", changes)
            self._applied.update(changes)

    async def _for_each(self, expression: str, settings: Mapping[str, str]) -> dict[str, str]:
        # The query has no FROM clause, because Greenplum might then run it on a segment.
        calls = ", ".join(
            expression.format(name=f"($1::text[])[{n}]", value=f"($2::text[])[{n}]")
            for n in range(1, len(settings) + 1)
        )
        sql = f"SELECT pg_catalog.to_json(ARRAY[{calls}]), NULL::pg_catalog.bytea[]"
        texts = array_literal(settings), array_literal(settings.values())
        result = await Statement(Action.QUERY, sql, texts)
        return dict(zip(settings, json.loads(result.text or "")))

    async def _run(
        self,
        action: Action,
        sql: str,
        parameters: Sequence[Parameter] = (),
        data: bytes | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> Result:
        await self._apply(settings or {})
        texts = [p if p is None or isinstance(p, str) else array_literal(p) for p in parameters]
        result = await Statement(action, sql, texts, data)
        self._last_statement = time.monotonic()
        return result

    async def rows(
        self,
        sql: str,
        *parameters: Parameter,
        settings: Mapping[str, str] | None = None,
        guarded: bool = False,
    ) -> list[Row]:
        """Runs a query, and returns its rows as JSON gives them.

        An error rolls the whole call back, unless the query is `guarded`.
        """
        action = Action.GUARDED if guarded else Action.QUERY
        result = await self._run(action, _as_json(sql), parameters, settings=settings)
        rows: list[Row] = json.loads(result.text or "[]")
        return rows

    async def value(self, sql: str, *parameters: Parameter) -> Any:
        rows = await self.rows(sql, *parameters)
        return next(iter(rows[0].values())) if rows else None

    async def scan(self, sql: str, *parameters: Parameter) -> list[Row]:
        """Runs a query that reads a user's table, under `callers_path`."""
        return await self.rows(sql, *parameters, settings=self.callers_path())

    async def blobs(
        self,
        sql: str,
        *parameters: Parameter,
        data: bytes | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> Sequence[bytes | None]:
        """The values of a query's one bytea column. In it, $4 is `data`."""
        gathered = f"SELECT NULL::pg_catalog.text, ARRAY({sql})"
        return (await self._run(Action.QUERY, gathered, parameters, data, settings)).blobs or ()

    async def change(
        self,
        sql: str,
        *parameters: Parameter,
        data: bytes | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> int:
        """Runs a statement that writes or locks, and returns how many rows it touched."""
        return int((await self._run(Action.WRITE, sql, parameters, data, settings)).text or 0)

    async def new_snapshot(self) -> None:
        await Statement(Action.NEW_SNAPSHOT)

    async def pause(self) -> None:
        """Lets notices out and a cancel in. The server can do neither while Python runs."""
        if self.messages or time.monotonic() - self._last_statement > _PAUSE_SECONDS:
            await Statement(Action.QUERY, "SELECT NULL::pg_catalog.text, NULL::pg_catalog.bytea[]")
            self._last_statement = time.monotonic()

    def debug(self, text: str) -> None:
        self.messages.append(Statement(Action.DEBUG, text))

    def notice(self, text: str, progress: Mapping[str, Any] | None = None) -> None:
        """`progress` says the same for programs, as JSON in the notice's field "column"."""
        self.messages.append(
            Statement(Action.NOTICE, text, [json.dumps(progress)] if progress else [])
        )

    def warning(self, text: str) -> None:
        self.messages.append(Statement(Action.WARNING, text))
