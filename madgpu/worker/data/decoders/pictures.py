"""Pictures, through Pillow."""

from __future__ import annotations

import contextlib
import io
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from madgpu.errors import BAD_DATA, MadgpuError
from madgpu.model import limits
from madgpu.model.encoders import raw
from madgpu.model.encoders.pictures import MODES, OVERSIZED, Pictures, sides_of
from madgpu.protocol import requests
from madgpu.worker.data.decoders.base import Decoder, Unreadable
from madgpu.worker.data.shard import Rows

# Some of Pillow's other readers start programs.
_FORMATS = ("PNG", "JPEG", "WEBP")
_GREY_MODES = ("1", "L", "LA", "I", "I;16")
# The longer side, unless the network or the user asks for more.
_OWN_NETWORKS_SIDE, _USUAL_SIDE = 96, 224
_TOO_MANY_PIXELS = f"a picture of over {limits.PICTURE_PIXELS // 10**6} megapixels"


@contextlib.contextmanager
def _opened(field: bytes) -> Iterator[Image.Image]:
    """It has read the header alone."""
    if field == OVERSIZED:
        raise Unreadable(f"a file of over {limits.PICTURE_BYTES // 2**20} MB")
    try:
        with Image.open(io.BytesIO(field), formats=_FORMATS) as image:
            if image.width * image.height > limits.PICTURE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        raise Unreadable("no PNG, JPEG or WebP file") from None
    except Image.DecompressionBombError:
        raise Unreadable(_TOO_MANY_PIXELS) from None
    except MemoryError:
        raise
    except Exception as error:  # Each format has its own ways to fail.
        raise Unreadable(f"a damaged picture ({str(error)[:80]})") from None


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 8.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        # What is hidden under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _is_on_its_side(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _outline(field: bytes) -> tuple[int, int, int]:
    with _opened(field) as image:
        width, height = image.size[::-1] if _is_on_its_side(image) else image.size
        return height, width, 1 if image.mode in _GREY_MODES else 3


class PictureDecoder(Decoder[Pictures]):
    is_parallel = True

    @classmethod
    def adapt(cls, encoder: Pictures, sample: Sequence[bytes], request: requests.Adapt) -> None:
        outlines, fault = [], "only NULLs"
        for field in sample:
            try:
                outlines.append(_outline(field))
            except Unreadable as error:
                fault = str(error)
        if not outlines:
            raise MadgpuError(
                f'column "{encoder.column_name}" has {fault}, and no picture that can be read; '
                "store the bytes of PNG, JPEG or WebP files, or leave it out",
                BAD_DATA,
            )
        heights, widths, channels = zip(*outlines)
        usual = statistics.median_low(heights), statistics.median_low(widths)
        factor = min(1, (_OWN_NETWORKS_SIDE if request.own_network else _USUAL_SIDE) / max(usual))
        found = [*(max(1, round(side * factor)) for side in usual), max(channels)]
        wanted = sides_of(request.declared) or [None] * 3
        wanted[:2] = request.image_size or wanted[:2]
        encoder.shape = [own or other for own, other in zip(wanted, found)]

    def _decode(self, field: bytes, words: Rows) -> float:
        height, width, channels = self.encoder.expanded_shape
        with _opened(field) as image:
            # A large JPEG is then decoded at a half, a quarter or an eighth of its size.
            image.draft(None, (2 * max(height, width),) * 2)
            ImageOps.exif_transpose(image, in_place=True)
            sized = _in_mode(image, MODES[channels]).resize(
                (width, height), Image.Resampling.BILINEAR
            )
            words.view(np.uint8)[: self.encoder.size] = np.frombuffer(sized.tobytes(), np.uint8)
        return raw.WHOLE
