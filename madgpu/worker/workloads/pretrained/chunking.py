"""Splits a long text into chunks that the model reads whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError

if TYPE_CHECKING:
    from madgpu.worker.workloads.pretrained.networks import Network


class Chunker:
    def __init__(
        self, network: Network, prefix: str, tokens: int | None = None, overlap: int | None = None
    ) -> None:
        self._network, self._prefix = network, prefix
        if not network.tokenizer.is_fast:
            raise MadgpuError(
                'this model\'s tokenizer does not say where its tokens are; leave "chunks" out',
                NOT_SUPPORTED,
            )
        if tokens is not None and tokens > network.most_tokens:
            raise MadgpuError(
                f'"tokens" is {tokens}, but the model reads at most {network.most_tokens}; lower '
                "it, or leave it out"
            )
        # The prompt and the special tokens take some of the room.
        self._overhead = self._length("")
        room = network.most_tokens - self._overhead
        self._tokens = min(tokens or room, room)
        self._overlap = self._tokens // 8 if overlap is None else overlap
        if self._overlap >= self._tokens:
            raise MadgpuError(
                f'"overlap" is {self._overlap}, but a chunk has room for {self._tokens} tokens; '
                "lower it"
            )

    def _length(self, text: str) -> int:
        return self._network.lengths([[text]], self._prefix)[0]

    def _fits(self, text: str) -> bool:
        return self._length(text) <= self._tokens + self._overhead

    def split(self, text: str) -> list[str]:
        """Each chunk is a part of the text as it was written. A short text is its own chunk."""
        return [text] if self._fits(text) else list(self._chunks(text)) or [text]

    def _chunks(self, text: str) -> Iterator[str]:
        encoded = self._network.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        words = encoded.word_ids()
        places = [0, *(start for start, _ in encoded["offset_mapping"][1:]), len(text)]

        def between_words(low: int, high: int) -> int:
            """The last token above `low` and up to `high` that starts a word, or else `high`."""
            starts = (
                n for n in range(high, low, -1) if n == len(words) or words[n] != words[n - 1]
            )
            return next(starts, high)

        start = end = 0
        while end < len(words):
            least, end = max(start, end) + 1, min(start + self._tokens, len(words))
            end = between_words(max(least, (start + end) // 2) - 1, end)
            # A piece of a text can have more tokens by itself than it had within the text.
            while (
                not self._fits(chunk := text[places[start] : places[end]].strip()) and end > least
            ):
                end -= 1
            if chunk:
                yield chunk
            following = max(start + 1, end - self._overlap)
            start = between_words(max(start, following - self._overlap // 2 - 1), following)
