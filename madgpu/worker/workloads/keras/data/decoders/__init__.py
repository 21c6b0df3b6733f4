"""Decodes pictures, texts and sequences into a row's slots. See `model/encoders/raw.py`."""

from __future__ import annotations

import itertools
import json
import pkgutil
from typing import Any

from madgpu.model.encoders.raw import Raw, decoded_among
from madgpu.model.encoding import encoder_from, stored_form
from madgpu.worker.workloads.keras.data.decoders.base import Decoder
from madgpu.worker.workloads.keras.messages.datasets import Adapt


def decoder_class(encoder: Raw) -> type[Decoder[Any]]:
    """Imports the decoder on demand, because most models need none and a scorer should be small."""
    found: type[Decoder[Any]] = pkgutil.resolve_name(f"{__name__}.{encoder.decoder}")
    return found


def adapted(request: Adapt, data: bytearray | memoryview) -> bytes:
    (encoder,) = decoded_among([encoder_from(request.encoder)])
    bounds = itertools.pairwise(itertools.accumulate(request.lengths, initial=0))
    decoder, sample = decoder_class(encoder), [bytes(data[a:b]) for a, b in bounds]
    decoder.adapt(encoder, sample, request)
    warning = decoder.warning(encoder, sample)
    return json.dumps({**stored_form(encoder), "warning": warning}).encode()
