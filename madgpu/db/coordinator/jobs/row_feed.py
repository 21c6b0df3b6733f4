"""Gets each row of a source to exactly one worker, whatever the workload makes of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from madgpu.common.errors import LOCK_NOT_AVAILABLE, MadgpuError
from madgpu.db.coordinator.jobs.cluster import SECRET, Cluster, Scan, Splits
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime.session import Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.devices.placement import routing
from madgpu.devices.placement.cluster import segment_of

# The source's own tables are locked ahead of the job, but a function in a view may read others.
_LOCK_TIMEOUT = "2s"
_LABEL_BUCKETS = 64


async def is_in_utf8(session: Session) -> bool:
    """Whether the database stores text as the workers read it, so that it needs no conversion."""
    return bool(await session.value("SELECT pg_catalog.getdatabaseencoding()") == "UTF8")


def constant(data: bytes) -> str:
    return f"pg_catalog.decode('{data.hex()}', 'hex')"


def marked(marker: bytes, data: str) -> str:
    """The SQL of a field that has this bytea."""
    return f"pg_catalog.byteacat({constant(marker)}, {data})"


class Labels(NamedTuple):
    """The SQL of a label, as a class or as a number. Each worker needs a like share of them."""

    text: str | None = None
    number: str | None = None


@dataclass
class RowFeed:
    """Where a source's rows are, and the scan that takes them to the workers."""

    source: Source
    # The segments that need no worker.
    idle: set[int]
    is_empty: bool
    # The number of rows on each segment. None unless the source is a table spread over them.
    rows: dict[int, int] | None = None
    # Whether the workers need shards of like size, as they do to train one model.
    balances: bool = False
    # Whether the segments' labels differ too much for that.
    labels_skewed: bool = False
    # Whether each worker must get a random sample of the rows.
    mixes: bool = False
    # The SQL of an int4 over the row `s`. Rows that agree in it go to the same segment.
    hashed: str | None = None

    @classmethod
    async def of(cls, cluster: Cluster, source: Source, labels: Labels | None = None) -> RowFeed:
        """With `labels`, rows are moved if the segments differ much in them, or in size."""
        contents = [segment.content for segment in cluster.segments]
        if not source.spread:
            rows = await source.count_up_to(len(contents))
            return cls(source, set(contents[rows:]), is_empty=not rows)
        bucket, number = "0", "NULL::float8"
        if labels and labels.text:
            bucket = f"pg_catalog.hashtext({labels.text}) & {_LABEL_BUCKETS - 1}"
        if labels and labels.number:
            value = f"{labels.number}::float8"
            number = f"CASE WHEN pg_catalog.abs({value}) < 1e38::float8 THEN {value} END"
        groups = await source.session.scan(
            "SELECT id, bucket, pg_catalog.count(*), pg_catalog.avg(x), pg_catalog.var_pop(x) FROM"
            f" (SELECT gp_segment_id, {bucket}, {number} FROM {source.sql}) AS t(id, bucket, x)"
            " GROUP BY 1, 2"
        )
        buckets: dict[int, Counter[int]] = defaultdict(Counter)
        for group in groups:
            buckets[group["id"]][group["bucket"]] = group["count"]
        moments = [
            (g["count"], g["avg"], float(g["var_pop"])) for g in groups if g["avg"] is not None
        ]
        skewed = routing.classes_skewed(list(buckets.values()))
        return cls(
            source,
            idle=set(contents) - set(buckets),
            is_empty=not groups,
            rows={segment: sum(counts.values()) for segment, counts in buckets.items()},
            balances=labels is not None,
            labels_skewed=skewed or (bool(moments) and routing.means_skewed(moments)),
        )

    def deal_among_all(self, cluster: Cluster) -> None:
        """Gives every segment an even, random part of the rows, wherever they are stored."""
        self.mixes = True
        if self.rows is not None:
            self.idle = {each.content for each in cluster.segments[sum(self.rows.values()) :]}

    async def start(self, group: WorkerGroup) -> None:
        """Waits for the devices, and starts the workers that these rows need."""
        await group.start(self.idle, may_receive=self.rows is not None)

    def _splits(self, group: WorkerGroup, workers: list[int]) -> Splits:
        rows, name = self.rows, self.source.table.sql
        if rows is None or self.mixes:
            return [{"among": len(workers)}]
        balances = self.balances and len(workers) > 1
        lasting = "for this job; to save that step, distribute it randomly or by a unique key"
        if balances and self.labels_skewed:
            group.session.notice(
                f"the labels of {name} are skewed across segments, which would cost accuracy: its "
                f"rows are redistributed {lasting}"
            )
            return [{"among": len(workers)}]
        sizes = [rows.get(worker, 0) for worker in workers]
        if set(rows) <= set(workers):
            if not (balances and routing.sizes_skewed(sizes)):
                return None
            group.session.notice(
                f"the shards of {name} are skewed in size ({min(sizes)} to {max(sizes)} rows): "
                f"its rows are redistributed {lasting}"
            )
        hostnames = {segment.content: segment.hostname for segment in group.cluster.segments}
        by_segment = routing.balance(rows, workers, hostnames)
        return [by_segment.get(segment) for segment in sorted(hostnames)]

    async def scan(
        self,
        group: WorkerGroup,
        marker: bytes,
        fields: list[str],
        workers: Sequence[int] | None = None,
        row_bytes: int | None = None,
    ) -> None:
        """Sends the rows to these workers, or to all. Each must have opened its `RowInput`.

        A field is the SQL of a bytea over the row `s`. It starts with the marker, and is never
        NULL. `row_bytes` is roughly what a row's fields take, if that is bounded.
        """
        workers = sorted(workers or group.workers)
        stream = {
            "secret": SECRET,
            "marker": marker.hex(),
            "workers": workers,
            "fields": len(fields),
        }
        if any(each.gpu for each in group.workers.values()):
            group.session.use_settings({"lock_timeout": _LOCK_TIMEOUT})
        splits = self._splits(group, list(map(segment_of, workers)))
        scan = Scan(stream, fields, self.source, splits, row_bytes, self.hashed, self.mixes)
        try:
            await group.cluster.feed(scan)
        except (MadgpuError, DatabaseError) as error:
            if error.sqlstate != LOCK_NOT_AVAILABLE:
                raise
            raise MadgpuError(
                f"reading {self.source.table.sql} needs a lock that another transaction holds "
                f"({error}); run this again, or LOCK that table first",
                LOCK_NOT_AVAILABLE,
            ) from None
