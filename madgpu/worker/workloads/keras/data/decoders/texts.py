"""Tokenizes texts with SentencePiece, which needs no spaces and so works for any script."""

from __future__ import annotations

import io
import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2 as model_proto

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.model.encoders import raw
from madgpu.model.encoders.texts import FIRST_ID, Terms, Tokens
from madgpu.worker.workloads.keras.data.decoders.base import Decoder
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.messages.datasets import Adapt

_PIECES, _PAIRS = 8_000, 32_000
_FEWEST_IDS = 8
# These are in capitals, so they cannot occur in a text once its case is folded.
_PAD, _UNKNOWN = "<PAD>", "<UNKNOWN>"
# SentencePiece learns no piece from these characters, and would skip every text that has the last
# of them. They are replaced with spaces.
_RESERVED = dict.fromkeys([0, 0x2581, 0x2585], " ")
_MOST_TOKENS = 512
# A row is made long enough to hold this share of the texts without cutting them.
_WHOLE = 0.99


def _plain(field: bytes) -> str:
    text = unicodedata.normalize("NFKC", field.decode(errors="replace")).casefold()
    return " ".join(text.split())


def _learn_pieces(texts: Sequence[str], ids: int) -> list[str]:
    # Each character needs an id, so a small vocabulary drops the rare ones.
    characters = Counter("".join(texts).replace(" ", ""))
    rare = {ord(each): " " for each, _ in characters.most_common()[(ids - FIRST_ID) // 2 :]}
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text.translate(rare) for text in texts),
        model_writer=file,
        model_type="bpe",
        vocab_size=ids,
        hard_vocab_limit=False,
        character_coverage=1,
        normalization_rule_name="identity",
        max_sentence_length=2**24,
        pad_id=0,
        unk_id=1,
        pad_piece=_PAD,
        unk_piece=_UNKNOWN,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return [each.piece for each in model_proto.ModelProto.FromString(file.getvalue()).pieces][
        FIRST_ID:
    ]


def _tokenizer(pieces: Sequence[str]) -> Any:
    """Builds a tokenizer from the pieces alone, so a model stores no file that needs parsing."""
    proto, kinds = model_proto.ModelProto(), model_proto.ModelProto.SentencePiece
    proto.trainer_spec.model_type = model_proto.TrainerSpec.BPE
    proto.normalizer_spec.name = "identity"
    proto.pieces.add(piece=_PAD, type=kinds.CONTROL)
    proto.pieces.add(piece=_UNKNOWN, type=kinds.UNKNOWN)
    for rank, piece in enumerate(pieces):
        proto.pieces.add(piece=piece, score=-rank)
    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())


def _tokenized(encoder: Tokens, sample: Sequence[bytes], ids: int | None) -> list[list[int]]:
    """Learns the encoder's pieces from the sample, and returns the sample's texts as tokens."""
    texts = [text for text in map(_plain, sample) if text]
    learnable = [text.translate(_RESERVED) for text in texts]
    if not any(map(str.strip, learnable)):
        raise MadgpuError(f'column "{encoder.column_name}" has no text; leave it out', BAD_DATA)
    if ids is not None and ids < _FEWEST_IDS:
        raise MadgpuError(
            f'the Embedding for column "{encoder.column_name}" has {ids} ids, too few for text; '
            "give it an input_dim of some thousands"
        )
    encoder.pieces = _learn_pieces(learnable, ids or _PIECES)
    return list(map(_tokenizer(encoder.pieces).encode, texts))


def _room_for(lengths: Sequence[int]) -> int:
    return min(_MOST_TOKENS, max(1, math.ceil(np.quantile(lengths, _WHOLE))))


class TokenDecoder(Decoder[Tokens]):
    def __init__(self, encoder: Tokens) -> None:
        super().__init__(encoder)
        self._tokenizer = _tokenizer(encoder.pieces)

    @classmethod
    def adapt(cls, encoder: Tokens, sample: Sequence[bytes], request: Adapt) -> None:
        texts = _tokenized(encoder, sample, request.ids)
        declared = request.declared[0] if request.declared else None
        encoder.shape = [declared or _room_for(list(map(len, texts)))]

    def _decode(self, field: bytes, slots: Rows) -> float:
        tokens = self._tokenizer.encode(_plain(field))
        slots[: len(tokens)] = tokens[: len(slots)]
        return raw.CUT if len(tokens) > len(slots) else raw.WHOLE


class TermDecoder(Decoder[Terms]):
    def __init__(self, encoder: Terms) -> None:
        super().__init__(encoder)
        self._tokenizer = _tokenizer(encoder.pieces)
        self._pairs = _pair_ids(encoder)
        self._rarities = np.array(encoder.rarities)

    @classmethod
    def adapt(cls, encoder: Terms, sample: Sequence[bytes], request: Adapt) -> None:
        texts = _tokenized(encoder, sample, None)
        pairs = Counter(pair for text in texts for pair in sorted(set(itertools.pairwise(text))))
        encoder.pairs = [list(pair) for pair, count in pairs.most_common(_PAIRS) if count > 1]
        pair_ids = _pair_ids(encoder)
        terms = [_terms(text, pair_ids) for text in texts]
        having = Counter(term for own in terms for term in own)
        # A term that occurs in only one text gets no weight, since it could only memorize it.
        encoder.rarities = [
            round(1 + math.log(len(texts) / having[term]), 3) if having[term] > 1 else 0.0
            for term in range(encoder.ids)
        ]
        encoder.shape = [2 * _room_for(list(map(len, terms)))]

    def _decode(self, field: bytes, slots: Rows) -> float:
        counts = _terms(self._tokenizer.encode(_plain(field)), self._pairs)
        ids = np.fromiter(counts, np.intp, len(counts))
        weights = (1 + np.log(list(counts.values()))) * self._rarities[ids]
        room = len(slots) // 2
        kept = np.argsort(-weights, kind="stable")[:room]
        slots[: len(kept)] = ids[kept]
        slots[room : room + len(kept)] = weights[kept] / (np.linalg.norm(weights[kept]) or 1)
        return raw.WHOLE


def _pair_ids(encoder: Terms) -> dict[tuple[int, ...], int]:
    first = FIRST_ID + len(encoder.pieces)
    return {tuple(pair): number for number, pair in enumerate(encoder.pairs, first)}


def _terms(tokens: list[int], pair_ids: dict[tuple[int, ...], int]) -> Counter[int]:
    return Counter([*tokens, *filter(None, map(pair_ids.get, itertools.pairwise(tokens)))])
