"""Pictures, texts and sequences, from their bytes to the network's values."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from madgpu.common.errors import MadgpuError
from madgpu.model.encoders import raw
from madgpu.model.encoders.parsing import decode
from madgpu.model.encoders.pictures import OVERSIZED, Pictures
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.texts import Terms, Tokens
from madgpu.model.encoding import encoder_from, stored_form
from madgpu.worker.workloads.keras.data.decoders import decoder_class
from madgpu.worker.workloads.keras.messages.datasets import Adapt
from tests.helpers.pictures import as_file

# Red, green, blue and black quarters.
QUARTERS = np.kron([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.ones((16, 24, 1)))


def decoded(encoder, field):
    words = np.full((1, encoder.wire_size), 7, np.float32)
    fault = decoder_class(encoder)(encoder).decode(field, words[0])
    return encoder.encode(words).reshape(encoder.encoded_shape), words[0, 0], fault


def adapted(encoder, sample, **given):
    usual = dict.fromkeys(["own_network", "declared", "ids", "image_size", "standardizes"])
    decoder_class(encoder).adapt(encoder, sample, Adapt({}, [], **{**usual, **given}))
    return encoder_from(stored_form(encoder))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", m) for m in ("RGB", "RGBA", "P")),
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("WEBP", "RGB"),
        *(("TIFF", m) for m in ("RGB", "RGBA", "P", "CMYK")),
    ],
)
@pytest.mark.parametrize("enlarged", [1, 9])
def test_any_format_mode_and_size_gives_the_picture(kind, mode, enlarged):
    file = as_file(np.kron(QUARTERS, np.ones((enlarged, enlarged, 1))), kind, mode)
    pixels, state, _ = decoded(Pictures("p", [16, 24, 3], levels={}), file)
    assert state == raw.WHOLE
    np.testing.assert_allclose(pixels[4::8, 6::12], QUARTERS[8::16, 12::24], atol=12)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright(kind, orientation):
    image, exif = Image.fromarray(QUARTERS.astype("u1")), Image.Exif()
    # Every orientation undoes itself, but for the two quarter turns.
    image.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)
    exif[274] = orientation
    file = as_file(np.asarray(ImageOps.exif_transpose(image)), kind, exif=exif)
    encoder = adapted(Pictures("p", [1, 1, 1]), [file])
    assert encoder.shape == [32, 48, 3]
    np.testing.assert_allclose(
        decoded(encoder, file)[0][8::16, 12::24], QUARTERS[8::16, 12::24], atol=12
    )


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    deep = as_file(Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], "u2")))
    assert decoded(Pictures("p", [1, 3, 1]), deep)[0].ravel().tolist() == [0, 128, 255]
    clear = as_file([[[9, 9, 9, 0], [9, 9, 9, 255]]])
    assert decoded(Pictures("p", [1, 2, 1]), clear)[0].ravel().tolist() == [255, 9]


def claiming(side):
    """A small PNG file whose header says that it is large."""
    file = as_file([[0]])
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("file", "fault"),
    [
        (b"", "no PNG, JPEG or WebP"),
        (as_file(QUARTERS, "GIF"), "no PNG, JPEG or WebP"),
        (as_file(QUARTERS, "JPEG")[:-40], "damaged"),
        (as_file(QUARTERS)[:70], "damaged"),
        (OVERSIZED, "over 32 MB"),
        *((claiming(side), "over 50 megapixels") for side in (8000, 10_000, 10**6)),
    ],
    ids=range(8),
)
def test_an_unreadable_picture_is_blank_and_says_why(file, fault):
    pixels, state, found = decoded(Pictures("p", [4, 4, 3]), file)
    assert state == raw.UNREADABLE and fault in found and not pixels.any()


def test_the_size_comes_from_the_option_the_network_or_the_pictures():
    sample = [as_file(np.zeros((300, 400))), as_file(np.zeros((600, 800))), b"junk"]
    for given, shape in (
        ({}, [168, 224, 1]),
        ({"own_network": True}, [72, 96, 1]),
        ({"declared": [None, 50, 3]}, [168, 50, 3]),
        ({"declared": [None, None, 3], "image_size": [10, 20]}, [10, 20, 3]),
    ):
        assert adapted(Pictures("p", [1, 1, 1]), sample, **given).shape == shape


TEXTS = ["The soup was good", "Суп был хорош", "汤很好喝", "كان الحساء جيدا", "<unk> <pad> 🍲"]


def test_text_of_any_script_has_ids_of_its_own_whatever_its_case_and_form():
    encoder = adapted(Tokens("t", [1]), [each.encode() for each in TEXTS], declared=[40], ids=200)
    rows = [decoded(encoder, each.encode())[0] for each in TEXTS]
    assert len({row.tobytes() for row in rows}) == len(TEXTS)
    assert all(1 not in row and row[-1] == 0 and 1 < row.max() < 200 for row in rows)
    assert (decoded(encoder, " \uff34HE  SOUP\nwas good".encode())[0] == rows[0]).all()
    assert 1 in decoded(encoder, "Ωμέγα".encode())[0]
    assert decoded(encoder, b"soup " * 50)[1] == raw.CUT
    assert decoded(encoder, b"")[1] == raw.WHOLE


def test_a_vocabulary_fits_an_embedding_with_fewer_ids_than_the_text_has_characters():
    text = "".join(map(chr, range(0x4E00, 0x5000))).encode()
    assert decoded(adapted(Tokens("t", [1]), [text], ids=50), text)[0].max() < 50


@pytest.mark.parametrize("kind", [Tokens, Terms])
def test_texts_with_the_character_that_sentencepiece_reserves_are_learnt_from(kind):
    sample = ["rated \u2585\u2585 excellent".encode(), b"plain"] * 3
    assert "▁excellent" in adapted(kind("t", [2]), sample).pieces
    with pytest.raises(MadgpuError, match="has no text"):
        adapted(kind("t", [2]), ["\u2581\u2585".encode()])


def test_terms_are_weighted_by_their_rarity():
    sample = [f"soup {word} {n}".encode() for n, word in enumerate(["hot"] * 8 + ["cold"] * 2)]
    encoder = adapted(Terms("t", [2]), sample)
    ids, weights = decoded(encoder, b"soup cold")[0].reshape(2, -1)
    soup, cold = (2 + encoder.pieces.index(f"▁{word}") for word in ("soup", "cold"))
    by_id = dict(zip(ids, weights))
    assert by_id[cold] / by_id[soup] == pytest.approx(1 + np.log(5), abs=1e-3)
    assert by_id[2 + len(encoder.pieces) + encoder.pairs.index([soup, cold])] == by_id[cold]
    assert np.linalg.norm(weights) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "given", "values", "state"),
    [
        ({}, "[1, 2]", [1, 2, 0], raw.WHOLE),
        ({}, "[]", [0, 0, 0], raw.WHOLE),
        ({}, "[1, 2, 3, 4]", [2, 3, 4], raw.CUT),
        ({}, "[1, null]", [0, 0, 0], raw.MISSING),
        ({}, "[[1, 2]]", [0, 0, 0], raw.UNREADABLE),
        ({"imputes": True, "mean": [3], "divisor": [2]}, "[1, null]", [-1, 0, 0], raw.WHOLE),
        ({"masked": True}, "[0, 2]", [1e-30, 2, 0], raw.WHOLE),
        ({"masked": True, "padding": -1}, "[0, 2]", [0, 2, -1], raw.WHOLE),
        ({"marks_steps": True}, "[0, 2]", [0, 2, 0, 1, 1, 0], raw.WHOLE),
    ],
)
def test_a_sequence_is_padded_cut_and_masked(settings, given, values, state):
    encoder = Sequences("s", [3, 1], **settings)
    found = decoded(encoder, encoder.field(decode(given)))
    np.testing.assert_equal((found[0].ravel(), found[1]), (np.float32(values), state))
