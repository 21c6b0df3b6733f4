"""Gets each row of a source to exactly one worker."""

from __future__ import annotations

import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.db.coordinator.cluster import CREW, Cluster
from madgpu.db.coordinator.row_sql import RowSql
from madgpu.db.coordinator.source import Source, as_numbers, as_text
from madgpu.db.coordinator.worker_group import Crew
from madgpu.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders.encoding import Encoding, Label
from madgpu.placement import routing
from madgpu.protocol import Header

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


def survey(cluster: Cluster, source: Source, label: Label | None = None) -> Survey:
    contents = [segment.content for segment in cluster.segments]
    if not source.spread:
        rows = source.count_up_to(len(contents))
        return Survey(set(contents[rows:]), empty=not rows)
    bucket, number = "0", "NULL::float8"
    if label and label.values is not None:
        text = as_text(source.column(label.name))
        bucket = f"pg_catalog.hashtext({text}) & {_LABEL_BUCKETS - 1}"
    elif label and not label.shape:
        value = as_numbers(source.column(label.name))
        number = f"CASE WHEN pg_catalog.abs({value}) < 1e38::float8 THEN {value} END"
    groups = source.session.scan(
        "SELECT id, bucket, pg_catalog.count(*), pg_catalog.avg(x), pg_catalog.var_pop(x) FROM"
        f" (SELECT gp_segment_id, {bucket}, {number} FROM {source.sql}) AS t(id, bucket, x)"
        " GROUP BY 1, 2"
    )
    buckets: dict[int, Counter[int]] = defaultdict(Counter)
    for group in groups:
        buckets[group["id"]][group["bucket"]] = group["count"]
    moments = [(g["count"], g["avg"], g["var_pop"]) for g in groups if g["avg"] is not None]
    skewed = routing.classes_skewed(list(buckets.values()))
    return Survey(
        idle=set(contents) - set(buckets),
        empty=not groups,
        rows={segment: sum(counts.values()) for segment, counts in buckets.items()},
        labels_skewed=skewed or (bool(moments) and routing.means_skewed(moments)),
    )


class Delivery:
    """One source on its way to the workers. `purpose` is train, evaluate or predict."""

    def __init__(
        self, cluster: Cluster, source: Source, encoding: Encoding, purpose: str, skip: bool
    ) -> None:
        self.source = source
        self._encoding = encoding
        self._purpose = purpose
        self._skip = skip
        self._row = RowSql(source, encoding.row_fields(labelled=purpose != "predict"))
        self.survey = survey(cluster, source, encoding.labels[0] if purpose == "train" else None)
        if self.survey.empty and purpose != "predict":
            raise MadgpuError(f"{source.table.sql} has no rows", BAD_DATA)

    def start(self, crew: Crew) -> None:
        crew.start(self.survey.idle, may_receive=self.survey.rows is not None)

    def _deals(
        self, crew: Crew, workers: list[int]
    ) -> routing.Deal | Mapping[int, routing.Deal] | None:
        rows, name = self.survey.rows, self.source.table.sql
        if rows is None:
            return {"among": len(workers)}
        training = self._purpose == "train" and len(workers) > 1
        lasting = "for this job; to save that step, distribute it randomly or by a unique key"
        if training and self.survey.labels_skewed:
            crew.session.notice(
                f"the labels of {name} are skewed across segments, which would cost accuracy: its "
                f"rows are redistributed {lasting}"
            )
            return {"among": len(workers)}
        sizes = [rows.get(worker, 0) for worker in workers]
        if set(rows) <= set(workers):
            if not (training and routing.sizes_skewed(sizes)):
                return None
            crew.session.notice(
                f"the shards of {name} are skewed in size ({min(sizes)} to {max(sizes)} rows): "
                f"its rows are redistributed {lasting}"
            )
        hostnames = {segment.content: segment.hostname for segment in crew.cluster.segments}
        return routing.balance(rows, workers, hostnames)

    def run(
        self,
        crew: Crew,
        dataset: str,
        workers: Sequence[int] | None = None,
        keep: Sequence[str] | None = None,
        **sealing: Any,
    ) -> dict[int, Header]:
        """Scans the source, and returns each worker's account of what it got."""
        workers = sorted(workers or crew.workers)
        encoding = self._encoding.to_json()
        crew.ask(
            "open",
            workers,
            dataset=dataset,
            purpose=self._purpose,
            skip=self._skip,
            encoding=encoding,
        )
        stream = {
            "crew": CREW,
            "scan": secrets.token_hex(4),
            "workers": workers,
            "singles": self._row.singles_shape,
        }
        row, deals = self._row.arguments(keep), self._deals(crew, workers)
        try:
            with crew.cluster.naming_the_culprit():
                crew.cluster.feed(stream, row, self.source.sql, workers, deals)
            accounts = {w: r.header for w, r in crew.ask("seal", workers, **sealing).items()}
        except MadgpuError as error:
            if error.sqlstate != BAD_DATA:
                raise
            raise self._row.diagnose(self._skip or self._purpose == "predict") or error from None
        self._report(crew, accounts)
        return accounts

    def _report(self, crew: Crew, accounts: Mapping[int, Header]) -> None:
        name, notice = self.source.table.sql, crew.session.notice
        incomplete, unseen = total(accounts, "incomplete"), total(accounts, "unseen")
        if incomplete and self._purpose == "predict":
            notice(f"{incomplete} rows have a NULL, NaN or infinite feature, and no prediction")
        elif incomplete:
            notice(f"skipped {incomplete} rows of {name} with a NULL, NaN or infinite value")
        if unseen and self._purpose == "train":
            raise MadgpuError(
                f"{unseen} rows of {name} have a class that the model does not have; filter them "
                "out, or train a new model with replace",
                BAD_DATA,
            )
        if unseen:
            notice(
                f"{unseen} rows of {name} have a class that the model never saw: they count as "
                "wrong in accuracy, and are left out of the loss and the other metrics"
            )
        if self._purpose != "predict" and not total(accounts, "rows") + unseen:
            raise MadgpuError(f"{name} has no complete rows", BAD_DATA)
        if any(account["spilled"] for account in accounts.values()):
            notice(f"{name} exceeds cache_mb, so workers read it from disk; raise that for speed")


def total(accounts: Mapping[int, Header], key: str) -> int:
    return sum(account[key] for account in accounts.values())
