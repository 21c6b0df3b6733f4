"""Gets each row of a source to exactly one worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.common.columns import Column
from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.features.row_sql import RowSql, check_fits
from madgpu.db.coordinator.features.row_weights import weights_in
from madgpu.db.coordinator.features.vocabulary import other_spellings
from madgpu.db.coordinator.jobs.cluster import Cluster
from madgpu.db.coordinator.jobs.row_feed import Labels, RowFeed, is_in_utf8
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime.statements import DatabaseError
from madgpu.devices.placement.cluster import segment_of
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.dividers import Divider
from madgpu.model.encoders.raw import decoded_among
from madgpu.model.encoding import Encoding
from madgpu.protocol.requests import Share
from madgpu.protocol.row_buffer import new_marker
from madgpu.worker.workloads.keras.messages.datasets import Nulls, Open, Purpose, RowCounts, Seal
from madgpu.worker.workloads.keras.messages.reading_ahead import TakeOver

_NAMED_ROWS = 3


def _label_values(source: Source, label: Encoder) -> Labels:
    if label.has_classes:
        return Labels(text=label.sql(source.read_by(label)))
    return Labels() if label.shape else Labels(number=label.sql(source.read_by(label)))


def _missing_values(
    encoding: Encoding, purpose: Purpose, nulls: str | None
) -> tuple[Nulls, list[str]]:
    """Returns what to do with an incomplete row, and the features that a complete row may lack."""
    if nulls == "impute" and not encoding.imputes:
        raise MadgpuError(
            'this model has no stand-ins for missing values; train a new one with {"nulls": '
            '"impute"} or with autofit, or give {"nulls": "skip"}'
        )
    if nulls in ("error", "skip"):
        keys = [each.name for each in encoding.features if each.key is not None]
        return "error" if nulls == "error" else "skip", keys
    imputed = [each.name for each in encoding.features if each.imputes]
    # A missing label is never imputed, so a model that imputes skips such a row.
    return "keep" if purpose == "predict" else "skip" if encoding.imputes else "error", imputed


@dataclass
class RowLoader:
    """Sends the rows of one source to the workers, and reports what was wrong with them."""

    feed: RowFeed
    _encoding: Encoding
    _purpose: Purpose
    _nulls: Nulls
    _row: RowSql
    _spellings: dict[str, dict[str, int]]
    # The features in which a value may be missing.
    _optional: list[str]
    # The name of a label whose unseen classes are told apart from each other. See `Open`.
    names_unseen: str | None = None

    @classmethod
    async def of(
        cls,
        cluster: Cluster,
        source: Source,
        encoding: Encoding,
        purpose: Purpose,
        nulls: str | None,
        weight: Column | None = None,
        divider: Divider | None = None,
    ) -> RowLoader:
        """`nulls` is the value of the option "nulls", or None if the user did not give it."""
        columns = encoding.columns(labelled=purpose != "predict")
        if weight:
            columns.append(await weights_in(source, weight))
        mode, optional = _missing_values(encoding, purpose, nulls)
        if divider:
            columns.append(divider)
            optional.append(divider.name)
        row = RowSql(source, columns, await check_fits(source, columns))
        labels = _label_values(source, encoding.labels[0]) if purpose == "train" else None
        feed = await RowFeed.of(cluster, source, labels)
        if feed.is_empty and purpose != "predict":
            raise MadgpuError(f"{source.table.sql} has no rows", BAD_DATA)
        spellings = await other_spellings(source, columns)
        return cls(feed, encoding, purpose, mode, row, spellings, optional)

    @property
    def source(self) -> Source:
        return self.feed.source

    async def run(
        self,
        group: WorkerGroup,
        dataset: str,
        workers: Sequence[int] | None = None,
        keep: Sequence[str] | None = None,
        seal: Seal | None = None,
    ) -> dict[int, RowCounts]:
        """Scans the source, and returns what each worker got."""
        workers = sorted(workers or group.workers)
        encoding, layout = self._encoding.to_json(), self._row.layout.columns
        marker, shapes = new_marker(), self._row.array_shapes
        opening = Open(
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
            counts = await group.ask(seal or Seal(), workers)
        except (MadgpuError, DatabaseError) as error:
            if error.sqlstate != BAD_DATA:
                raise
            optional = self._optional if self._nulls == "error" else list(self._row.layout.wires)
            may_impute = self._purpose == "train" and not self._encoding.imputes
            raise await self._row.diagnose(optional, may_impute) or error from None
        await self._report_decoding(list(counts.values()))
        self._report(group, list(counts.values()))
        return counts

    async def take_over(
        self, group: WorkerGroup, dataset: str, readers: Sequence[int], workers: Sequence[int]
    ) -> bool:
        """Gives each worker the rows that its segment's reader has taken in, and ends the readers.

        Returns False if the job has been placed on other segments, and so must scan again.
        """
        shares = {segment_of(reader): Share(reader, dataset) for reader in readers}
        if fits := shares.keys() == set(workers):
            await group.ask_each(shares)
            await group.ask(TakeOver(dataset, self._encoding.to_json()), workers)
        await group.stop_readers(readers)
        return fits

    async def _scan(
        self, group: WorkerGroup, workers: list[int], marker: bytes, keep: Sequence[str] | None
    ) -> None:
        fields = self._row.fields(marker, keep, await is_in_utf8(group.session))
        unbounded = keep or not all(each.has_bounded_field for each in self._encoding.columns(True))
        row_bytes = None if unbounded else 4 * self._row.layout.width
        await self.feed.scan(group, marker, fields, workers, row_bytes)

    async def _report_decoding(self, counts: Sequence[RowCounts]) -> None:
        notice = self.source.session.notice
        for encoder in decoded_among(self._encoding.columns(labelled=True)):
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
            found = f"{column} has {'; '.join(named)}"
            if rows > len(named):
                found += f" ({rows} such rows in all)"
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
            imputes = all(each.name in self._optional for each in self._encoding.features)
            what = "label or weight" if imputes else "value"
            notice(f"skipped {incomplete} rows of {name} with a NULL, NaN or infinite {what}")
        if self._purpose != "predict" and not rows:
            raise MadgpuError(f"{name} has no complete rows", BAD_DATA)
        features = {each.name: each for each in self._encoding.features}
        for column, unseen in sum((Counter(each.unseen) for each in counts), Counter()).items():
            found = f"{unseen} rows of {name} have"
            if feature := features.get(column):
                expected = self._purpose == "train" and feature.expects_unseen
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
        for column, far in sum((Counter(each.far_outside) for each in counts), Counter()).items():
            if having := changes.of_range(features[column], far, rows):
                notice(f"{far} rows of {name} have {having}")
        if any(each.spilled for each in counts):
            notice(f"{name} exceeds cache_mb, so workers read it from disk; raise that for speed")
