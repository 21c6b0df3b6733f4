"""PNG, JPEG, WebP and TIFF files in a column of bytea."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from madgpu.common import limits
from madgpu.common.columns import BYTES, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.model.encoders import parsing
from madgpu.model.encoders.base import (
    Array,
    BranchSpec,
    Encoder,
    Request,
    Scaling,
    are_finite,
    numpy,
)
from madgpu.model.encoders.raw import FirstLayers, Raw

# Pillow's mode for each number of channels.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# This is sent to the worker in place of a file that is too large.
OVERSIZED = b"\1"
# Matches the first bytes, in hexadecimal, of a file in one of the supported formats.
SIGNATURE = "^(89504e47|ffd8ff|52494646.{8}57454250|49492[ab]00|4d4d002[ab])"
WHITE = 255.0
# A picture's shape until a worker has looked at the column.
SOME_PICTURE = (32, 32, 3)
# The backgrounds that transparent parts may be put on, in the order of preference.
BACKGROUNDS = {255: "white", 0: "black", 128: "grey"}


def sides_of(declared: Sequence[int | None] | None) -> list[int | None] | None:
    """Returns an input's height, width and channels, or None if it cannot take pictures."""
    if declared is not None and len(declared) == 2:
        return [*declared, 1]
    is_picture = declared is not None and len(declared) == 3 and declared[2] in (None, *MODES)
    return list(declared or []) if is_picture else None


@dataclass
class Pictures(Raw):
    """Encodes picture files. The shape is the height, the width and the number of channels.

    A worker keeps one byte for each channel of each pixel.
    """

    kind = "pictures"
    choice = "image"
    plain_type = BYTES
    sample = 200, 32 * 2**20
    takes = "pictures, as bytea,"
    decoder = "pictures:PictureDecoder"
    shaped_by = ("scale", "image_size")
    # Whether the contrast of a faint picture is raised.
    lifts_faint: ClassVar[bool] = True

    divisor: list[float] | None = None
    # The pixel values that become black and white, where they are not the usual ones. The keys are
    # "8-bit", "integer" and "float" for files with such pixels ("integer" means more than 8 bits),
    # and "resized" for the picture after resizing. This is None in a model of an earlier release,
    # which reads no TIFF, keeps the upper byte of 16-bit values, and puts all transparent parts on
    # white.
    levels: dict[str, list[float]] | None = None
    background: int = 255

    @classmethod
    def initial_fields(cls, request: Request) -> dict[str, Any]:
        return {"shape": [*SOME_PICTURE]}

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
        sized = f"upright, resized to {height} x {width} in {MODES[channels]}"
        return ", ".join(filter(None, [sized, self.adjustments(), scaled]))

    def adjustments(self) -> str:
        """Describes what is done, if anything, to keep the pictures from coming out blank."""
        changes = [
            f"{depth} values from {black:g} to {white:g} as black to white"
            for depth, (black, white) in (self.levels or {}).items()
        ]
        if self.background != WHITE:
            changes.append(f"transparent parts on {BACKGROUNDS[self.background]}")
        return " and ".join(changes)

    def adaptation_notice(self) -> str | None:
        if not (changes := self.adjustments()):
            return None
        return f"the pictures of column {quote(self.column_name)} are read with {changes}"

    def suit_network(self, layers: FirstLayers, scale: str | float) -> list[str]:
        if scale != "none":
            self.divisor = [WHITE if isinstance(scale, str) else scale]
        return []

    def branches(self) -> list[BranchSpec]:
        return [BranchSpec("picture", (tuple(self.encoded_shape),))]

    def exported(self) -> Encoder:
        return replace(self, divisor=None)

    def check_stored(self) -> None:
        super().check_stored()
        _, _, channels = self.expanded_shape
        (divisor,) = self.divisor or [1]
        has_ranges = all(
            are_finite([black, white]) and black < white
            for black, white in dict.values({} if self.levels is None else self.levels)
        )
        is_known = channels in MODES and self.background in BACKGROUNDS
        if not (is_known and has_ranges and are_finite([divisor])):
            raise ValueError(f"bad description of column {self.name!r}")


def _from_text(text: str) -> bytes:
    """Decodes the text of a bytea, under either value of the setting bytea_output."""
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    return text.encode("ascii").decode("unicode_escape").encode("latin-1")


@dataclass
class Pixels(Pictures):
    """A picture as a label. The network learns its values from 0 to 1."""

    kind = "pixels"
    lifts_faint = False
    is_from_0_to_1 = True

    @classmethod
    def serves(cls, request: Request) -> bool:
        """This class is only for labels, so it is never chosen for a feature."""
        return False

    def suit_network(self, layers: FirstLayers, scale: str | float) -> list[str]:
        return []

    def is_same_task(self, other: Encoder) -> bool:
        """Ignores the size, which is not known until a worker has looked at the column."""
        return self.kind == other.kind and self.name == other.name

    def expand(self, values: Array) -> Array:
        return super().expand(values) / numpy().float32(WHITE)


def as_pictures(
    feature: Encoder, declared: Sequence[int | None] | None, size: Sequence[int] = ()
) -> Pictures:
    """Makes an imported model's feature read pictures.

    The shape comes from `declared`, the shape of the model's input. `size`, if given, sets the
    height and the width.
    """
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
    sizes = [axis or 1 for axis in shape]
    return Pictures(feature.name, sizes, column=feature.column, divisor=divisor, levels={})
