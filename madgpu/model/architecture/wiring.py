"""Writes the JSON of the networks that madgpu makes itself."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.model.architecture import graph
from madgpu.model.architecture.network import check_architecture

Json = dict[str, Any]

# Each training step updates the whole embedding table, so a wider embedding would cost more than
# the rest of the network.
_EMBEDDING_UNITS = 8


@dataclass(frozen=True)
class Head:
    units: int
    activation: str
    # The initial bias of each unit. Without it, the biases start at 0.
    bias: list[float] | None = None

    @property
    def config(self) -> Json:
        start = {"bias_initializer": named("Constant", value=self.bias)} if self.bias else {}
        return {"activation": self.activation, **start}


@dataclass(frozen=True)
class Branch(abc.ABC):
    """The layers that read one column, whose values start at `position` in the network's input."""

    position: int

    @property
    @abc.abstractmethod
    def shape(self) -> list[int]:
        """The shape of the column's values."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many values the branch passes on to the rest of the network."""

    @property
    def products(self) -> int:
        """Roughly how many multiplications the branch takes for one row."""
        return 0

    @abc.abstractmethod
    def wire(self, wiring: Wiring, number: int, **embedding: Any) -> str: ...


@dataclass(frozen=True)
class Lookup(Branch):
    """Looks up a column's id in an embedding table that has `ids` rows."""

    ids: int

    @property
    def shape(self) -> list[int]:
        return [1]

    @property
    def width(self) -> int:
        return _EMBEDDING_UNITS

    def wire(self, wiring: Wiring, number: int, **embedding: Any) -> str:
        sizes = {"input_dim": self.ids, "output_dim": self.width}
        return wiring.chain(
            wiring.values(self.position, self.shape),
            layer("Embedding", f"embedding_{number}", **sizes, **embedding),
            layer("Flatten", f"embedded_{number}"),
        )


@dataclass(frozen=True)
class Trend(Branch):
    """One value that bypasses the hidden layers, and is added to output number `output`."""

    output: int

    @property
    def shape(self) -> list[int]:
        return [1]

    @property
    def width(self) -> int:
        return 0

    def wire(self, wiring: Wiring, number: int, **embedding: Any) -> str:
        return wiring.values(self.position, [1, 1])


def width_after(inputs: int, branches: Sequence[Branch]) -> int:
    return inputs + sum(each.width - math.prod(each.shape) for each in branches)


def named(class_name: str, **config: Any) -> Json:
    return {"class_name": class_name, "config": config}


def layer(class_name: str, name: str, **config: Any) -> Json:
    return {**named(class_name, name=name, **config), "name": name}


def tensor(name: str, call: int = 0, index: int = 0) -> Json:
    return named(graph.TENSOR, keras_history=[name, call, index])


class Wiring:
    """Builds a Functional model with one input.

    Its methods take and return layers' names, each of which stands for that layer's output.
    """

    def __init__(self, inputs: int, branches: Sequence[Branch] = ()) -> None:
        self._inputs, self._branches = inputs, branches
        # The input is flat, unless it consists of a single picture.
        alone = [each.shape for each in branches if math.prod(each.shape) == inputs]
        self._shape = alone[0] if alone else [inputs]
        self._layers = [layer("InputLayer", "features", shape=self._shape)]

    def add(self, new: Json, source: str | list[str], *more: Any) -> str:
        given = tensor(source) if isinstance(source, str) else list(map(tensor, source))
        self._layers.append({**new, "inbound_nodes": [{"args": [given, *more]}]})
        return str(new["name"])

    def chain(self, source: str, *layers: Json) -> str:
        for each in layers:
            source = self.add(each, source)
        return source

    def values(self, start: int, shape: list[int]) -> str:
        """Adds the layers that take the input's values from `start` on, in this shape."""
        if len(self._shape) > 1:
            return "features"
        flat = self._slice(start, start + math.prod(shape))
        return (
            self.add(layer("Reshape", f"{flat}_shaped", target_shape=shape), flat)
            if len(shape) > 1
            else flat
        )

    def _slice(self, start: int, stop: int) -> str:
        operation = {
            **layer("GetItem", f"features_{start}_to_{stop}"),
            "module": "keras.src.ops.numpy",
        }
        axes = [
            named("__slice__", start=a, stop=b, step=None) for a, b in ((None, None), (start, stop))
        ]
        return self.add(operation, "features", axes)

    def joined(self, **embedding: Any) -> str:
        """Adds the layers that give the input with each branch's column replaced by its output."""
        parts, start, numbers = [], 0, itertools.count(1)
        for each in self._branches:
            parts += [self._slice(start, each.position)] if start < each.position else []
            start = each.position + math.prod(each.shape)
            if each.width:
                parts.append(each.wire(self, next(numbers), **embedding))
        if start < self._inputs:
            parts.append(self._slice(start, self._inputs) if start else "features")
        return parts[0] if len(parts) == 1 else self.add(layer("Concatenate", "joined"), parts)

    def finish(self, name: str, outputs: Sequence[str]) -> Json:
        ends = {"input_layers": ["features", 0, 0], "output_layers": [[n, 0, 0] for n in outputs]}
        return check_architecture(named("Functional", name=name, layers=self._layers, **ends))
