"""Decodes arrays of varying length from the server's binary format."""

from __future__ import annotations

import contextlib
import math
import statistics
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders import raw
from madgpu.model.encoders.base import LARGEST
from madgpu.model.encoders.sequences import Sequences
from madgpu.worker.workloads.keras.data.decoders.base import Decoder
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.messages.datasets import Adapt

_ELEMENT = np.dtype([("length", ">i4"), ("value", ">f8")])
# The most steps that are kept, unless the network's input declares more.
_MOST_STEPS = 2048
# A real step of all zeros gets this value, so that it is not masked as padding. The value is too
# small to change a result.
_NEARLY_ZERO = 1e-30


def _steps(field: bytes) -> NDArray[np.float64]:
    """Returns an array with a row for each step. A missing value is NaN."""
    (axes,) = struct.unpack_from(">i", field)
    if axes > 2:
        raise raw.Unreadable(f"an array of {axes} axes")
    shape = struct.unpack_from(f">{2 * axes}i", field, 12)[::2]
    values = np.frombuffer(field, _ELEMENT, offset=12 + 8 * axes)["value"]
    return np.where(np.abs(values) < LARGEST, values, np.nan).reshape(-1, math.prod(shape[1:]))


class SequenceDecoder(Decoder[Sequences]):
    @classmethod
    def adapt(cls, encoder: Sequences, sample: Sequence[bytes], request: Adapt) -> None:
        arrays = []
        for field in sample:
            with contextlib.suppress(raw.Unreadable):
                arrays.append(_steps(field))
        if not (arrays := [each for each in arrays if np.isfinite(each).any()]):
            raise MadgpuError(
                f'column "{encoder.column_name}" has no array of numbers with one or two axes; '
                "leave it out",
                BAD_DATA,
            )
        width = statistics.mode(each.shape[1] for each in arrays)
        declared = request.declared or [None]
        fills_it = len(declared) > 1 or width == 1
        steps = (fills_it and declared[0]) or min(_MOST_STEPS, max(map(len, arrays)))
        encoder.shape = [steps] if width == 1 and request.ids else [steps, width]
        if request.standardizes:
            values = np.ma.masked_invalid(
                np.concatenate([a for a in arrays if a.shape[1] == width])
            )
            encoder.mean = values.mean(axis=0).filled(0).tolist()
            encoder.divisor = [each or 1.0 for each in values.std(axis=0).filled(0).tolist()]

    def _blank(self, slots: Rows) -> None:
        slots[: self.encoder.size], slots[self.encoder.size :] = self.encoder.padding, 0

    def _decode(self, field: bytes, slots: Rows) -> float:
        encoder, given = self.encoder, _steps(field)
        width = encoder.size // encoder.steps
        if len(given) and given.shape[1] != width:
            raise raw.Unreadable(f"an array with {given.shape[1]} values a step instead of {width}")
        if not len(given):
            return raw.WHOLE
        steps = (given[-encoder.steps :] - (encoder.mean or 0.0)) / (encoder.divisor or 1.0)
        if (gaps := ~(np.abs(steps) < LARGEST)).any() and not encoder.imputes:
            return raw.MISSING
        steps[gaps] = 0
        if encoder.masked and encoder.padding == 0:
            steps[~steps.any(axis=1)] = _NEARLY_ZERO
        slots[: steps.size] = steps.ravel()
        slots[encoder.size : encoder.size + len(steps)] = 1
        return raw.CUT if len(given) > len(steps) else raw.WHOLE
