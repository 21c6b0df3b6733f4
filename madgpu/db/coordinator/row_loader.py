"""Gets each row of a source to exactly one worker."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.db.coordinator.cluster import SECRET, Cluster, Scan, Splits
from madgpu.db.coordinator.row_sql import RowSql, joined
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.vocabulary import other_spellings
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime.statements import DatabaseError
from madgpu.errors import BAD_DATA, LOCK_NOT_AVAILABLE, MadgpuError
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.placement import routing
from madgpu.protocol import requests
from madgpu.protocol.replies import RowCounts
from madgpu.protocol.row_buffer import new_marker

# The source's own tables are locked ahead of the job, but a function in a view may read others.
_LOCK_TIMEOUT = "2s"
_LABEL_BUCKETS = 64


@dataclass
class Survey:
    """Where a source's rows are."""

    # The segments that need no worker.
    idle: set[int]
    empty: bool
    # Each segment's rows. None unless the source is a table that is spread over them.
    rows: dict[int, int] | None = None
    labels_skewed: bool = False


async def survey(cluster: Cluster, source: Source, label: Encoder | None = None) -> Survey:
    contents = [segment.content for segment in cluster.segments]
    if not source.spread:
        rows = await source.count_up_to(len(contents))
        return Survey(set(contents[rows:]), empty=not rows)
    bucket, number = "0", "NULL::float8"
    if isinstance(label, Categories):
        text = label.sql(source.column(label.name))
        bucket = f"pg_catalog.hashtext({text}) & {_LABEL_BUCKETS - 1}"
    elif label and not label.shape:
        value = f"{label.sql(source.column(label.name))}::float8"
        number = f"CASE WHEN pg_catalog.abs({value}) < 1e38::float8 THEN {value} END"
    groups = await source.session.scan(
        "SELECT id, bucket, pg_catalog.count(*), pg_catalog.avg(x), pg_catalog.var_pop(x) FROM"
        f" (SELECT gp_segment_id, {bucket}, {number} FROM {source.sql}) AS t(id, bucket, x)"
        " GROUP BY 1, 2"
    )
    buckets: dict[int, Counter[int]] = defaultdict(Counter)
    for group in groups:
        buckets[group["id"]][group["bucket"]] = group["count"]
    moments = [(g["count"], g["avg"], float(g["var_pop"])) for g in groups if g["avg"] is not None]
    skewed = routing.classes_skewed(list(buckets.values()))
    return Survey(
        idle=set(contents) - set(buckets),
        empty=not groups,
        rows={segment: sum(counts.values()) for segment, counts in buckets.items()},
        labels_skewed=skewed or (bool(moments) and routing.means_skewed(moments)),
    )


@dataclass
class RowLoader:
    """One source on its way to the workers."""

    source: Source
    survey: Survey
    _encoding: Encoding
    _purpose: requests.Purpose
    _nulls: requests.Nulls
    _row: RowSql
    _spellings: dict[str, dict[str, int]]

    @classmethod
    async def of(
        cls,
        cluster: Cluster,
        source: Source,
        encoding: Encoding,
        purpose: requests.Purpose,
        nulls: requests.Nulls,
    ) -> RowLoader:
        labelled = purpose != "predict"
        columns = encoding.columns(labelled)
        row = RowSql(source, columns, await source.check_fits(encoding, labelled))
        found = await survey(cluster, source, encoding.labels[0] if purpose == "train" else None)
        if found.empty and purpose != "predict":
            raise MadgpuError(f"{source.table.sql} has no rows", BAD_DATA)
        return cls(
            source, found, encoding, purpose, nulls, row, await other_spellings(source, columns)
        )

    async def start(self, group: WorkerGroup) -> None:
        await group.start(self.survey.idle, may_receive=self.survey.rows is not None)

    def _splits(self, group: WorkerGroup, workers: list[int]) -> Splits:
        rows, name = self.survey.rows, self.source.table.sql
        if rows is None:
            return [{"among": len(workers)}]
        training = self._purpose == "train" and len(workers) > 1
        lasting = "for this job; to save that step, distribute it randomly or by a unique key"
        if training and self.survey.labels_skewed:
            group.session.notice(
                f"the labels of {name} are skewed across segments, which would cost accuracy: its "
                f"rows are redistributed {lasting}"
            )
            return [{"among": len(workers)}]
        sizes = [rows.get(worker, 0) for worker in workers]
        if set(rows) <= set(workers):
            if not (training and routing.sizes_skewed(sizes)):
                return None
            group.session.notice(
                f"the shards of {name} are skewed in size ({min(sizes)} to {max(sizes)} rows): "
                f"its rows are redistributed {lasting}"
            )
        hostnames = {segment.content: segment.hostname for segment in group.cluster.segments}
        by_segment = routing.balance(rows, workers, hostnames)
        return [by_segment.get(segment) for segment in sorted(hostnames)]

    async def run(
        self,
        group: WorkerGroup,
        dataset: str,
        workers: Sequence[int] | None = None,
        keep: Sequence[str] | None = None,
        seal: requests.Seal | None = None,
    ) -> dict[int, RowCounts]:
        """Scans the source, and returns what each worker got."""
        workers = sorted(workers or group.workers)
        encoding, layout = self._encoding.to_json(), self._row.layout.columns
        marker, shapes = new_marker(), self._row.array_shapes
        opening = requests.Open(
            dataset,
            self._purpose,
            self._nulls,
            encoding,
            layout,
            marker.hex(),
            shapes,
            self._spellings,
        )
        await group.ask(opening, workers)
        try:
            await self._scan(group, workers, marker, keep)
            counts = await group.ask(seal or requests.Seal(), workers)
        except (MadgpuError, DatabaseError) as error:
            if error.sqlstate == LOCK_NOT_AVAILABLE:
                raise MadgpuError(
                    f"reading {self.source.table.sql} needs a lock that another transaction holds "
                    f"({error}); run this again, or LOCK that table first",
                    LOCK_NOT_AVAILABLE,
                ) from None
            if error.sqlstate != BAD_DATA:
                raise
            raise await self._row.diagnose(self._nulls != "error") or error from None
        self._report(group, list(counts.values()))
        return counts

    async def _scan(
        self, group: WorkerGroup, workers: list[int], marker: bytes, keep: Sequence[str] | None
    ) -> None:
        in_utf8 = await group.session.value("SELECT pg_catalog.getdatabaseencoding()") == "UTF8"
        fields = self._row.fields(marker, keep, in_utf8)
        stream = {
            "secret": SECRET,
            "marker": marker.hex(),
            "workers": workers,
            "fields": len(fields),
        }
        if any(each.gpu for each in group.workers.values()):
            group.session.use_settings({"lock_timeout": _LOCK_TIMEOUT})
        row, splits = joined("byteacat", fields), self._splits(group, workers)
        row_bytes = None if keep else 4 * self._row.layout.width
        await group.cluster.feed(Scan(stream, row, self.source, splits, row_bytes))

    def _report(self, group: WorkerGroup, counts: Sequence[RowCounts]) -> None:
        name, notice = self.source.table.sql, group.session.notice
        incomplete = sum(each.incomplete for each in counts)
        rows = sum(each.rows for each in counts)
        if incomplete and self._nulls == "keep":
            notice(f"{incomplete} rows have a NULL, NaN or infinite feature, and no prediction")
        elif incomplete:
            notice(f"skipped {incomplete} rows of {name} with a NULL, NaN or infinite value")
        if self._purpose != "predict" and not rows:
            raise MadgpuError(f"{name} has no complete rows", BAD_DATA)
        for column, unseen in sum((Counter(each.unseen) for each in counts), Counter()).items():
            found = f"{unseen} rows of {name} have a"
            if all(column != label.name for label in self._encoding.labels):
                notice(
                    f'{found} category in column "{column}" that the model never saw'
                    f"{', which is every row' * (unseen == rows)}: it counts as none of the others"
                )
            elif self._purpose == "train":
                raise MadgpuError(
                    f"{found} class that the model does not have; filter them out, or train a new "
                    "model with replace",
                    BAD_DATA,
                )
            else:
                notice(
                    f'{found} class that the model never saw in column "{column}": they count as '
                    "wrong, and are left out of the loss"
                )
        if any(each.spilled for each in counts):
            notice(f"{name} exceeds cache_mb, so workers read it from disk; raise that for speed")
