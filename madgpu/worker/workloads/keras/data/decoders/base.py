"""What every decoder does."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from madgpu.model.encoders import raw
from madgpu.protocol import requests
from madgpu.protocol.row_buffer import NULL_TEXT
from madgpu.worker.data.shard import Rows

Own = TypeVar("Own", bound=raw.Raw)


class Unreadable(Exception):
    """Its text says what the value is."""


class Decoder(abc.ABC, Generic[Own]):
    # Whether its library lets other threads run.
    is_parallel: ClassVar[bool] = False

    def __init__(self, encoder: Own) -> None:
        self.encoder = encoder

    @classmethod
    @abc.abstractmethod
    def adapt(cls, encoder: Own, sample: Sequence[bytes], request: requests.Adapt) -> None:
        """Gives the encoder its shape, and whatever else it learns from the column."""

    @abc.abstractmethod
    def _decode(self, field: bytes, words: Rows) -> float:
        """Returns the state."""

    def _blank(self, words: Rows) -> None:
        words[:] = 0

    def decode(self, field: bytes, words: Rows) -> str | None:
        """Fills the column's words of one row. Says what the value is if it is unreadable."""
        self._blank(words[1:])
        try:
            words[0] = raw.MISSING if field == NULL_TEXT else self._decode(field, words[1:])
        except Unreadable as error:
            words[0] = raw.UNREADABLE
            return str(error)
        return None
