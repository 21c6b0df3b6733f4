"""Runs a network over rows, in batches of similar length that fit the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from madgpu.worker import failures

if TYPE_CHECKING:
    from madgpu.worker.workloads.pretrained.networks import Item, Network, Numbers

# The tokens in a batch. On the CPU a larger batch no longer fits the processor's cache.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
# Half precision is used if a sample's vectors are this close to those of full precision. That
# leaves a tenfold margin for the other rows, whose cosine should be at least 0.9999.
_SAMPLE_ROWS = 32
_LARGEST_RELATIVE_ERROR = (2 * 1e-5) ** 0.5


class Batcher:
    def __init__(self, network: Network, prefix: str = "") -> None:
        self._network, self._prefix = network, prefix
        self._batch_tokens = _BATCH_TOKENS[network.device]
        # This is None until a sample has decided it. Probabilities would change too much.
        self.half: bool | None = (
            None if network.device == "cuda" and network.model.embeds else False
        )
        self.cut = 0
        # Why the latest row that got no answer did not get one.
        self.failure: str | None = None

    def answers(self, items: Sequence[Item]) -> Numbers:
        """Returns each row's numbers. They are NaN for a row that the network cannot take."""
        network = self._network
        lengths = np.array(network.lengths(items, self._prefix), int)
        if network.most_tokens:
            self.cut += int((lengths > network.most_tokens).sum())
            lengths = lengths.clip(1, network.most_tokens)
        order = np.argsort(-lengths, kind="stable").tolist()
        if self.half is None and order:
            sample = order[:: -(-len(order) // _SAMPLE_ROWS)]
            self.half = self._agrees_in_half([items[n] for n in sample], lengths[sample[0]])
        found, start = np.empty((len(items), network.size), np.float32), 0
        while start < len(order):
            longest = lengths[order[start]]
            batch = order[start : start + max(1, self._batch_tokens // longest)]
            found[batch] = self._run([items[n] for n in batch], longest, bool(self.half))
            start += len(batch)
        return found

    def _agrees_in_half(self, items: Sequence[Item], longest: int) -> bool | None:
        full, half = (self._run(items, longest, half) for half in (False, True))
        if self.half is False:
            return False
        known = np.isfinite(full).all(axis=1)
        errors = np.linalg.norm(half - full, axis=1)[known]
        allowed = _LARGEST_RELATIVE_ERROR * np.linalg.norm(full, axis=1)[known]
        return bool((errors <= allowed).all()) if known.any() else None

    def _run(self, items: Sequence[Item], longest: int, half: bool) -> Numbers:
        try:
            found = self._network.forward(items, self._prefix, half)
        except Exception as error:
            if failures.is_out_of_memory(error) and len(items) > 1:
                self._batch_tokens = min(self._batch_tokens, len(items) // 2 * longest)
            elif not isinstance(error, (ValueError, IndexError)):
                raise
            elif len(items) == 1:
                self.failure = failures.summary(error)[:200]
                return np.full((1, self._network.size), np.nan, np.float32)
        else:
            if np.isfinite(found).all():
                return found
            if half:
                # Half precision overflows at 65,504.
                self.half = False
                return self._run(items, longest, False)
            self.failure = "one for which the model's output is not finite"
            return found
        # The halves run outside the handler, whose exception keeps the failed batch's memory.
        middle = len(items) // 2
        halves = items[:middle], items[middle:]
        return np.concatenate([self._run(each, longest, half) for each in halves])
