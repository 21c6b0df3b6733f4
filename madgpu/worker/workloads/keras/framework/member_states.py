"""Moves some members of an ensemble between its state and that of a network of those alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from madgpu.worker.workloads.keras.framework import state
from madgpu.worker.workloads.keras.framework.network import Network
from madgpu.worker.workloads.keras.messages.training import Members


def _places(whole: Network, part: Network, members: Members) -> Iterator[Any]:
    """Yields for each variable the index of the members' values, or None if all share it."""
    first, end, _ = members

    def along(own: int, size: int) -> slice:
        each = own // (end - first)
        return slice(None) if own == size else slice(each * first, each * end)

    for large, small in zip(whole.variables, part.variables):
        yield None if small.shape == large.shape else tuple(map(along, small.shape, large.shape))


def take(whole: Network, part: Network, members: Members) -> None:
    data = bytearray()
    for variable, place in zip(whole.variables, _places(whole, part, members)):
        values = np.asarray(variable.numpy(), state.dtype_of(variable))
        data += (values if place is None else values[place]).tobytes()
    part.load(data)


def put_out(whole: Network, part: Network, members: Members, into: memoryview) -> None:
    """Fills an empty buffer so that the plain mean of all workers' buffers is the whole state.

    The members' values are multiplied by the number of workers, and other members' stay 0.
    """
    places = _places(whole, part, members)
    for (_, view), variable, place in zip(
        state.views(whole.variables, into), part.variables, places
    ):
        if place is None:
            view[...] = variable.numpy()
        else:
            view[place] = variable.numpy() * members[2]
