"""Stored models that give a fresh one the state of its frozen and adapted layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras

from madgpu.errors import MadgpuError
from madgpu.protocol import Header
from madgpu.worker.keras import building, private, state

Path = tuple[str, ...]


def _layers(layer: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for inner in private.inner_layers(layer):
        yield (*path, inner.name), inner
        yield from _layers(inner, (*path, inner.name))


def _unlearnable(layer: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for inner in private.inner_layers(layer):
        adapted = isinstance(inner, keras.layers.Normalization)
        if isinstance(inner, keras.Model) or (inner.trainable and not adapted):
            yield from _unlearnable(inner, (*path, inner.name))
        elif inner.weights:
            yield (*path, inner.name), inner


class Donors:
    def __init__(self) -> None:
        self._models: list[tuple[Header, Any]] = []

    def add(
        self, architecture: Header, shapes: list[list[int | None]], data: bytearray | memoryview
    ) -> None:
        model = building.build_model(architecture, shapes)
        state.write(model.weights, data)
        self._models.append((architecture, model))

    def give(self, model: Any, architecture: Header) -> bool:
        """Layers are matched by name. Says whether any took its weights."""
        # Among several, one of the very same architecture comes first.
        donors = [donor for own, donor in self._models if own == architecture]
        donors = donors[:1] or [donor for _, donor in self._models]
        offered = [pair for donor in donors for pair in _layers(donor)]
        wanting = list(_unlearnable(model)) if donors else []
        for path, layer in wanting:
            shapes = [weight.shape for weight in layer.weights]
            found = [each for own, each in offered if own == path]
            found = found or [each for own, each in offered if own[-1] == path[-1]]
            if [[weight.shape for weight in each.weights] for each in found] != [shapes]:
                raise MadgpuError(
                    f'layer "{"/".join(path)}" is frozen or adapted, but frozen_weights does not '
                    "have exactly one layer of that name and size; name the layers alike in both"
                )
            for own, given in zip(layer.weights, found[0].weights):
                own.assign(given.value)
        return bool(wanting)
