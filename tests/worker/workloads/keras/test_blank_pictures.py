"""Pictures whose content a plain conversion to 8 opaque bits would lose."""

import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from madgpu.model.encoders.pictures import Pictures, Pixels
from madgpu.model.encoding import encoder_from, stored_form
from madgpu.worker.workloads.keras.data.decoders.pictures import PictureDecoder
from tests.helpers.pictures import as_file, bars, deep_file, on_clear
from tests.worker.workloads.keras.test_decoders import adapted, decoded

BARS = bars(12)
NOISE = np.random.default_rng(0).integers(0, 30, (16, 16))
CORNER = np.arange(256).reshape(16, 16) == 0
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def deep_png(*bands):
    """Pillow writes 16 bits only for grey."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIBBBBB", 16, 16, 16, {2: 4, 3: 2, 4: 6}[len(bands)], 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in np.dstack(bands).astype(">u2"))
    parts = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def unsigned_tiff(values, dtype, packed=False):
    """Pillow writes neither 16-bit colours nor unsigned 32-bit integers."""
    bands, data = values.size // 256, values.astype(dtype).tobytes()
    data = zlib.compress(data) if packed else data
    tags = {256: 16, 257: 16, 258: 8 * np.dtype(dtype).itemsize, 259: 8 if packed else 1}
    tags |= {262: 2 if bands == 3 else 1, 273: 122, 277: bands, 278: 16, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


def with_palette(mask, colours, **settings):
    image = Image.frombytes("P", (16, 16), mask.astype("u1").tobytes())
    image.putpalette(colours)
    return as_file(image, **settings)


def in_turn(*makers):
    return lambda mask: makers[int(mask.argmax()) % len(makers)](mask)


def coloured(*colours):
    return in_turn(*(lambda mask, colour=colour: on_clear(mask, colour) for colour in colours))


KINDS = {
    "black on clear": coloured(BLACK),
    "white on clear": coloured(WHITE),
    "cream on clear": coloured((255, 250, 235)),
    "yellow on clear": coloured((255, 255, 0)),
    "black or white on clear": coloured(BLACK, WHITE),
    "black, grey or white on clear": coloured(BLACK, WHITE, (128, 128, 128)),
    "grey with alpha": lambda m: on_clear(m, [255]),
    "alpha of 0 and 1": lambda m: on_clear(m, WHITE, alpha=1),
    "alpha of 250 and 255": lambda m: as_file(np.dstack([0 * m + 255, 250 + 5 * m])),
    "empty alpha": lambda m: as_file(np.dstack([255 * m] * 3 + [0 * m])),
    "clear palette entry": lambda m: with_palette(m, [*BLACK, *WHITE], transparency=0),
    "clear colour": lambda m: as_file(255 * m, transparency=0),
    "clear WebP": lambda m: as_file(np.dstack([0 * m + 255] * 3 + [255 * m]), "WEBP"),
    "mask": as_file,
    "mask with a palette": lambda m: with_palette(m, [*BLACK, 1, 1, 1]),
    "mask with a void": lambda m: as_file(m + 255 * CORNER),
    "masks of 1 or 255": in_turn(as_file, lambda m: as_file(255 * m)),
    "mask of 16 bits": deep_file,
    "pale": lambda m: as_file(250 - 4 * m),
    "10 bits": lambda m: deep_file(300 + 150 * m + NOISE),
    "12 bits": lambda m: deep_file(4000 * m + NOISE),
    "14 bits": lambda m: deep_file(16000 * m + NOISE),
    "narrow 16 bits": lambda m: deep_file(30000 + 150 * m + NOISE),
    "a saturated pixel": lambda m: deep_file(np.where(CORNER, 65535, 150 * m + NOISE)),
    "8 or 12 bits": in_turn(lambda m: as_file(255 * m), lambda m: deep_file(4095 * m)),
    "10 bits in colour": lambda m: deep_png(*[20 + 150 * m + NOISE] * 3),
    "10 bits in colour with alpha": lambda m: deep_png(*[150 * m + NOISE] * 3, 0 * m + 65535),
    "10 bits with alpha": lambda m: deep_png(150 * m + NOISE, 0 * m + 65535),
    "16 bits on clear": lambda m: deep_png(*[0 * m + 65535] * 3, 65535 * m),
    "12-bit TIFF": lambda m: deep_file(4000 * m, ">u2", "TIFF"),
    "colour TIFF": lambda m: unsigned_tiff(np.dstack([150 * m + NOISE] * 3), "<u2"),
    "packed colour TIFF": lambda m: unsigned_tiff(np.dstack([150 * m + NOISE] * 3), "<u2", True),
    "signed TIFF": lambda m: deep_file(1500 * m - 1000 + NOISE, "i4", "TIFF"),
    "large TIFF": lambda m: deep_file(2 * 10**9 + 150 * m + NOISE, "i4", "TIFF"),
    "unsigned TIFF": lambda m: unsigned_tiff(2**31 - 100 + 150 * m + NOISE, "<u4"),
    "float TIFF": lambda m: deep_file(0.8 * m + NOISE / 300, "f4", "TIFF"),
    "tiny floats": lambda m: deep_file(1e-9 * m, "f4", "TIFF", compression="tiff_lzw"),
    "floats with NaN": lambda m: deep_file(np.where(CORNER, np.nan, 280 + 9 * m), "f4", "TIFF"),
    "floats with no data": lambda m: deep_file(np.where(CORNER, -3e38, m), "f4", "TIFF"),
}


def seen(files, encoder=None, **given):
    encoder = adapted(encoder or Pictures("p", [1, 1, 1]), files, **given)
    return encoder, [decoded(encoder, file)[0] for file in files]


def contrast(picture, mask):
    """How far the bar's values are from all others but the corner's, in the best channel."""
    bar, rest = picture[mask == 1], picture[(mask == 0) & ~CORNER]
    return np.maximum(bar.min(0) - rest.max(0), rest.min(0) - bar.max(0)).max()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [None, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bar_stands_out(kind, channels):
    files = [KINDS[kind](mask) for mask in BARS]
    encoder, pictures = seen(files, declared=[None, None, channels], own_network=not channels)
    assert min(map(contrast, pictures, BARS)) >= 64
    assert PictureDecoder.warning(encoder, files) is None


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("black on clear", ""),
        ("float TIFF", ""),
        ("white on clear", "transparent parts on black"),
        ("black or white on clear", "transparent parts on grey"),
        ("mask", "8-bit values from 0 to 1 as black to white"),
    ],
)
def test_the_encoder_says_what_it_does(kind, said):
    assert seen([KINDS[kind](mask) for mask in BARS])[0].adjustments() == said


def test_ordinary_pictures_keep_their_values():
    pixels = np.random.default_rng(0).integers(60, 160, (5, 16, 16, 3))
    np.testing.assert_equal(seen([*map(as_file, pixels)], own_network=True)[1], pixels)
    np.testing.assert_equal(
        seen([deep_png(*(257 * x).T.swapaxes(1, 2)) for x in pixels])[1], pixels
    )


def test_a_small_scale_keeps_small_values_and_a_mask_as_a_label_is_0_or_1():
    for encoder in (Pictures("p", [1, 1, 1], divisor=[1.0]), Pixels("p", [1, 1, 1])):
        np.testing.assert_equal(np.squeeze(seen([*map(as_file, BARS)], encoder)[1]), BARS)


def test_thin_lines_survive_shrinking():
    lines = [255 - 255 * np.kron(mask, np.eye(20)) for mask in BARS[:2]]
    pictures = seen([*map(as_file, lines)], own_network=True, image_size=[16, 16])[1]
    assert min(map(np.ptp, pictures)) > 200


def test_brightness_is_kept_and_each_deep_picture_shows_its_content():
    files = [deep_file(5000 * n + 40 * mask) for n, mask in enumerate(BARS)]
    pictures = seen(files)[1]
    assert min(map(contrast, pictures, BARS)) >= 16
    assert (np.diff([each.mean() for each in pictures]) > 0).all()


@pytest.mark.parametrize("kind", ["white on clear", "10 bits", "signed TIFF", "floats with NaN"])
def test_a_kind_that_training_never_met_is_not_blank(kind):
    encoder = seen([on_clear(mask, BLACK) for mask in BARS])[0]
    assert contrast(decoded(encoder, KINDS[kind](BARS[0]))[0], BARS[0]) >= 10


def test_a_model_of_an_earlier_release_decodes_as_it_did():
    encoder, mask = encoder_from({"kind": "pictures", "name": "p", "shape": [16, 16, 1]}), BARS[0]
    for kind, expected in (("white on clear", 255), ("mask", mask), ("12 bits", 15 * mask)):
        np.testing.assert_equal(decoded(encoder, KINDS[kind](mask))[0][..., 0], expected)
    assert decoded(encoder, KINDS["float TIFF"](mask))[2] == "no PNG, JPEG or WebP file"


@pytest.mark.parametrize(
    "damage",
    [{"levels": {"float": [1, 1]}}, {"levels": {"float": [0]}}, {"levels": []}, {"background": 7}],
)
def test_a_damaged_description_is_refused(damage):
    with pytest.raises((TypeError, ValueError)):
        encoder_from({**stored_form(Pictures("p", [1, 1, 1])), **damage})


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_damaged_tiff_is_unreadable():
    file = KINDS["float TIFF"](BARS[0])
    for cut in (file[:20], file[:-200]):
        assert "damaged" in decoded(Pictures("p", [4, 4, 1], levels={}), cut)[2]


@pytest.mark.parametrize(
    ("files", "declared", "said"),
    [
        ([on_clear(0 * NOISE, WHITE), as_file(0 * NOISE + 255)], None, "blank, .* show the same"),
        ([as_file(NOISE), as_file(NOISE, "TIFF")], None, "the same, .* leave the column out"),
        ([as_file(255 * mask) for mask in (CORNER, CORNER[::-1])], [1, 1], "larger image_size"),
        ([with_palette(m, [255, 0, 0, 76, 76, 76]) for m in BARS], [16, 16], "3 channels"),
    ],
    ids=range(4),
)
def test_pictures_that_all_come_out_equal_get_a_warning(files, declared, said):
    assert re.search(said, PictureDecoder.warning(seen(files, declared=declared)[0], files))
