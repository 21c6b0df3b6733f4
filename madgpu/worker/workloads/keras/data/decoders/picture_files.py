"""Reads a picture's file through Pillow, at its full bit depth."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from madgpu.model.encoders.base import Array
from madgpu.worker.picture_opener import opened

# Pillow's names for the 16-bit layouts in which it keeps only each value's upper byte.
_DEEP_COLOURS = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def _layout(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _deep_colours(image: Any) -> re.Match[str] | None:
    """Call this before the picture is loaded, because Pillow then forgets the file's layout."""
    return _DEEP_COLOURS.fullmatch(_layout(image.tile[0])) if image.tile else None


def outline(field: bytes) -> tuple[int, int, int]:
    """The height, width and channels of the upright picture."""
    with opened(field) as image:
        is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
        if image.format == "TIFF":
            # Pillow turns these upright by itself, in some releases only when it loads them.
            image.load()
        is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if is_on_its_side else image.size
        return height, width, 1 if is_grey else 3


def upright(image: Image.Image, least_side: int) -> Image.Image:
    # A large JPEG is then decoded at a half, a quarter or an eighth of its size.
    image.draft(None, (least_side, least_side))
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_as(field: bytes, layout: str) -> Array:
    image: Any
    with opened(field) as image:
        for index, tile in enumerate(image.tile):
            args = (layout, *tile[3][1:]) if isinstance(tile[3], tuple) else layout
            # A tile is a named tuple from Pillow 11 on.
            is_named = hasattr(tile, "_replace")
            image.tile[index] = tile._replace(args=args) if is_named else (*tile[:3], args)
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)


def _sixteen_bit_colours(field: bytes, bands: str, order: str) -> tuple[Array, Array | None]:
    if bands == "LA":
        found = _read_as(field, "RGBA")
        return found[..., 0].astype(np.uint16) << 8 | found[..., 1], found[..., 2]
    upper = _read_as(field, f"{bands};16{order}")
    lower = _read_as(field, f"{bands};16{_OTHER_BYTE_ORDER[order]}")
    alpha = upper[..., 3] if bands == "RGBA" else None
    return upper[..., :3].astype(np.uint16) << 8 | lower[..., :3], alpha


def deep_values(image: Image.Image, field: bytes) -> tuple[Array, Array | None] | None:
    """Returns the upright values and their 8-bit alpha, or None unless there are over 8 bits.

    The picture must be newly opened.
    """
    if layout := _deep_colours(image):
        return _sixteen_bit_colours(field, layout[1], layout[2])
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    tags = getattr(image, "tag_v2", None)
    is_unsigned = tags is not None and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
    ImageOps.exif_transpose(image, in_place=True)
    values = np.asarray(image)
    # Pillow treats all 32-bit integers as signed.
    return (values.view(np.uint32) if is_unsigned and image.mode == "I" else values), None
