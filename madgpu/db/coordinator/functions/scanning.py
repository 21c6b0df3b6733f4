"""Takes a source's rows to the workers of a function. A group's rows all go to one worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from madgpu.common import limits
from madgpu.common.columns import Column
from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.db.coordinator.functions.wire import Wire, field_of, has_fixed_width
from madgpu.db.coordinator.jobs.row_feed import RowFeed, marked
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.devices.placement.cluster import segment_of
from madgpu.protocol.row_buffer import new_marker
from madgpu.worker.workloads.function.messages import OpenBatches

# A value of a fixed width takes at most this many bytes of a record.
_VALUE_BYTES = 24
# A table's own pages hold rows of up to about this size. Longer values are stored out of line.
_INLINE_ROW_BYTES = 2048


@dataclass
class Scanning:
    source: Source
    wire: Wire
    columns: Sequence[Column]
    # The columns of `group_by`.
    keys: Sequence[Column]

    def __post_init__(self) -> None:
        self._marker = new_marker()

    def opening(self) -> OpenBatches:
        columns, keys = list(map(field_of, self.columns)), list(map(field_of, self.keys))
        return OpenBatches(self._marker.hex(), columns, keys)

    async def require_readable(self) -> None:
        """Has the server check the caller's rights now, and not once the job has its GPUs."""
        record = self.wire.record(self.columns)
        await self.source.session.scan(f"SELECT {record} FROM {self.source.sql} LIMIT 0")

    async def count_groups(self) -> int:
        source, keys = self.source, ", ".join(key.sql for key in self.keys)
        groups = f"SELECT 1 FROM {source.sql} GROUP BY {keys} LIMIT {limits.GROUPS + 1}"
        (row,) = await source.session.scan(f"SELECT pg_catalog.count(*) FROM ({groups}) AS groups")
        if row["count"] > limits.GROUPS:
            raise MadgpuError(
                f"group_by makes more than {limits.GROUPS:,} groups of {source.table.sql}; group "
                "by coarser columns, and divide the rows further in the function",
                LIMIT_EXCEEDED,
            )
        return int(row["count"])

    async def _row_bytes(self) -> int | None:
        if all(map(has_fixed_width, self.columns)):
            return _VALUE_BYTES * len(self.columns)
        source = self.source
        is_inline = await catalog.has_only_inline_values(source.session, source.table)
        return _INLINE_ROW_BYTES if is_inline and source.relation == source.table.sql else None

    async def scan_rows(self, group: WorkerGroup, feed: RowFeed) -> None:
        row = marked(self._marker, self.wire.record(self.columns))
        await feed.scan(group, self._marker, [row], row_bytes=await self._row_bytes())

    async def scan_groups(self, group: WorkerGroup) -> None:
        """SQL decides which rows are a group, and gives them one key even if their bytes differ."""
        window = f"PARTITION BY {', '.join(key.sql for key in self.keys)}"
        keyed = (
            f"(SELECT pg_catalog.first_value({self.wire.record(self.keys)}) OVER ({window}) AS key,"
            f" {self.wire.record(self.columns)} AS record FROM {self.source.sql})"
        )
        feed = RowFeed(
            replace(self.source, relation=keyed, spread=False),
            idle=set(),
            is_empty=False,
            hashed="pg_catalog.hashtext(pg_catalog.encode(s.key, 'hex'))",
        )
        firsts = [worker for worker in group.workers if worker == segment_of(worker)]
        # On PostgreSQL one process deals the rows out, and it does so without looking at them.
        firsts = firsts if group.session.greenplum else firsts[:1]
        fields = [marked(self._marker, each) for each in ("s.key", "s.record")]
        await feed.scan(group, self._marker, fields, firsts)
