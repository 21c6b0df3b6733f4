"""One version of a model, as a database process uses it for one role."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from madgpu.db.expressions import input_types, outputs, row_reader
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.row_reader import Document, RowReader
from madgpu.db.runtime.session import Session
from madgpu.db.segment.receipts import receipt_name
from madgpu.host.model_cache import ModelCache
from madgpu.host.scorers import Scorer
from madgpu.model.columns import Column
from madgpu.model.description import Model
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.model.names import quote
from madgpu.protocol import requests
from madgpu.protocol.scoring import Status

# Each has a socket.
_MOST_CHANNELS = 3


class Scored(NamedTuple):
    status: int
    # Empty unless the row is answered.
    outputs: list[outputs.Output]
    # The features that have a category which the model lacks.
    unseen: list[Encoder]


class _Channel(NamedTuple):
    reader: RowReader
    scorer: Scorer


class OpenModel:
    def __init__(self, cache: ModelCache, ticket: str, digest: str) -> None:
        self._cache, self._receipt, self._digest = cache, receipt_name(ticket), digest
        with cache.open_model(digest) as file:
            self.model = Model.from_json(json.loads(file.readline()))
        self._shapeless = [each for each in self.model.encoding.features if each.shape is None]
        # By row type, and whether they are the input's own.
        self._columns: dict[str, tuple[Mapping[str, Column], bool]] = {}
        self._channels: dict[object, _Channel] = {}
        self.writer = functools.lru_cache(
            functools.partial(outputs.writer, self.model.encoding.labels)
        )

    def declare(self, session: Session, row_type: str, columns: Mapping[str, Column]) -> None:
        """The columns of the rows that will come with this type."""
        for name, (first, *_) in self.model.encoding.by_column().items():
            if name not in columns:
                raise row_reader.missing(name, list(columns))
            first.read(columns[name])
            if change := changes.of_type(first, columns[name]):
                session.notice(f"column {quote(name)} of the input {change}")
        self._columns[row_type] = columns, True

    async def _columns_of(self, session: Session, row_type: str) -> None:
        if row_type:
            self.declare(session, row_type, await input_types.of_row(session, row_type))
        else:
            self._columns[""] = await input_types.of_training(session, self.model.encoding), False

    def _open(self, session: Session, row_type: str, shapes: list[list[int] | None]) -> _Channel:
        found = {each.name: shape for each, shape in zip(self._shapeless, shapes)}
        encoding = self.model.encoding
        features = [
            replace(each, shape=found[each.name]) if each.name in found else each
            for each in encoding.features
        ]
        replace(encoding, features=features).shapes_for(self.model.architecture)
        reader = RowReader(features, *self._columns[row_type])

        def opening() -> requests.OpenScorer:
            if not (receipt := self._cache.receipt(self._receipt)):
                raise self._cache.lost()
            return requests.OpenScorer(
                self._digest,
                [each.shape or [] for each in features],
                reader.layout.columns,
                receipt.scoring_mb,
                receipt.idle_seconds,
            )

        if len(self._channels) == _MOST_CHANNELS:
            self._channels.pop(next(iter(self._channels))).scorer.close()
        return _Channel(reader, Scorer(session.installation, opening))

    async def score(self, session: Session, memo: Memo, row_type: str, row: Document) -> Scored:
        if row_type not in self._columns:
            await self._columns_of(session, row_type)
        key: object = row_type
        shapes: list[list[int] | None] = []
        if self._shapeless:
            columns = self._columns[row_type][0]
            shapes = [row_reader.shape_in(row, f.name, columns[f.name]) for f in self._shapeless]
            if None in shapes:
                return Scored(Status.INCOMPLETE, [], [])
            key = row_type, str(shapes)
        if key not in self._channels:
            self._channels[key] = self._open(session, row_type, shapes)
        reader, scorer = self._channels[key]
        words, unseen = await reader.read(session, memo, row)
        status, numbers = await scorer.score(words, session.pause)
        labels = self.model.encoding.labels if status == Status.ANSWERED else []
        return Scored(status, outputs.split(labels, scorer.shapes, numbers), unseen)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].scorer.close()
