"""The form in which an encoder says what its part of an ONNX graph computes.

Each operator costs time for each row, however few values it gets. So an encoder does not write
operators itself. It lists formulas, and each formula is then written once for all the columns that
use it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from madgpu.model.encoders.graph import Tensor, constant, joined


class Values(NamedTuple):
    """Values of a worker's row, as float64, with a column for each value."""

    # Missing values have been replaced by the encoder's `stand_ins`.
    filled: Tensor
    is_present: Tensor


class Formula(NamedTuple):
    """Computes some adjacent inputs of the network, before scaling."""

    # It is called with `Values` and the constants. Formulas with the same function share one call,
    # so the function must treat each column separately, or else belong to this formula alone.
    function: Callable[..., Tensor]
    # The positions of its values, among those of its encoder.
    sources: Sequence[int]
    # Each list has one number, or one for each source.
    constants: Sequence[Sequence[float]] = ()
    # The number of inputs that it computes, if that is not one for each source.
    results: int | None = None

    def moved(self, offset: int) -> Formula:
        return self._replace(sources=[offset + each for each in self.sources])


def unchanged(values: Values) -> Tensor:
    return values.filled


def equal_to(values: Values, code: Tensor) -> Tensor:
    return values.filled.equals(code).cast("double")


def _is_missing(values: Values) -> Tensor:
    return (~values.is_present).cast("double")


def flag_for(size: int) -> Formula:
    """Gives 1 if any of the encoder's values is missing."""
    if size == 1:
        return Formula(_is_missing, [0])
    return Formula(lambda values: _is_missing(values).reduce("ReduceMax"), range(size), results=1)


def repeated(values: Sequence[float], size: int) -> list[float]:
    """Returns one number for each element, given one for each or one for all."""
    return [*values] * size if len(values) == 1 else [*values]


def _taken(tensor: Tensor, positions: list[int], width: int) -> Tensor:
    return tensor if positions == list(range(width)) else tensor.take(positions)


def computed(formulas: Sequence[Formula], values: Values, width: int) -> Tensor:
    """Returns the formulas' results, in their order. `values` has `width` columns."""
    shared: dict[Callable[..., Tensor], list[tuple[Formula, int]]] = {}
    total = 0
    for formula in filter(lambda each: each.sources, formulas):
        shared.setdefault(formula.function, []).append((formula, total))
        total += formula.results or len(formula.sources)
    if not total:
        return values.filled.take([])
    results, places = [], []
    for function, members in shared.items():
        sources = [source for formula, _ in members for source in formula.sources]
        lists = ([repeated(own, len(f.sources)) for own in f.constants] for f, _ in members)
        constants = [constant([*itertools.chain(*own)], "double") for own in zip(*lists)]
        own_values = Values(*(_taken(each, sources, width) for each in values))
        results.append(function(own_values, *constants))
        places += [start + n for f, start in members for n in range(f.results or len(f.sources))]
    return _taken(joined(results), sorted(range(total), key=places.__getitem__), total)
