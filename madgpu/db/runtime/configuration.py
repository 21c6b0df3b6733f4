"""The settings of hosts and of roles as last committed, whatever the statement's snapshot.

A job reads all its tables under the snapshot that it took before it queued, and that may be hours
old when it starts. But the server always calls the latest version of a function. So each change
also rewrites a function that returns a copy of the table.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from madgpu.db.runtime.session import Session

Settings = dict[str, Any]

# This locks and releases a table, which makes the transaction notice other commits' changes to
# functions.
_CATCH_UP = (
    "pg_catalog.pg_relation_is_updatable('pg_catalog.pg_ts_parser'::pg_catalog.regclass, true)"
)


@dataclass(frozen=True)
class Configuration:
    table: str
    key: str

    @property
    def _function(self) -> str:
        return f"madgpu._latest_{self.table}"

    async def version(self, session: Session) -> str:
        """The function's copy of the settings, which changes when they do. No segment is asked."""
        sql = f"SELECT CASE WHEN {_CATCH_UP} IS NOT NULL THEN {self._function}() END"
        return str(await session.value(sql))

    async def latest(self, session: Session) -> dict[str, Settings]:
        """The settings by the name of the host or the role."""
        copy = bytes.fromhex(await self.version(session))
        seen = await session.value(
            "SELECT prosrc FROM pg_catalog.pg_proc"
            f" WHERE pg_catalog.oideq(oid, '{self._function}'::pg_catalog.regproc)"
        )
        if f"'{copy.hex()}'" not in seen:
            return dict(json.loads(copy))
        # Nothing has changed since the snapshot, so the table is up to date. It is preferred,
        # because a restore fills the table but not the copy.
        rows = await session.rows(f"SELECT {self.key} AS name, settings FROM madgpu.{self.table}")
        return {row["name"]: row["settings"] for row in rows}

    async def store(self, session: Session, name: str, settings: Settings) -> None:
        """Empty settings remove the name's row."""
        await session.change(f"LOCK madgpu.{self.table} IN EXCLUSIVE MODE")
        await session.new_snapshot()
        every = await self.latest(session)
        every.pop(name, None)
        await session.change(f"DELETE FROM madgpu.{self.table} WHERE {self.key} = $1", name)
        if settings:
            every[name] = settings
            sql = f"INSERT INTO madgpu.{self.table} VALUES ($1, $2::jsonb)"
            await session.change(sql, name, json.dumps(settings))
        copy = json.dumps(every, sort_keys=True).encode().hex()
        await session.change(
            f"CREATE OR REPLACE FUNCTION {self._function}() RETURNS text LANGUAGE plpgsql"
            f" AS $$BEGIN RETURN '{copy}'; END$$"
        )


HOSTS = Configuration("host_settings", "hostname")
ROLES = Configuration("role_settings", "role")
