"""Maps a picture's values to 8 bits, with enough contrast for the range that its column uses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from madgpu.model.encoders.base import Array

# For each depth, the values that become black and white, unless the encoder has its own.
USUAL = {"8-bit": (0.0, 255.0), "integer": (0.0, 65535.0), "float": (0.0, 1.0)}
# Values are stretched if they fill less than this share of the usual range.
_NARROW = 1 / 4
# A value is an outlier if its distance from the others is over this many times their range.
_FAR = 32
# With more distinct values than this, the values are measurements and not codes. Other pictures may
# then exceed the sample's range, so that range gets a margin.
_MOST_CODES = 32
_MARGIN = 1 / 8
_VALUES_OF_A_PICTURE = 2**14
# A picture of over 8 bits that would span fewer levels than this gets more contrast.
_FAINT = 32


def depth_of(values: Array) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def distinct(values: Array) -> Array:
    """Returns a sample of a picture's distinct finite values, with its minimum and maximum."""
    values = values[np.isfinite(values)]
    if not values.size:
        return np.empty(0)
    some = values[:: 1 + values.size // _VALUES_OF_A_PICTURE]
    return np.union1d(some, [values.min(), values.max()]).astype(float)


def distinct_bytes(image: Image.Image) -> Array:
    counts = np.reshape(image.histogram(), (-1, 256))[:3]
    return np.flatnonzero(counts.any(axis=0)).astype(float)


def _without_outliers(values: Array) -> Array:
    """Drops values such as -9999 for "no data", or 65535 for a saturated pixel."""
    if len(values) > 3:
        cut = max(1, len(values) // 100)
        low, high = values[cut], values[-1 - cut]
    else:
        closest = np.diff(values).argmin()
        low, high = values[closest : closest + 2]
    reach = _FAR * (high - low)
    return values[(low - reach <= values) & (values <= high + reach)]


def settled(found: Sequence[Array], usual: tuple[float, float]) -> list[float] | None:
    """Chooses the values that become black and white, from each sampled picture's values.

    Returns None if the usual ones will do.
    """
    values = np.unique(np.concatenate(found))
    if len(values) < 2:
        return None
    kept = _without_outliers(values)
    low, high, span = kept[0], kept[-1], kept[-1] - kept[0]
    is_within = usual[0] <= values[0] and values[-1] <= usual[1]
    if is_within and span >= _NARROW * (usual[1] - usual[0]):
        return None
    margin = _MARGIN * span if len(kept) > _MOST_CODES else 0
    # An outlier may be what the picture is about, so it stays well apart from the other values.
    black = low - (span if values[0] < low else margin)
    white = high + (span if values[-1] > high else margin)
    return [float(max(black, 0) if values[0] >= 0 else black), float(white)]


def _rounded(levels: Array) -> Array:
    """Clips and rounds to bytes. NaN becomes black."""
    return np.nan_to_num(levels.clip(0, 255), copy=False).round().astype(np.uint8)


def stretched(image: Image.Image, ends: Sequence[float]) -> Image.Image:
    """Stretches an 8-bit picture so that `ends` become black and white. Alpha is unchanged."""
    table = _rounded(np.interp(range(256), ends, (0, 255))).tolist()
    return image.point([n for band in image.mode for n in (range(256) if band == "A" else table)])


def as_bytes(values: Array, ends: Sequence[float] | None, lifts_faint: bool) -> Array:
    """Maps the values of a picture with more than 8 bits to bytes."""
    finite = values[np.isfinite(values)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    black, white = ends or USUAL[depth_of(values)]
    if not ends and least < most and (least < black or most > white):
        black, white = least, most
    gain = 255 / (white - black)
    span = (most - least) * gain
    if lifts_faint and 0 < span < _FAINT:
        # The picture keeps its brightness, and still has less contrast than any that had more.
        wanted = (_FAINT + span) / 2
        start = min(max((least - black) * gain - (wanted - span) / 2, 0), 255 - wanted)
        gain = wanted / (most - least)
        black = least - start / gain
    return _rounded((values.astype(float) - black) * gain)
