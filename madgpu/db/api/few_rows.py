"""madgpu._predict_rows: what predict would store for rows that a client has sent."""

from __future__ import annotations

import contextlib
from collections import Counter

from madgpu.db.coordinator import output, store
from madgpu.db.coordinator.source import Source
from madgpu.db.expressions import outputs, providing
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.open_model import REMARKS, OpenModel, Scored
from madgpu.db.expressions.row_reader import document_of
from madgpu.db.expressions.scoring import UNANSWERED
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Row, Session
from madgpu.host.model_cache import ModelCache
from madgpu.model import pairing
from madgpu.model.columns import Column
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.protocol.scoring import Status


async def predict_rows(
    session: Session, model: str | None, types: dict[str, str], rows: list[str], keep: str | None
) -> list[Row]:
    table = await store.lock_model(session, model)
    ticket = await session.value("SELECT madgpu._version($1::oid)", str(table.oid))
    if ticket is None:
        await providing.refuse(session, table.sql)
    digest = await providing.provide_here(session, ticket)
    kinds = {each: await catalog.type_called(session, each) for each in set(types.values())}
    columns = {name: Column(name, kinds[declared], declared) for name, declared in types.items()}
    source = Source(session, Table("pg_temp", "input"), columns, "", False)
    cache, memo = ModelCache(session.installation.cache_dir), Memo()
    with contextlib.closing(OpenModel(cache, ticket, digest)) as opened:
        encoding = opened.model.encoding
        for warning in pairing.distrust(opened.model):
            session.warning(warning)
        for name in encoding.by_column():
            source.column(name)
        kept = output.kept_columns(source, encoding, keep)
        added = [*(await output.columns_for(session, kept, encoding)).items()][len(kept) :]
        opened.declare(session, "given", columns)
        scored = [await opened.score(session, memo, "given", document_of(row)) for row in rows]
    _report(session, scored, encoding.features)
    fields = [
        [text for each in row.outputs for text in outputs.predicted_fields(each)] for row in scored
    ]
    return [{"kept": [column.name for column in kept], "added": added, "rows": fields}]


def _report(session: Session, scored: list[Scored], features: list[Encoder]) -> None:
    statuses = Counter(row.status for row in scored)
    if count := statuses[Status.INCOMPLETE]:
        session.notice(f"{count} rows have a NULL, NaN or infinite feature, and no prediction")
    for status in statuses.keys() & UNANSWERED.keys():
        session.notice(f"{statuses[status]} rows have {UNANSWERED[status]}")
    for remark, having in REMARKS.items():
        if count := sum(bool(row.remarks & remark) for row in scored):
            session.notice(f"{count} rows have {having}")
    unseen = Counter(feature.name for row in scored for feature in row.unseen)
    for feature in features:
        count = unseen[feature.name]
        if count and (what := changes.of_categories(feature, count, len(scored))):
            session.notice(f"{count} rows of the data have {what}")
