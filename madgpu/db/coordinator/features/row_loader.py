"""Gets each row of a source to exactly one worker."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.db.coordinator.cluster import SECRET, Cluster, Scan, Splits
from madgpu.db.coordinator.row_sql import RowSql, joined
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.vocabulary import other_spellings
from madgpu.db.coordinator.weights import weights_in
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime.statements import DatabaseError
from madgpu.errors import BAD_DATA, LOCK_NOT_AVAILABLE, MadgpuError
from madgpu.model.columns import Column
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoders.raw import Raw
from madgpu.model.encoders.tags import Tags
from madgpu.model.names import quote
from madgpu.placement import routing
from madgpu.protocol import requests
from madgpu.protocol.replies import RowCounts
from madgpu.protocol.row_buffer import new_marker

# The source's own tables are locked ahead of the job, but a function in a view may read others.
_LOCK_TIMEOUT = "2s"
_LABEL_BUCKETS = 64
_NAMED_ROWS = 3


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
        text = label.sql(source.read_by(label))
        bucket = f"pg_catalog.hashtext({text}) & {_LABEL_BUCKETS - 1}"
    elif label and not label.shape:
        value = f"{label.sql(source.read_by(label))}::float8"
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


def _missing_values(
    encoding: Encoding, purpose: requests.Purpose, nulls: str | None
) -> tuple[requests.Nulls, list[str]]:
    """What becomes of an incomplete row, and the features that a complete one may lack."""
    if nulls == "impute" and not encoding.imputes:
        raise MadgpuError(
            'this model has no stand-ins for missing values; train a new one with {"nulls": '
            '"impute"} or with autofit, or give {"nulls": "skip"}'
        )
    if nulls in ("error", "skip"):
        keys = [each.name for each in encoding.features if each.key is not None]
        return "error" if nulls == "error" else "skip", keys
    imputed = [each.name for each in encoding.features if each.imputes]
    # Nothing stands in for a label.
    return "keep" if purpose == "predict" else "skip" if encoding.imputes else "error", imputed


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
    # The features in which a value may be missing.
    _optional: list[str]
    # Whether each worker must get a random sample of the rows.
    mixes: bool = False
    # See `requests.Open`.
    names_unseen: str | None = None

    @classmethod
    async def of(
        cls,
        cluster: Cluster,
        source: Source,
        encoding: Encoding,
        purpose: requests.Purpose,
        nulls: str | None,
        weight: Column | None = None,
    ) -> RowLoader:
        """`nulls` is the user's option."""
        columns = encoding.columns(labelled=purpose != "predict")
        if weight:
            columns.append(await weights_in(source, weight))
        row = RowSql(source, columns, await source.check_fits(columns))
        mode, optional = _missing_values(encoding, purpose, nulls)
        found = await survey(cluster, source, encoding.labels[0] if purpose == "train" else None)
        if found.empty and purpose != "predict":
            raise MadgpuError(f"{source.table.sql} has no rows", BAD_DATA)
        spellings = await other_spellings(source, columns)
        return cls(source, found, encoding, purpose, mode, row, spellings, optional)

    def use_at_most(self, cluster: Cluster, workers: int) -> None:
        """The other segments send their rows to these."""
        having = [each.content for each in cluster.segments if each.content not in self.survey.idle]
        self.survey.idle.update(having[workers:])

    async def start(self, group: WorkerGroup) -> None:
        await group.start(self.survey.idle, may_receive=self.survey.rows is not None)

    def _splits(self, group: WorkerGroup, workers: list[int]) -> Splits:
        rows, name = self.survey.rows, self.source.table.sql
        if rows is None or self.mixes:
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
            self._optional,
            self.names_unseen,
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
            optional = self._optional if self._nulls == "error" else list(self._row.layout.wires)
            may_impute = self._purpose == "train" and not self._encoding.imputes
            raise await self._row.diagnose(optional, may_impute) or error from None
        await self._report_decoding(list(counts.values()))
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
        unbounded = keep or any(
            isinstance(each, (Tags, Raw)) for each in self._encoding.columns(True)
        )
        row_bytes = None if unbounded else 4 * self._row.layout.width
        await group.cluster.feed(Scan(stream, row, self.source, splits, row_bytes))

    async def _report_decoding(self, counts: Sequence[RowCounts]) -> None:
        notice = self.source.session.notice
        for encoder in self._encoding.columns(labelled=True):
            if not isinstance(encoder, Raw):
                continue
            name = encoder.name
            column = f"column {quote(encoder.column_name)} of {self.source.table.sql}"
            if cut := sum(each.cut.get(name, 0) for each in counts):
                notice(
                    f"in {cut} rows, {column} is longer than the model takes, so {encoder.cutting}"
                )
            if not (rows := sum(each.unreadable.get(name, 0) for each in counts)):
                continue
            examples = sorted(
                {(e[1], e[2], e[3]) for each in counts for e in each.examples if e[0] == name}
            )
            named = [
                f"{what} in {await self._row.row_with(name, length, digest)}"
                for what, length, digest in examples[:_NAMED_ROWS]
            ]
            found = f"{column} has {'; '.join(named)}" + f" ({rows} such rows in all)" * (
                rows > len(named)
            )
            if self._nulls == "error" and name not in self._optional:
                raise MadgpuError(
                    f'{found}; fix or filter such rows, or give the option {{"nulls": "skip"}}',
                    BAD_DATA,
                )
            notice(f"{found}; such a value counts as NULL")

    def _report(self, group: WorkerGroup, counts: Sequence[RowCounts]) -> None:
        name, notice = self.source.table.sql, group.session.notice
        incomplete = sum(each.incomplete for each in counts)
        rows = sum(each.rows for each in counts)
        if incomplete and self._nulls == "keep":
            notice(f"{incomplete} rows have a NULL, NaN or infinite feature, and no prediction")
        elif incomplete:
            what = (
                "label or weight"
                if len(self._optional) == len(self._encoding.features)
                else "value"
            )
            notice(f"skipped {incomplete} rows of {name} with a NULL, NaN or infinite {what}")
        if self._purpose != "predict" and not rows:
            raise MadgpuError(f"{name} has no complete rows", BAD_DATA)
        features = {each.name: each for each in self._encoding.features}
        for column, unseen in sum((Counter(each.unseen) for each in counts), Counter()).items():
            found = f"{unseen} rows of {name} have"
            if feature := features.get(column):
                expected = self._purpose == "train" and isinstance(feature, FrequentCategories)
                if not expected and (having := changes.of_categories(feature, unseen, rows)):
                    notice(f"{found} {having}")
            elif self._purpose == "train":
                raise MadgpuError(
                    f"{found} a class that the model does not have; filter them out, or train a "
                    "new model with replace",
                    BAD_DATA,
                )
            else:
                notice(
                    f'{found} a class that the model never saw in column "{column}": they count '
                    "as wrong, and are left out of the loss"
                )
        if any(each.spilled for each in counts):
            notice(f"{name} exceeds cache_mb, so workers read it from disk; raise that for speed")
