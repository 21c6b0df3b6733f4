"""One version of a model, as a database process uses it for one role."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from madgpu.common.columns import BYTES, DOUBLES, Column
from madgpu.common.sql_names import quote
from madgpu.db.expressions import input_types, outputs, row_reader
from madgpu.db.expressions.memo import Memo
from madgpu.db.expressions.notices import Scored
from madgpu.db.expressions.row_reader import Document, RowReader
from madgpu.db.expressions.sequence_steps import SequenceSteps
from madgpu.db.runtime.session import Session
from madgpu.db.segment.model_permits import permit_name
from madgpu.model.allow_lists import packages
from madgpu.model.description import Model
from madgpu.model.encoders import changes
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.exchange.imported_sequences import take_sequences
from madgpu.scorer.connection import Scorer
from madgpu.scorer.messages import OpenScorer
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.row_format import CUT, UNREADABLE, Status

# Each channel keeps a socket to a scorer open, so their number is limited.
_MOST_CHANNELS = 3
_FLAGS, _ANSWERED = CUT | UNREADABLE, int(Status.ANSWERED)


class _Channel(NamedTuple):
    reader: RowReader
    scorer: Scorer


def _is_binary(value: object) -> bool:
    return isinstance(value, str) and value.startswith("\\x")


class OpenModel:
    def __init__(self, cache: ModelCache, ticket: str, digest: str) -> None:
        self._cache, self._permit, self._digest = cache, permit_name(ticket), digest
        with cache.open_model(digest) as file:
            self.model = Model.from_json(json.loads(file.readline()))
        packages.require(self.model.architecture)
        self._shapeless = [each for each in self.model.encoding.features if each.shape is None]
        self._sequences = SequenceSteps(self.model)
        # For each row type, its columns, and whether their types are the input's own rather than
        # those used in training.
        self._columns: dict[str, tuple[Mapping[str, Column], bool]] = {}
        # For each row type, the notices about columns whose type has changed since training.
        self._changes: dict[str, list[str]] = {}
        self._channels: dict[object, _Channel] = {}
        self.writer = functools.lru_cache(
            functools.partial(outputs.writer, self.model.encoding.labels)
        )

    def declare(self, row_type: str, columns: Mapping[str, Column]) -> None:
        """Checks and records the columns that rows of this type will have."""
        notices = []
        for name, (first, *_) in self.model.encoding.by_column().items():
            if name not in columns:
                raise row_reader.missing(name, list(columns))
            if first.shape is None and Pictures.reads(columns[name]):
                continue
            first.read(columns[name])
            if change := changes.of_type(first, columns[name]):
                notices.append(f"column {quote(name)} of the input {change}")
        self._columns[row_type], self._changes[row_type] = (columns, True), notices

    async def _columns_of(self, session: Session, row_type: str) -> None:
        if row_type in input_types.UNTYPED:
            columns = await input_types.of_training(session, self.model.encoding)
            self._columns[row_type] = columns, False
        else:
            self.declare(row_type, await input_types.of_row(session, row_type))

    def _open(
        self,
        session: Session,
        row_type: str,
        shapes: Mapping[str, list[int] | None],
        pictures: list[str],
        steps: dict[str, int],
    ) -> _Channel:
        encoding = replace(self.model.encoding)
        encoding.take_pictures(pictures, self.model.architecture)
        take_sequences(encoding, self.model.architecture, steps)
        encoding.features = features = [
            replace(each, shape=shapes[each.name]) if each.name in shapes else each
            for each in encoding.features
        ]
        encoding.shapes_for(self.model.architecture)
        columns, trusted = self._columns[row_type]
        columns = {**columns, **{name: replace(columns[name], type=BYTES) for name in pictures}}
        for name in (each.column_name for each in features if each.name in steps):
            columns[name] = replace(columns[name], type=DOUBLES)
        reader = RowReader(features, columns, trusted, row_type == input_types.OF_SUBQUERY)

        def opening() -> OpenScorer:
            if not (permit := self._cache.permit(self._permit)):
                raise self._cache.lost()
            return OpenScorer(
                self._digest,
                [each.shape or [] for each in features],
                reader.layout.columns,
                permit.scoring_mb,
                permit.idle_seconds,
                pictures,
                steps,
            )

        if len(self._channels) == _MOST_CHANNELS:
            self._channels.pop(next(iter(self._channels))).scorer.close()
        return _Channel(reader, Scorer(session.installation, opening))

    async def score(
        self, session: Session, memo: Memo, row_type: str, row: Document, zone: str
    ) -> Scored:
        """`zone` is the caller's time zone."""
        row_reader.require_unambiguous(row, self.model.encoding.features)
        if row_type not in self._columns:
            await self._columns_of(session, row_type)
        for change in self._changes.get(row_type, ()):
            if memo.is_new((self, change)):
                session.notice(change)
        key: object = row_type
        shapes: dict[str, list[int] | None] = {}
        pictures = []
        steps: dict[str, int] = {}
        if self._shapeless:
            columns, trusted = self._columns[row_type]
            for each in self._shapeless:
                name = each.column_name
                if Pictures.reads(columns[name]) if trusted else _is_binary(row.get(name)):
                    pictures.append(name)
                elif length := self._sequences.of(session, memo, each.name, row.get(name)):
                    steps[each.name] = length
                else:
                    shapes[each.name] = row_reader.shape_in(row, name, columns[name])
            if None in shapes.values():
                return Scored(Status.INCOMPLETE, [], [])
            key = row_type, str(shapes), str(steps)
        if key not in self._channels:
            self._channels[key] = self._open(session, row_type, shapes, pictures, steps)
        reader, scorer = self._channels[key]
        packed, oddities = await reader.read(session, memo, row, zone)
        status, numbers = await scorer.score(packed, session.pause)
        if scorer.refusal:
            session.notice(
                f"Keras scores this model, which is slower and takes more memory: {scorer.refusal}"
            )
            scorer.refusal = None
        decoding, status = status & _FLAGS, status & ~_FLAGS
        labels = self.model.encoding.labels if status == _ANSWERED else []
        return Scored(status, outputs.split(labels, scorer.shapes, numbers), oddities, decoding)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].scorer.close()
