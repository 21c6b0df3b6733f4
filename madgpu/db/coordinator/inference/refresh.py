"""Compares an output with its source, for the option "key". It needs no trigger on the source.

Each output row has a hash of the model's version and of the row's inputs. That hash is worked out
in the same scan that reads the inputs, so a row that changes meanwhile is at worst left for the
next refresh.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from madgpu.common import errors
from madgpu.common.columns import TIMES, Column, Type
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote, some_of
from madgpu.db.coordinator.jobs.result_table import ResultTable
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime.catalog import Table

HASH = Column("madgpu_hash", Type(2950, "pg_catalog", "uuid"), "uuid")


class Refresh:
    def __init__(
        self,
        output: ResultTable,
        source: Source,
        keys: Sequence[Column],
        kept: Sequence[Column],
        inputs: Sequence[Column],
        settings: Any,
    ) -> None:
        self._output, self._source, self._session = output, source, source.session
        self._keys, self._kept, self._inputs = keys, kept, inputs
        self._copied = [each for each in kept if each not in keys]
        # The caller's time zone can change how a model reads a time.
        zones = [each.zone for each in inputs if each.type.scalar_name in TIMES]
        self._version = hashlib.sha256(json.dumps([settings, zones]).encode()).hexdigest()
        # It has a row for each key that differs, with the kind of difference.
        self._changes = Table("pg_temp", f"madgpu_changes_{secrets.token_hex(8)}")
        self._counts: dict[str, int] = {}

    def _text(self, columns: Sequence[Column], alias: str = "s") -> str:
        """The SQL of the columns as one text, which compares for any type, and for NULL too."""

        def value(column: Column) -> str:
            sql = f"{alias}.{quote(column.name)}"
            if column.type.builtin_name == "bytea":
                return f"pg_catalog.md5({sql}::pg_catalog.bytea)"
            return f"madgpu._exact_text({sql})" if column.type.scalar_name == "timestamptz" else sql

        return f'({self._source.literal(list(map(value, columns)))} COLLATE pg_catalog."C")'

    @property
    def _hash(self) -> str:
        text = f"pg_catalog.textcat('{self._version}', {self._text(self._inputs)})"
        return f"pg_catalog.md5({text})::pg_catalog.uuid"

    async def _change(self, sql: str) -> int:
        return await self._session.change(sql, settings=self._session.callers_path())

    async def compare(self, has_chunks: bool) -> None:
        session, key = self._session, self._text(self._keys)
        # The planner knows little about joins on these keys, and a nested loop could take hours.
        session.use_settings({"enable_nestloop": "off"})
        copied = f"pg_catalog.md5({self._text(self._copied)})" if self._copied else "''::text"
        first = "CASE WHEN s.chunk_index = 0 THEN 1 ELSE 0 END" if has_chunks else "1"
        stored = f"""COALESCE(s.{HASH.name}::text, '') COLLATE pg_catalog."C\""""
        both = f"SELECT {key}, 1, 0, {self._hash}::text, {copied} FROM {self._source.sql}"
        if not self._output.is_outdated:
            both += (
                f" UNION ALL SELECT {key}, 0, {first}, {stored}, {copied}"
                f" FROM {self._output.table.sql} AS s"
            )
        await self._change(
            f"CREATE TEMPORARY TABLE {self._changes.sql} ON COMMIT DROP AS SELECT * FROM ("
            " SELECT key, CASE WHEN pg_catalog.sum(sources) > 1::int8 THEN 'repeated'"
            "  WHEN pg_catalog.sum(sources) = 0::int8 THEN 'gone'"
            "  WHEN pg_catalog.count(*) = 1::int8 THEN 'new'"
            "  WHEN pg_catalog.sum(outputs) <> 1::int8"
            "   OR pg_catalog.min(hash) <> pg_catalog.max(hash) THEN 'stale'"
            "  WHEN pg_catalog.min(copied) <> pg_catalog.max(copied) THEN 'recopied' END AS change"
            f" FROM ({both}) AS t(key, sources, outputs, hash, copied) GROUP BY key"
            f") AS compared WHERE change IS NOT NULL{' DISTRIBUTED BY (key)' * session.greenplum}"
        )
        await session.change(f"ANALYZE {self._changes.sql}")
        await session.new_snapshot()
        found = await session.rows(
            f"SELECT change, count(*), min(key) AS key FROM {self._changes.sql} GROUP BY 1"
        )
        self._counts = {row["change"]: row["count"] for row in found}
        for row in found:
            if row["change"] == "repeated":
                raise MadgpuError(
                    f"the key {some_of([each.name for each in self._keys])} is not unique in "
                    f"{self._source.table.sql}: several rows have {row['key'][:200]}; choose "
                    "columns that identify a row",
                    errors.BAD_DATA,
                )
        new, stale, gone = (self._counts.get(each, 0) for each in ("new", "stale", "gone"))
        session.notice(
            f"refreshing {self._output.table.sql}: {new} rows are new, {stale} have changed, and "
            f"{gone} are gone"
        )

    @property
    def has_work(self) -> bool:
        return bool(self._counts.keys() & {"new", "stale"})

    def _rows(self, listed: Sequence[str], *changes: str) -> str:
        """A query for the source's rows whose keys have one of these changes."""
        kinds = ", ".join(f"'{each}'" for each in changes)
        return (
            f"(SELECT {', '.join(listed)} FROM {self._source.sql}, {self._changes.sql} AS c"
            f" WHERE c.key = {self._text(self._keys)} AND c.change IN ({kinds}))"
        )

    def rows_to_compute(self) -> Source:
        columns = {each.name: each for each in (*self._kept, *self._inputs)}
        listed = [*(f"s.{quote(name)}" for name in columns), f"{self._hash} AS {HASH.name}"]
        return replace(
            self._source,
            columns={**columns, HASH.name: HASH},
            relation=self._rows(listed, "new", "stale"),
            spread=False,
        )

    async def clear(self) -> None:
        """Deletes the rows that are gone or stale, and updates the other rows' kept columns."""
        await self._output.clear()
        table, key = self._output.table.sql, self._text(self._keys, "o")
        if "recopied" in self._counts:
            names = [quote(each.name) for each in self._copied]
            values = [f"s.{name} AS v{n}" for n, name in enumerate(names)]
            assigned = ", ".join(f"{name} = r.v{n}" for n, name in enumerate(names))
            rows = self._rows(["c.key", *values], "recopied")
            await self._change(
                f"UPDATE {table} AS o SET {assigned} FROM {rows} AS r WHERE r.key = {key}"
            )
        if self._counts.keys() & {"gone", "stale"}:
            await self._change(
                f"DELETE FROM {table} AS o USING {self._changes.sql} AS c"
                f" WHERE c.key = {key} AND c.change IN ('gone', 'stale')"
            )
        await self._session.change(f"DROP TABLE {self._changes.sql}")
