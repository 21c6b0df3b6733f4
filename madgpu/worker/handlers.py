"""How a worker and its workload say which method answers a request, and in which thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from madgpu.protocol.typed import Reply, Request

Asked = TypeVar("Asked", bound=Request[Reply])


class Handler(NamedTuple):
    kind: type
    answer: Callable[[Any], Reply]
    in_turn: bool


def at_once(kind: type[Asked], answer: Callable[[Asked], Reply]) -> Handler:
    """The request is answered in a thread of its own, even while the device is being opened."""
    return Handler(kind, answer, in_turn=False)


def in_turn(kind: type[Asked], answer: Callable[[Asked], Reply]) -> Handler:
    """The request waits for the main thread, which first opens the device."""
    return Handler(kind, answer, in_turn=True)
