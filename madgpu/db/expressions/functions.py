"""What madgpu._ticket and madgpu._score do. For most rows it takes no query."""

from __future__ import annotations

import math
import sys
import time

from madgpu.db.expressions import providing
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.open_model import REMARKS, OpenModel
from madgpu.db.expressions.row_reader import document_of
from madgpu.db.runtime.process import greenplum_session, role_id
from madgpu.db.runtime.session import Session
from madgpu.db.segment.receipts import receipt_name
from madgpu.errors import NOT_READY, MadgpuError
from madgpu.host.model_cache import ModelCache
from madgpu.model import pairing
from madgpu.model.encoders import changes
from madgpu.protocol.scoring import Status

_MOST_MODELS = 16
# So often the hosts' receipts are renewed, which keeps their files and brings them new settings.
_RENEWAL_SECONDS = 60

UNANSWERED: dict[int, str] = {
    Status.BAD_ID: "no prediction, because an id is outside its embedding",
    Status.NOT_FINITE: "no prediction, because the model's output is not finite; look for "
    "features far outside the training rows' range",
}


class Expressions:
    def __init__(self) -> None:
        # By role and ticket, the least lately used first.
        self._models: dict[tuple[int, str], OpenModel] = {}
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
            is_new, model = key not in self._provided, (await self._model(session, ticket)).model
            self._provided[key] = time.monotonic(), greenplum_session()
            for warning in pairing.distrust(model) if is_new else ():
                session.warning(warning)
        return ticket

    async def _model(self, session: Session, ticket: str) -> OpenModel:
        key = role_id(), ticket
        if (model := self._models.pop(key, None)) is None:
            cache = ModelCache(session.installation.cache_dir)
            receipt = cache.receipt(receipt_name(ticket))
            digest = receipt.digest if receipt else await providing.provide_here(session, ticket)
            model = OpenModel(cache, ticket, digest)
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
        row_type: str,
        row: str | None,
        wanted: str,
        class_name: str | None,
        label: str | None,
    ) -> str | None:
        model = await self._model(session, ticket)
        write = model.writer(wanted, class_name, label)
        if row is None:
            return None
        try:
            status, answers, unseen, remarks = await model.score(
                session, memo, row_type, document_of(row)
            )
        except MadgpuError as error:
            # Someone has emptied the cache. The next statement fills it again.
            if error.sqlstate == NOT_READY:
                self._forget((role_id(), ticket))
            raise
        if status in UNANSWERED and memo.is_new((ticket, status)):
            session.notice(f"a row has {UNANSWERED[status]}")
        for remark in REMARKS if remarks else ():
            if remark & remarks and memo.is_new((ticket, remark)):
                session.notice(f"a row has {REMARKS[remark]}")
        for feature in unseen:
            # One row among countless others: a bucket's share is not known here.
            what = changes.of_categories(feature, 1, sys.maxsize)
            if what and memo.is_new((ticket, feature.name)):
                session.notice(f"a row has {what}")
        if session.messages:
            await session.pause()
        return write(answers) if answers else None
