"""Sorts rows by their hashes, in a small part of the memory that `argsort` would take."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_PART_BITS = 4


def in_order(hashes: Hashes, among: NDArray[np.bool_] | None = None) -> Iterator[NDArray[np.intp]]:
    """Yields the indexes of the hashes, or of those in the mask, from the lowest hash up.

    They come in parts, and equal hashes are in one part. The caller may change the hashes of a part
    that it has been given.
    """
    parts = np.empty(len(hashes), np.uint8)
    np.right_shift(hashes, np.uint64(64 - _PART_BITS), out=parts, casting="unsafe")
    if among is not None:
        parts[~among] = 2**_PART_BITS
    for part in range(2**_PART_BITS):
        indexes = np.flatnonzero(parts == part)
        yield indexes[np.argsort(hashes[indexes])]
