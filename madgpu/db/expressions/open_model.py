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
from madgpu.db.expressions.sequence_steps import SequenceSteps
from madgpu.db.runtime.session import Session
from madgpu.db.segment.receipts import receipt_name
from madgpu.host.model_cache import ModelCache
from madgpu.host.scorers import Scorer
from madgpu.model import packages
from madgpu.model.columns import BYTES, DOUBLES, Column
from madgpu.model.description import Model
from madgpu.model.encoders import changes
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.imported_sequences import take_sequences
from madgpu.model.names import quote
from madgpu.protocol import requests
from madgpu.protocol.scoring import CUT, UNREADABLE, Status

# Each has a socket.
_MOST_CHANNELS = 3
REMARKS = {
    UNREADABLE: "an unreadable picture or a misshapen array, which counts as NULL",
    CUT: "a text or an array that is longer than the model takes, and is cut",
}


class Scored(NamedTuple):
    status: int
    # Empty unless the row is answered.
    outputs: list[outputs.Output]
    # The features that have a category which the model lacks.
    unseen: list[Encoder]
    # Those of `REMARKS` that hold.
    remarks: int = 0


class _Channel(NamedTuple):
    reader: RowReader
    scorer: Scorer


def _is_binary(value: object) -> bool:
    return isinstance(value, str) and value.startswith("\\x")


class OpenModel:
    def __init__(self, cache: ModelCache, ticket: str, digest: str) -> None:
        self._cache, self._receipt, self._digest = cache, receipt_name(ticket), digest
        with cache.open_model(digest) as file:
            self.model = Model.from_json(json.loads(file.readline()))
        packages.require(self.model.architecture)
        self._shapeless = [each for each in self.model.encoding.features if each.shape is None]
        self._sequences = SequenceSteps(self.model)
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
            if first.shape is None and Pictures.reads(columns[name]):
                continue
            first.read(columns[name])
            if change := changes.of_type(first, columns[name]):
                session.notice(f"column {quote(name)} of the input {change}")
        self._columns[row_type] = columns, True

    async def _columns_of(self, session: Session, row_type: str) -> None:
        if row_type:
            self.declare(session, row_type, await input_types.of_row(session, row_type))
        else:
            self._columns[""] = await input_types.of_training(session, self.model.encoding), False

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
        reader = RowReader(features, columns, trusted)

        def opening() -> requests.OpenScorer:
            if not (receipt := self._cache.receipt(self._receipt)):
                raise self._cache.lost()
            return requests.OpenScorer(
                self._digest,
                [each.shape or [] for each in features],
                reader.layout.columns,
                receipt.scoring_mb,
                receipt.idle_seconds,
                pictures,
                steps,
            )

        if len(self._channels) == _MOST_CHANNELS:
            self._channels.pop(next(iter(self._channels))).scorer.close()
        return _Channel(reader, Scorer(session.installation, opening))

    async def score(self, session: Session, memo: Memo, row_type: str, row: Document) -> Scored:
        if row_type not in self._columns:
            await self._columns_of(session, row_type)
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
        words, unseen = await reader.read(session, memo, row)
        status, numbers = await scorer.score(words, session.pause)
        if scorer.refusal:
            session.notice(
                f"Keras scores this model, which is slower and takes more memory: {scorer.refusal}"
            )
            scorer.refusal = None
        remarks, status = status & (CUT | UNREADABLE), status & ~(CUT | UNREADABLE)
        labels = self.model.encoding.labels if status == Status.ANSWERED else []
        return Scored(status, outputs.split(labels, scorer.shapes, numbers), unseen, remarks)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].scorer.close()
