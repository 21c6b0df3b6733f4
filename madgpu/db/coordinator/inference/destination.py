"""Where predict and embed write, and which of the source's rows they must compute for that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.inference.refresh import HASH, Refresh
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.result_table import ResultTable, distinct
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Session
from madgpu.model.description import Json

Added = Sequence[tuple[str, str]]


@dataclass
class Computation:
    """All that decides a row's result."""

    inputs: Sequence[Column]
    # The model's version, and the options that change its answers, as JSON.
    settings: Any


@dataclass
class Destination:
    table: ResultTable
    # The rows to compute, and those of their columns that go into the table.
    source: Source
    kept: Sequence[Column]
    refresh: Refresh | None = None

    @classmethod
    async def claim(
        cls,
        cluster: Cluster,
        source: Source,
        name: str | None,
        kept: Sequence[Column],
        added: Added,
        options: Json,
        computation: Computation,
    ) -> Destination:
        """`added` has the name and the type of each column that the model computes."""
        if "key" not in options:
            columns = distinct([*((each.name, each.declared) for each in kept), *added])
            table = await ResultTable.claim(cluster, name, columns, options, source.table)
            return cls(table, source, kept)
        if options.get("append"):
            raise MadgpuError("give either key, to bring the output up to date, or append")
        keys = source.chosen(options["key"], "key")
        if HASH.name in (each.name for each in keys):
            raise MadgpuError(f"{HASH.name} is madgpu's own column; choose another key")
        kept = [*(k for k in keys if k not in kept), *(c for c in kept if c.name != HASH.name)]
        columns = distinct([*((each.name, each.declared) for each in (*kept, HASH)), *added])
        table = await ResultTable.claim(cluster, name, columns, options, source.table, HASH.name)
        refresh = Refresh(table, source, keys, kept, computation.inputs, computation.settings)
        await refresh.compare(has_chunks="chunk_index" in dict(added))
        return cls(table, refresh.rows_to_compute(), [*kept, HASH], refresh)

    @property
    def is_current(self) -> bool:
        """Whether a refresh has found no row to compute."""
        return self.refresh is not None and not self.refresh.has_work

    async def clear(self) -> None:
        """Removes the outdated rows. Call it after the source is read."""
        await (self.refresh or self.table).clear()


async def refreshed_vector_type(session: Session, name: str | None, options: Json) -> str | None:
    """The type of the embeddings that a refresh will add to, if it is one of pgvector's."""
    if "key" not in options or options.get("replace") or options.get("type") == "real[]":
        return None
    table = await catalog.find(session, name, "output")
    column = (await catalog.columns_of(session, table)).get("embedding") if table else None
    return column.declared if column and column.type.is_vector else None
