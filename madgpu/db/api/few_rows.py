"""madgpu._predict_rows returns what predict would store, for rows that a client has sent."""

from __future__ import annotations

import contextlib

from madgpu.common.columns import Column
from madgpu.db.coordinator.inference import output
from madgpu.db.coordinator.jobs.result_table import distinct
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.expressions import notices, outputs, providing
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.open_model import OpenModel
from madgpu.db.expressions.row_reader import document_of
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Row, Session
from madgpu.model.assembly import pairing
from madgpu.scorer.model_cache import ModelCache


async def predict_rows(
    session: Session, model: str | None, types: dict[str, str], rows: list[str], keep: str | None
) -> list[Row]:
    table = await model_table.lock_model(session, model)
    ticket = await session.value("SELECT madgpu._version($1::oid)", str(table.oid))
    if ticket is None:
        await providing.refuse(session, table.sql)
    if not isinstance(await model_table.read_any(session, table), Stored):
        # A pretrained model is much faster in batches, so the client sends its rows as a table.
        return []
    digest = await providing.provide_here(session, ticket)
    kinds = {each: await catalog.type_called(session, each) for each in set(types.values())}
    columns = {name: Column(name, kinds[declared], declared) for name, declared in types.items()}
    source = Source(session, Table("pg_temp", "input"), columns, "", False)
    cache, memo = ModelCache(session.installation.cache_dir), Memo()
    with contextlib.closing(OpenModel(cache, ticket, digest)) as opened:
        encoding = opened.model.encoding
        for warning in pairing.activation_warnings(opened.model):
            session.warning(warning)
        for name in encoding.by_column():
            source.column(name)
        kept = output.kept_columns(source, encoding.by_column(), keep)
        added = await output.prediction_columns(session, encoding.labels)
        distinct([*((column.name, column.declared) for column in kept), *added])
        opened.declare("given", columns)
        zone = await session.callers_setting("TimeZone")
        scored = [
            await opened.score(session, memo, "given", document_of(row), zone) for row in rows
        ]
    for notice in notices.of_all(scored):
        session.notice(notice)
    fields = [
        [text for each in row.outputs for text in outputs.predicted_fields(each)] for row in scored
    ]
    return [{"kept": [column.name for column in kept], "added": added, "rows": fields}]
