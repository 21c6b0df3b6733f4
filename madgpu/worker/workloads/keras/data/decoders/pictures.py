"""Decodes a picture of any size, depth and colour mode into the bytes that the network gets."""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from PIL import Image

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders import raw
from madgpu.model.encoders.base import Array
from madgpu.model.encoders.pictures import MODES, WHITE, Pictures, sides_of
from madgpu.worker.picture_opener import FIRST_FORMATS, opened
from madgpu.worker.workloads.keras.data.decoders import backgrounds, levels, picture_files
from madgpu.worker.workloads.keras.data.decoders.base import Decoder
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.messages.datasets import Adapt

Found = TypeVar("Found")

# The most pixels on a picture's longer side, for a network that madgpu designs and for any other.
# The network's input or the user may ask for more.
_OWN_NETWORKS_SIDE, _USUAL_SIDE = 96, 224
_SMALL_SCALE = 128


def _of_readable(read: Callable[[bytes], Found], sample: Sequence[bytes]) -> Iterator[Found]:
    for field in sample:
        with contextlib.suppress(raw.Unreadable):
            yield read(field)


def _shape(encoder: Pictures, sample: Sequence[bytes], request: Adapt) -> list[int]:
    outlines, fault = [], "only NULLs"
    for field in sample:
        try:
            outlines.append(picture_files.outline(field))
        except raw.Unreadable as error:
            fault = str(error)
    if not outlines:
        raise MadgpuError(
            f'column "{encoder.column_name}" has {fault}, and no picture that can be read; '
            "store the bytes of PNG, JPEG, WebP or TIFF files, or leave it out",
            BAD_DATA,
        )
    heights, widths, channels = zip(*outlines)
    usual = statistics.median_low(heights), statistics.median_low(widths)
    factor = min(1, (_OWN_NETWORKS_SIDE if request.own_network else _USUAL_SIDE) / max(usual))
    found = [*(max(1, round(side * factor)) for side in usual), max(channels)]
    wanted = sides_of(request.declared) or [None] * 3
    wanted[:2] = request.image_size or wanted[:2]
    return [own or other for own, other in zip(wanted, found)]


class PictureDecoder(Decoder[Pictures]):
    is_parallel = True

    def __init__(self, encoder: Pictures) -> None:
        super().__init__(encoder)
        height, width, channels = encoder.expanded_shape
        self._size, self._mode = (width, height), MODES[channels]

    @classmethod
    def adapt(cls, encoder: Pictures, sample: Sequence[bytes], request: Adapt) -> None:
        encoder.shape, encoder.levels = _shape(encoder, sample, request), {}
        decoder = cls(encoder)
        # Each step looks at the pictures as the steps before it leave them.
        encoder.levels.update(decoder._deep_levels(sample))
        shares = [*filter(None, _of_readable(decoder._hidden_shares, sample))]
        encoder.background = backgrounds.best_background(shares)
        if encoder.divisor and encoder.divisor[0] < _SMALL_SCALE:
            # The user's `scale` allows for small values already.
            return
        if ends := decoder._byte_levels(decoder._eight_bits, sample):
            encoder.levels["8-bit"] = ends
        # Thin lines fade when a large picture shrinks, so the contrast is measured again.
        fades = request.own_network and encoder.lifts_faint
        if fades and (ends := decoder._byte_levels(decoder._sized, sample)):
            encoder.levels["resized"] = ends

    def _deep_levels(self, sample: Sequence[bytes]) -> dict[str, list[float]]:
        def read(field: bytes) -> tuple[Array, Array | None] | None:
            with opened(field) as image:
                return picture_files.deep_values(image, field)

        found = defaultdict(list)
        for values, alpha in filter(None, _of_readable(read, sample)):
            shown = values if alpha is None or not alpha.any() else values[alpha > 0]
            found[levels.depth_of(values)].append(levels.distinct(shown))
        ends = {depth: levels.settled(own, levels.USUAL[depth]) for depth, own in found.items()}
        return {depth: own for depth, own in ends.items() if own}

    def _hidden_shares(self, field: bytes) -> list[float] | None:
        with opened(field) as image:
            if self._mode == "RGBA" or not image.has_transparency_data:
                return None
            return backgrounds.hidden_shares(self._loaded(image, field)[0], self._mode)

    def _eight_bits(self, field: bytes) -> Image.Image | None:
        with opened(field) as image:
            loaded, is_deep = self._loaded(image, field)
            return None if is_deep else self._in_mode(loaded)

    @staticmethod
    def _byte_levels(
        read: Callable[[bytes], Image.Image | None], sample: Sequence[bytes]
    ) -> list[float] | None:
        found = []
        for image in filter(None, _of_readable(read, sample)):
            found.append(levels.distinct_bytes(image))
            if len(found[-1]) > WHITE / 2:
                # No other picture could make the range narrow, so the rest need not be decoded.
                return None
        return levels.settled(found, levels.USUAL["8-bit"]) if found else None

    def _loaded(self, image: Image.Image, field: bytes) -> tuple[Image.Image, bool]:
        """Returns the upright picture in 8 bits, and whether its file has more bits than that."""
        if not (deep := picture_files.deep_values(image, field)):
            return picture_files.upright(image, 2 * max(self._size)), False
        values, alpha = deep
        ends = (self.encoder.levels or {}).get(levels.depth_of(values))
        found = levels.as_bytes(values, ends, lifts_faint=self.encoder.lifts_faint)
        return Image.fromarray(found if alpha is None else np.dstack([found, alpha])), True

    def _in_mode(self, image: Image.Image) -> Image.Image:
        if image.has_transparency_data and self._mode != "RGBA":
            return backgrounds.flattened(image, self._mode, self.encoder.background)
        return image.convert(self._mode)

    def _sized(self, field: bytes) -> Image.Image:
        if (ends := self.encoder.levels) is None:
            return self._sized_without_levels(field)
        with opened(field) as image:
            loaded, is_deep = self._loaded(image, field)
            shown = self._in_mode(loaded)
            if "8-bit" in ends and not is_deep:
                shown = levels.stretched(shown, ends["8-bit"])
            sized = shown.resize(self._size, Image.Resampling.BILINEAR)
            return levels.stretched(sized, ends["resized"]) if "resized" in ends else sized

    def _sized_without_levels(self, field: bytes) -> Image.Image:
        """Decodes as releases before `levels` did, because their models were trained that way."""
        with opened(field, FIRST_FORMATS) as image:
            shown = picture_files.upright(image, 2 * max(self._size))
            if shown.mode.startswith("I"):
                shown = Image.fromarray((np.asarray(shown) >> 8).astype(np.uint8))
            if shown.has_transparency_data and self._mode != "RGBA":
                shown = backgrounds.on_background(shown, int(WHITE))
            return shown.convert(self._mode).resize(self._size, Image.Resampling.BILINEAR)

    def _decode(self, field: bytes, slots: Rows) -> float:
        found = self._sized(field).tobytes()
        slots.view(np.uint8)[: self.encoder.size] = np.frombuffer(found, np.uint8)
        return raw.WHOLE

    @classmethod
    def warning(cls, encoder: Pictures, sample: Sequence[bytes]) -> str | None:
        decoder = cls(encoder)
        pictures = _of_readable(decoder._sized, sample)
        first = next(pictures, None)
        if first is None or any(each.tobytes() != first.tobytes() for each in pictures):
            return None
        is_blank = len(first.getcolors(1) or ()) == 1
        return (
            f'the sampled pictures of column "{encoder.column_name}" all come out '
            f"{'blank' if is_blank else 'the same'}, so the model can learn nothing from them: "
            + decoder._cause_of_sameness(sample)
        )

    def _cause_of_sameness(self, sample: Sequence[bytes]) -> str:
        def differ_in(mode: str) -> bool:
            def read(field: bytes) -> bytes:
                with opened(field) as image:
                    shown = self._loaded(image, field)[0]
                    return backgrounds.flattened(shown, mode, self.encoder.background).tobytes()

            pictures = _of_readable(read, sample)
            first = next(pictures, None)
            return any(each != first for each in pictures)

        if differ_in("L" if self._mode == "L" else "RGB"):
            return (
                f"what differs between them is lost at {self._size[1]} x {self._size[0]} pixels; "
                "crop them, or give a larger image_size or input"
            )
        if differ_in("RGB"):
            return "they differ only in colour; give the network an input with 3 channels"
        return (
            "the files show the same, and only a file's first frame or page is read; "
            "check how they were made, or leave the column out"
        )
