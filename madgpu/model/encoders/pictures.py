"""PNG, JPEG and WebP files in a column of bytea."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model import limits
from madgpu.model.columns import BYTES, Column
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import Array, Encoder, Scaling, are_finite, numpy
from madgpu.model.encoders.raw import Raw
from madgpu.model.names import quote

# By the number of channels: Pillow's mode.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# It travels in place of a file that is too large.
OVERSIZED = b"\1"
# In hexadecimal, how such a file starts.
SIGNATURE = "^(89504e47|ffd8ff|52494646.{8}57454250)"
WHITE = 255.0


def sides_of(declared: Sequence[int | None] | None) -> list[int | None] | None:
    """The height, width and channels that an input takes; None if it is not for pictures."""
    if declared is not None and len(declared) == 2:
        return [*declared, 1]
    is_picture = declared is not None and len(declared) == 3 and declared[2] in (None, *MODES)
    return list(declared or []) if is_picture else None


@dataclass
class Pictures(Raw):
    """The shape is the height, the width and the channels. A worker keeps a byte for each."""

    kind = "pictures"
    choice = "image"
    plain_type = BYTES
    sample = 200, 32 * 2**20
    takes = "pictures, as bytea,"

    divisor: list[float] | None = None

    @property
    def wire_size(self) -> int:
        return 1 + -(-self.size // 4)

    @property
    def scaling(self) -> Scaling:
        return (self.divisor and ([0.0], self.divisor)) or None

    @staticmethod
    def reads(column: Column) -> bool:
        return column.type.builtin_name == "bytea"

    def sql(self, column: Column) -> str:
        # The length of a stored value is known without reading it.
        return (
            f"CASE WHEN pg_catalog.octet_length({column.sql}) > {limits.PICTURE_BYTES}"
            f" THEN pg_catalog.decode('{OVERSIZED.hex()}', 'hex')"
            f" ELSE {column.sql}::pg_catalog.bytea END"
        )

    def field(self, value: Any) -> bytes:
        with contextlib.suppress(ValueError):
            if type(value) is str and "\\" in value:
                data = _from_text(value)
                return data if len(data) <= limits.PICTURE_BYTES else OVERSIZED
        raise parsing.WrongType("a picture's file, written as bytea is: \\x and then hexadecimal,")

    def expand(self, values: Array) -> Array:
        return values[:, 1:].view("u1")[:, : self.size].astype("f4")

    def describe(self) -> str:
        height, width, channels = self.expanded_shape
        scaled = f"divided by {self.divisor[0]:g}" if self.divisor else "from 0 to 255"
        return f"upright, resized to {height} x {width} in {MODES[channels]}, {scaled}"

    def exported(self) -> Encoder:
        return replace(self, divisor=None)

    def check_stored(self) -> None:
        super().check_stored()
        _, _, channels = self.expanded_shape
        (divisor,) = self.divisor or [1]
        if channels not in MODES or not are_finite([divisor]):
            raise ValueError(f"bad description of column {self.name!r}")


def _from_text(text: str) -> bytes:
    """Under either value of the setting bytea_output."""
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    return text.encode("ascii").decode("unicode_escape").encode("latin-1")


@dataclass
class Pixels(Pictures):
    """A picture as a label. The network learns its values from 0 to 1."""

    kind = "pixels"

    def expand(self, values: Array) -> Array:
        return super().expand(values) / numpy().float32(WHITE)


def as_pictures(
    feature: Encoder, declared: Sequence[int | None] | None, size: Sequence[int] = ()
) -> Pictures:
    """For an imported model, whose input says all that is known of a feature."""
    sides = sides_of(declared)
    if not sides:
        raise MadgpuError(
            f"column {quote(feature.column_name)} has pictures, but the model has no input of its "
            "own for them, with a height, a width and 1, 3 or 4 channels; give it arrays"
        )
    shape = [*(size or sides[:2]), sides[2] or 3]
    if None in shape:
        raise MadgpuError(
            f"the model leaves the size of the pictures in column {quote(feature.column_name)} "
            'open; import it with the option "image_size"'
        )
    divisor = feature.scaling[1] if feature.scaling else None
    return Pictures(
        feature.name, [axis or 1 for axis in shape], column=feature.column, divisor=divisor
    )
