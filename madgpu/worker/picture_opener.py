"""Opens a picture's file for any workload, if its format and its size are allowed."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Sequence

from PIL import Image, UnidentifiedImageError

from madgpu.common import limits
from madgpu.model.encoders.pictures import OVERSIZED
from madgpu.model.encoders.raw import Unreadable

# Only these formats are allowed, because some of Pillow's other readers start programs.
FIRST_FORMATS = ("PNG", "JPEG", "WebP")
FORMATS = (*FIRST_FORMATS, "TIFF")
_TOO_MANY_PIXELS = f"a picture of over {limits.PICTURE_PIXELS // 10**6} megapixels"


@contextlib.contextmanager
def opened(field: bytes, formats: Sequence[str] = FORMATS) -> Iterator[Image.Image]:
    """Opens a picture, reading only its header. Errors in the block become `Unreadable`."""
    if field == OVERSIZED:
        raise Unreadable(f"a file of over {limits.PICTURE_BYTES // 2**20} MB")
    try:
        with Image.open(io.BytesIO(field), formats=[name.upper() for name in formats]) as image:
            if image.width * image.height > limits.PICTURE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        if "TIFF" in formats and field.startswith((b"II*\0", b"MM\0*")):
            raise Unreadable(
                "a TIFF file that is damaged, or has 64 bits, floats in colour or over 4 bands"
            ) from None
        raise Unreadable(f"no {', '.join(formats[:-1])} or {formats[-1]} file") from None
    except Image.DecompressionBombError:
        raise Unreadable(_TOO_MANY_PIXELS) from None
    except (MemoryError, Unreadable):
        raise
    except Exception as error:  # Each format has its own ways to fail.
        raise Unreadable(f"a damaged picture ({str(error)[:80]})") from None
