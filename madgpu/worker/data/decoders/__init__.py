"""From the bytes of a picture, a text or a sequence to a row's words: see `encoders/raw.py`."""

from __future__ import annotations

import itertools
import json
from typing import Any

from madgpu.model.encoders.encoding import encoder_from, stored_form
from madgpu.model.encoders.raw import Raw
from madgpu.protocol import requests
from madgpu.worker.data.decoders.base import Decoder


def decoder_class(encoder: Raw) -> type[Decoder[Any]]:
    """Most models have no use for these libraries, and a scorer should stay small."""
    if encoder.choice == "image":
        from madgpu.worker.data.decoders.pictures import PictureDecoder

        return PictureDecoder
    if encoder.choice == "text":
        from madgpu.worker.data.decoders.texts import TermDecoder, TokenDecoder

        return TermDecoder if encoder.kind == "terms" else TokenDecoder
    from madgpu.worker.data.decoders.sequences import SequenceDecoder

    return SequenceDecoder


def adapted(request: requests.Adapt, data: bytearray | memoryview) -> bytes:
    encoder = encoder_from(request.encoder)
    assert isinstance(encoder, Raw)
    bounds = itertools.pairwise(itertools.accumulate(request.lengths, initial=0))
    decoder_class(encoder).adapt(encoder, [bytes(data[a:b]) for a, b in bounds], request)
    return json.dumps(stored_form(encoder)).encode()
