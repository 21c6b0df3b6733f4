"""Decodes a picture's file as transformers does, within madgpu's limits."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageOps

from madgpu.model.encoders.raw import Unreadable
from madgpu.worker.picture_opener import opened

# A model scales a picture by its shorter side, which would make a thin strip enormous.
_MOST_ELONGATED = 200


def decoded(file: bytes) -> Image.Image:
    """Returns the upright picture in RGB, or raises `Unreadable`."""
    with opened(file) as image:
        if max(image.size) > _MOST_ELONGATED * min(image.size):
            raise Unreadable(f"a thin strip of {image.width} x {image.height} pixels")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("I", "F"):
            raise Unreadable("a picture whose values have 32 bits")
        # Pillow's own conversion would make every value above 255 white.
        if image.mode.startswith("I;16"):
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        return image.convert("RGB")


def blank_file() -> bytes:
    Image.new("RGB", (64, 64), "grey").save(file := io.BytesIO(), "PNG")
    return file.getvalue()
