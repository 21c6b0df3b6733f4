"""Overlaps making an item with using the one before it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Iterable[Item]) -> Iterator[Item]:
    """Makes the next item in another thread while the caller uses this one."""
    remaining = ((item,) for item in items)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, remaining, None)
        while boxed := upcoming.result():
            upcoming = thread.submit(next, remaining, None)
            yield boxed[0]
