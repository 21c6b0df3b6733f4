"""Stored models that give a fresh one the state of its frozen and adapted layers, or of all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from madgpu.errors import WRONG_OBJECT, MadgpuError
from madgpu.model.names import some_of
from madgpu.protocol import Header, requests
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


def _plain(model: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for inner in model.layers:
        if isinstance(inner, keras.Model):
            yield from _plain(inner, (*path, inner.name))
        elif inner.weights:
            yield (*path, inner.name), inner


def _take(path: Path, layer: Any, offered: Sequence[tuple[Path, Any]]) -> bool:
    """Layers are matched by name. Says whether there was exactly one, and of that size."""
    found = [each for own, each in offered if own == path]
    found = found or [each for own, each in offered if own[-1] == path[-1]]
    if [[w.shape for w in each.weights] for each in found] != [[w.shape for w in layer.weights]]:
        return False
    for own, given in zip(layer.weights, found[0].weights):
        own.assign(given.value)
    return True


def _unmatched(path: Path, option: str) -> MadgpuError:
    return MadgpuError(
        f'layer "{"/".join(path)}" is frozen or adapted, but {option} does not have exactly one '
        "layer of that name and size; name the layers alike in both"
    )


class Donors:
    def __init__(self) -> None:
        self._models: list[tuple[Header, Any]] = []
        self._gives_all = False
        self._withheld: Sequence[str] = ()
        # See `replies.Built`.
        self.fresh: list[str] = []

    def add(self, request: requests.Donate, data: bytearray | memoryview) -> None:
        model = building.build_model(request.architecture, request.shapes)
        if len(data) != state.size_of(model.weights):
            raise MadgpuError(
                "the weights of the model in initial_weights or frozen_weights do not fit its "
                "architecture; restore that model's table, or train it again",
                WRONG_OBJECT,
            )
        state.write(model.weights, data)
        self._models.append((request.architecture, model))
        self._gives_all, self._withheld = request.gives_all, request.fresh

    def _give_all(self, model: Any) -> None:
        offered = [pair for pair in _plain(self._models[0][1]) if pair[0][-1] not in self._withheld]
        layers = list(_plain(model))
        left = [(path, layer) for path, layer in layers if not _take(path, layer, offered)]
        # A model without weights gives only its network.
        if len(left) == len(layers) and self._models[0][1].weights:
            names = [path[-1] for path, _ in offered]
            raise MadgpuError(
                "no layer has the name and size of one in initial_weights, which has "
                f"{some_of(names) or 'only a last layer'}; name the layers alike in both"
            )
        for path, layer in left:
            if not layer.trainable or isinstance(layer, keras.layers.Normalization):
                raise _unmatched(path, "initial_weights")
        self.fresh = ["/".join(path) for path, _ in left]

    def give(self, model: Any, architecture: Header) -> bool:
        """Says whether any layer took its weights."""
        if self._gives_all:
            self._give_all(model)
            return True
        # Among several, one of the very same architecture comes first.
        donors = [donor for own, donor in self._models if own == architecture]
        donors = donors[:1] or [donor for _, donor in self._models]
        offered = [pair for donor in donors for pair in _layers(donor)]
        wanting = list(_unlearnable(model)) if donors else []
        for path, layer in wanting:
            if not _take(path, layer, offered):
                raise _unmatched(path, "frozen_weights")
        return bool(wanting)
