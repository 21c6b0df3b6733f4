"""One version of a pretrained model, as a database process uses it for one role."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from madgpu.common import errors, limits
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.expressions import input_types, outputs, row_reader
from madgpu.db.expressions.notices import Scored
from madgpu.db.expressions.row_reader import Document
from madgpu.db.runtime.session import Session
from madgpu.db.segment.model_permits import permit_name
from madgpu.model.encoders import parsing
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.pretrained import inputs, prompts
from madgpu.model.pretrained.description import Pretrained
from madgpu.scorer.connection import Scorer
from madgpu.scorer.messages import OpenScorer
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.row_format import CUT, LENGTH, UNREADABLE, Status

_FLAGS = CUT | UNREADABLE
_LONGEST_REMEMBERED_BYTES = 2**16

Writer = Callable[[list[outputs.Output]], "str | None"]


class OpenPretrained:
    def __init__(self, cache: ModelCache, ticket: str, digest: str, description: Any) -> None:
        self._cache, self._permit, self._digest = cache, permit_name(ticket), digest
        self.model = Pretrained.from_json(description)
        self._label = self.model.label()
        self._scorer: Scorer | None = None
        # For each row type, the column that the model reads.
        self._columns: dict[str, str] = {}
        # A scan calls a function of a constant, such as a question's embedding, for every row.
        self._latest: tuple[bytes, Scored] | None = None
        self.writer = functools.lru_cache(self._writer)

    def _writer(self, wanted: str, class_name: str | None, label: str | None) -> Writer:
        """If an embedding is wanted, `class_name` is the name of its prompt."""
        model = self.model
        if wanted == outputs.EMBEDDING and model.embeds and not model.reads_pictures:
            return outputs.writer([self._label], "vector", None, None)
        if model.embeds and wanted not in ("vector", outputs.EMBEDDING):
            raise MadgpuError(
                "the model gives embeddings; use embed_text for a text, or predict_vector",
                errors.WRONG_OBJECT,
            )
        return outputs.writer([self._label], wanted, class_name, label)

    def _suits(self, value: Any) -> bool:
        is_binary = type(value) is str and value.startswith("\\x")
        return is_binary if self.model.reads_pictures else type(value) is str

    def _choose(self, suited: list[str], unlikely: list[str]) -> str:
        remedy = "pass the column itself, and not its row"
        return inputs.choose(self.model, suited, "the input", remedy, unlikely)

    async def _names(self, session: Session, row_type: str, row: Document) -> list[str]:
        """The columns of the row that the model reads."""
        names = self.model.inputs
        if len(names) > 1 or names[0] in row:
            return names
        if row_type in input_types.UNTYPED:
            suited = [name for name, value in row.items() if self._suits(value)]
            # The only text may be NULL in this row, and the others must not be taken for it.
            missing = [name for name, value in row.items() if value is None]
            return [self._choose(suited + missing if suited else missing[:1], [])]
        if row_type not in self._columns:
            columns = (await input_types.of_row(session, row_type)).values()
            suited = [each.name for each in columns if inputs.can_read(self.model, each)]
            keys = [each.name for each in columns if each.primary or each.name.lower() == "id"]
            self._columns[row_type] = self._choose(suited, keys)
        return [self._columns[row_type]]

    def _as_row(self, text: str) -> Document | str:
        """A text is the input itself, unless it is a JSON object that has the model's input."""
        with contextlib.suppress(ValueError, RecursionError):
            if text.lstrip().startswith("{"):
                row: Document = row_reader.decode(text)
                names, suited = self.model.inputs, sum(map(self._suits, row.values()))
                if len(names) > 1 or names[0] in row or suited == 1:
                    return row
        return text

    async def _values(self, session: Session, row_type: str, text: str) -> dict[str, Any]:
        """The model's inputs by name, from a row, a JSON value or a plain text."""
        row = self._as_row(text) if row_type == input_types.OF_TEXT else row_reader.decode(text)
        if not isinstance(row, dict):
            row = {self.model.inputs[-1]: row}
        names = await self._names(session, row_type, row)
        row_reader.require_unambiguous(row, [Pictures(name, []) for name in names])
        for name in names:
            if name not in row:
                raise row_reader.missing(name, list(row))
        return {name: row[name] for name in names}

    def _field(self, name: str, value: Any) -> bytes:
        with contextlib.suppress(parsing.WrongType):
            if self.model.reads_pictures:
                return Pictures(name, []).field(value)
            if type(value) is str:
                return value[: limits.PRETRAINED_CHARACTERS].encode(errors="replace")
        raise MadgpuError(
            f"the model takes {inputs.takes(self.model)}, but {quote(name)} of the input is "
            "something else; correct or convert it",
            errors.BAD_DATA,
        )

    def _opening(self) -> OpenScorer:
        if not (permit := self._cache.permit(self._permit)):
            raise self._cache.lost()
        settings = permit.scoring_mb, permit.idle_seconds
        return OpenScorer(self._digest, [], [], *settings, is_pretrained=True)

    async def score(
        self, session: Session, row_type: str, text: str, wanted: str, prompt: str | None
    ) -> Scored:
        values: dict[str, Any] = {"text": text}
        if wanted != outputs.EMBEDDING:
            values, prompt = await self._values(session, row_type, text), "document"
        prefix = prompts.prefix_for(self.model.prompts, prompt)
        if None in values.values():
            return Scored(Status.INCOMPLETE, [], [])
        fields = [prefix.encode(), *map(self._field, values, values.values())]
        packed = b"".join(LENGTH.pack(len(each)) + each for each in fields)
        if self._latest and self._latest[0] == packed:
            return self._latest[1]
        self._scorer = scorer = self._scorer or Scorer(session.installation, self._opening)
        status, numbers = await scorer.score(packed, session.pause)
        labels = [self._label] if status & ~_FLAGS == Status.ANSWERED else []
        found = outputs.split(labels, scorer.shapes, numbers)
        scored = Scored(status & ~_FLAGS, found, [], status & _FLAGS)
        self._latest = (packed, scored) if len(packed) < _LONGEST_REMEMBERED_BYTES else None
        return scored

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()
