"""Implements madgpu._ticket and madgpu._score. Most rows are scored without a query."""

from __future__ import annotations

import json
import math
import time

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.db.expressions import providing
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.notices import NoticeCounter
from madgpu.db.expressions.open_model import OpenModel
from madgpu.db.expressions.open_pretrained import OpenPretrained
from madgpu.db.expressions.row_reader import document_of
from madgpu.db.runtime.process import greenplum_session, role_id
from madgpu.db.runtime.session import Session
from madgpu.db.segment.model_permits import permit_name
from madgpu.model.assembly import pairing
from madgpu.scorer.model_cache import ModelCache

_MOST_MODELS = 16
# The hosts' permits are renewed at this interval. That keeps the models' files in the hosts'
# caches, and brings the hosts any new settings.
_RENEWAL_SECONDS = 60


def _opened(cache: ModelCache, ticket: str, digest: str) -> OpenModel | OpenPretrained:
    with cache.open_model(digest) as file:
        header = json.loads(file.readline())
    if "pretrained" in header:
        return OpenPretrained(cache, ticket, digest, header["pretrained"])
    return OpenModel(cache, ticket, digest)


class Expressions:
    def __init__(self) -> None:
        # The open models by role and ticket, with the least recently used first.
        self._models: dict[tuple[int, str], OpenModel | OpenPretrained] = {}
        self._provided: dict[tuple[int, str], tuple[float, int | None]] = {}

    async def provide(
        self, session: Session, name: str, ticket: str | None, schemas: list[str]
    ) -> str:
        if ticket is None:
            session.schemas = schemas
            await providing.refuse(session, name)
        assert ticket
        key = role_id(), ticket
        when, connection = self._provided.get(key, (-math.inf, None))
        if time.monotonic() - when > _RENEWAL_SECONDS or connection != greenplum_session():
            digest = await providing.provide_here(session, ticket)
            if session.process.dispatches:
                await providing.provide_to_segments(session, ticket, digest)
            is_new, model = key not in self._provided, await self._model(session, ticket)
            self._provided[key] = time.monotonic(), greenplum_session()
            if is_new and isinstance(model, OpenModel):
                for warning in pairing.activation_warnings(model.model):
                    session.warning(warning)
        return ticket

    async def _model(self, session: Session, ticket: str) -> OpenModel | OpenPretrained:
        key = role_id(), ticket
        if (model := self._models.pop(key, None)) is None:
            cache = ModelCache(session.installation.cache_dir)
            permit = cache.permit(permit_name(ticket))
            digest = permit.digest if permit else await providing.provide_here(session, ticket)
            model = _opened(cache, ticket, digest)
            if len(self._models) == _MOST_MODELS:
                self._forget(next(iter(self._models)))
        self._models[key] = model
        return model

    def _forget(self, key: tuple[int, str]) -> None:
        self._provided.pop(key, None)
        if model := self._models.pop(key, None):
            model.close()

    async def score(
        self,
        session: Session,
        memo: Memo,
        ticket: str,
        context: str,
        row: str | None,
        wanted: str,
        class_name: str | None,
        label: str | None,
    ) -> str | None:
        """`context` has the row's type and, after a space, the caller's time zone."""
        row_type, _, zone = context.partition(" ")
        model = await self._model(session, ticket)
        write = model.writer(wanted, class_name, label)
        if row is None:
            return None
        try:
            if isinstance(model, OpenModel):
                scored = await model.score(session, memo, row_type, document_of(row), zone or "UTC")
            else:
                scored = await model.score(session, row_type, row, wanted, class_name)
        except MadgpuError as error:
            # Someone has emptied the cache. The next statement fills it again.
            if error.sqlstate == NOT_READY:
                self._forget((role_id(), ticket))
            raise
        if (tally := memo.reports.get(ticket)) is None:
            tally = memo.reports[ticket] = NoticeCounter()
        for notice in tally.add(scored):
            session.notice(notice)
        if session.messages:
            await session.pause()
        return write(scored.outputs) if scored.outputs else None
