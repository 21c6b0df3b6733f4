"""Decodes a picture's file as transformers does, within madgpu's limits."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from madgpu.common import limits
from madgpu.model.encoders.pictures import OVERSIZED

# Only these formats are allowed, because some of Pillow's other readers start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF")
# A model scales a picture by its shorter side, which would make a thin strip enormous.
_MOST_ELONGATED = 200


def decoded(file: bytes) -> Image.Image:
    """Returns the upright picture in RGB, or raises a ValueError that says what the file is."""
    if file == OVERSIZED:
        raise ValueError(f"a file of over {limits.PICTURE_BYTES // 2**20} MB")
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height > limits.PICTURE_PIXELS:
            raise ValueError(f"it has over {limits.PICTURE_PIXELS // 10**6} megapixels")
        if max(image.size) > _MOST_ELONGATED * min(image.size):
            raise ValueError(f"it has {image.width} x {image.height} pixels")
        ImageOps.exif_transpose(image, in_place=True)
        # Pillow's own conversion would make every value above 255 white.
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its values have 32 bits")
        return image.convert("RGB")
    except UnidentifiedImageError:
        raise ValueError("not a PNG, JPEG, WebP or TIFF file") from None
    except MemoryError:
        raise
    except Exception as error:  # Each format has its own ways to fail.
        raise ValueError(f"a picture that cannot be used: {str(error)[:80]}") from None


def blank_file() -> bytes:
    Image.new("RGB", (64, 64), "grey").save(file := io.BytesIO(), "PNG")
    return file.getvalue()
