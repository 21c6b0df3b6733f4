"""Writes the JSON of the networks that madgpu makes itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.model.architecture import graph
from madgpu.model.architecture.network import check_architecture

Json = dict[str, Any]

# Each step updates the whole table, so a wider one would cost more than the rest of the network.
_EMBEDDING_UNITS = 8


@dataclass(frozen=True)
class Head:
    units: int
    activation: str
    # Where each unit's bias starts, if not at 0.
    bias: list[float] | None = None

    @property
    def config(self) -> Json:
        start = {"bias_initializer": named("Constant", value=self.bias)} if self.bias else {}
        return {"activation": self.activation, **start}


@dataclass(frozen=True)
class Lookup:
    """A position in the input that holds an id, and how many ids there are."""

    position: int
    ids: int


def named(class_name: str, **config: Any) -> Json:
    return {"class_name": class_name, "config": config}


def layer(class_name: str, name: str, **config: Any) -> Json:
    return {**named(class_name, name=name, **config), "name": name}


def _tensor(name: str) -> Json:
    return named(graph.TENSOR, keras_history=[name, 0, 0])


class Wiring:
    """A Functional model with one flat input. A layer's name stands for its output."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._layers = [layer("InputLayer", "features", shape=[inputs])]

    def add(self, new: Json, source: str | list[str], *more: Any) -> str:
        given = _tensor(source) if isinstance(source, str) else list(map(_tensor, source))
        self._layers.append({**new, "inbound_nodes": [{"args": [given, *more]}]})
        return str(new["name"])

    def _slice(self, start: int, stop: int) -> str:
        operation = {
            **layer("GetItem", f"features_{start}_to_{stop}"),
            "module": "keras.src.ops.numpy",
        }
        axes = [
            named("__slice__", start=a, stop=b, step=None) for a, b in ((None, None), (start, stop))
        ]
        return self.add(operation, "features", axes)

    def embedded(self, lookups: Sequence[Lookup], **config: Any) -> tuple[str, int]:
        """The input with each id replaced by its embedding, and the width of that."""
        parts, start = [], 0
        for number, each in enumerate(lookups, 1):
            parts += [self._slice(start, each.position)] if start < each.position else []
            start = each.position + 1
            table = layer(
                "Embedding",
                f"embedding_{number}",
                input_dim=each.ids,
                output_dim=_EMBEDDING_UNITS,
                **config,
            )
            found = self.add(table, self._slice(each.position, start))
            parts.append(self.add(layer("Flatten", f"embedded_{number}"), found))
        if start < self._inputs:
            parts.append(self._slice(start, self._inputs) if start else "features")
        width = self._inputs + len(lookups) * (_EMBEDDING_UNITS - 1)
        joined = parts[0] if len(parts) == 1 else self.add(layer("Concatenate", "joined"), parts)
        return joined, width

    def finish(self, name: str, outputs: Sequence[str]) -> Json:
        ends = {"input_layers": ["features", 0, 0], "output_layers": [[n, 0, 0] for n in outputs]}
        return check_architecture(named("Functional", name=name, layers=self._layers, **ends))
