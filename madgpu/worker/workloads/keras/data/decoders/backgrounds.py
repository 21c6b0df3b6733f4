"""Puts a picture's transparent parts on a background against which the rest can be seen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops

from madgpu.model.encoders.pictures import BACKGROUNDS

# A colour cannot be told from a background if each channel is closer to it than this.
_NEAR = 48
# A background counts as good as the best one if its loss is at most this much higher.
_TOLERANCE = 0.1


def _hidden_share(image: Image.Image, mode: str, background: int) -> float:
    """Returns the share of an RGBA picture's visible part that is near the background's colour."""
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == most:
        return 0.0
    near = [(255 if abs(value - background) < _NEAR else 0) for value in range(256)]
    hidden = alpha
    for band in image.convert(mode).split():
        hidden = ImageChops.darker(hidden, band.point(near))
    return float(np.asarray(hidden).sum() / np.asarray(alpha).sum())


def hidden_shares(image: Image.Image, mode: str) -> list[float]:
    """Returns the share of the picture that each of `BACKGROUNDS` would hide."""
    image = image.convert("RGBA")
    return [_hidden_share(image, mode, background) for background in BACKGROUNDS]


def best_background(shares: Sequence[Sequence[float]]) -> int:
    """Chooses a background from the `hidden_shares` of a sample's transparent pictures."""
    # The shares are squared, because a small part in the background's colour does little harm.
    losses = np.square(shares).mean(axis=0) if shares else np.zeros(len(BACKGROUNDS))
    return next(
        background
        for background, loss in zip(BACKGROUNDS, losses)
        if loss <= losses.min() + _TOLERANCE
    )


def on_background(image: Image.Image, background: int) -> Image.Image:
    canvas = Image.new("RGBA", image.size, (background, background, background, 255))
    return Image.alpha_composite(canvas, image.convert("RGBA"))


def flattened(image: Image.Image, mode: str, background: int) -> Image.Image:
    """Removes transparency. A picture that would vanish on `background` gets the opposite one."""
    image = image.convert("RGBA")
    if not image.getchannel("A").getbbox() and np.ptp(np.asarray(image), axis=(0, 1)).any():
        # Some programs leave the alpha channel at zero when they mean that the picture is opaque.
        return image.convert(mode)
    if _hidden_share(image, mode, background) == 1:
        background = 0 if background > 127 else 255
    return on_background(image, background).convert(mode)
