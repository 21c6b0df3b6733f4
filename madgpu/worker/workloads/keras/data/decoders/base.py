"""The base class of the decoders."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from madgpu.model.encoders import raw
from madgpu.model.row_layout import NULL_TEXT
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.messages.datasets import Adapt

Own = TypeVar("Own", bound=raw.Raw)


class Decoder(abc.ABC, Generic[Own]):
    # Whether the decoder's library releases the GIL, so that threads can decode in parallel.
    is_parallel: ClassVar[bool] = False

    def __init__(self, encoder: Own) -> None:
        self.encoder = encoder

    @classmethod
    @abc.abstractmethod
    def adapt(cls, encoder: Own, sample: Sequence[bytes], request: Adapt) -> None:
        """Gives the encoder its shape, and whatever else it learns from the column."""

    @classmethod
    def warning(cls, encoder: Own, sample: Sequence[bytes]) -> str | None:
        """Returns a warning for the user about the sample that the encoder was adapted to."""
        return None

    @abc.abstractmethod
    def _decode(self, field: bytes, slots: Rows) -> float:
        """Fills the slots, and returns the value's state: `raw.WHOLE`, `CUT` or `MISSING`."""

    def _blank(self, slots: Rows) -> None:
        slots[:] = 0

    def decode(self, field: bytes, slots: Rows) -> str | None:
        """Fills the column's slots of one row. Returns a description of an unreadable value."""
        self._blank(slots[1:])
        try:
            slots[0] = raw.MISSING if field == NULL_TEXT else self._decode(field, slots[1:])
        except raw.Unreadable as error:
            slots[0] = raw.UNREADABLE
            return str(error)
        return None
