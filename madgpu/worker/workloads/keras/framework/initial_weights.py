"""Copies stored weights into a new model: into its frozen and adapted layers, or into all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from madgpu.common.errors import WRONG_OBJECT, MadgpuError
from madgpu.common.sql_names import some_of
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.framework import building, private, state
from madgpu.worker.workloads.keras.messages.training import SetInitialWeights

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
    """Copies the weights of the offered layer with the same name.

    Returns False unless there is exactly one such layer, and its weights have the same shapes.
    """
    found = [each for own, each in offered if own == path]
    found = found or [each for own, each in offered if own[-1] == path[-1]]
    if [[w.shape for w in each.weights] for each in found] != [[w.shape for w in layer.weights]]:
        return False
    for own, given in zip(layer.weights, found[0].weights):
        own.assign(given.value)
    return True


def _take_rows(layer: Any, smaller: Any, origins: list[int]) -> None:
    """Copies weights into a layer that has grown.

    Its new rows start at 0, so it computes what it did before.
    """
    (grown, *others), (stored, *given) = layer.weights, smaller.weights
    rows, values = np.array(origins), np.array(stored.numpy())
    # A new gate keeps its initial, open value, or the new weights behind it would never learn.
    new = np.array(grown.numpy()) if layer.name == "gates" else np.zeros(grown.shape, values.dtype)
    new[rows >= 0] = values[rows[rows >= 0]]
    grown.assign(new)
    for own, value in zip(others, given):
        own.assign(value.value)


def _unmatched(path: Path, option: str) -> MadgpuError:
    return MadgpuError(
        f'layer "{"/".join(path)}" is frozen or adapted, but {option} does not have exactly one '
        "layer of that name and size; name the layers alike in both"
    )


class SourceModels:
    def __init__(self) -> None:
        self._models: list[tuple[Header, Any]] = []
        self._gives_all = False
        self._withheld: Sequence[str] = ()
        self._origins: dict[str, list[int]] = {}
        # See `Built`.
        self.fresh: list[str] = []

    def add(self, request: SetInitialWeights, data: bytearray | memoryview) -> None:
        model = building.build_model(request.architecture, request.shapes)
        if len(data) != state.size_of(model.weights):
            raise MadgpuError(
                "the weights of the model in initial_weights or frozen_weights do not fit its "
                "architecture; restore that model's table, or train it again",
                WRONG_OBJECT,
            )
        state.write(model.weights, data)
        if request.gives_all:
            self._models.clear()
        self._models.append((request.architecture, model))
        self._origins = request.origins
        self._gives_all, self._withheld = request.gives_all, request.fresh

    def _give_all(self, model: Any) -> None:
        offered = [pair for pair in _plain(self._models[0][1]) if pair[0][-1] not in self._withheld]
        layers = list(_plain(model))
        left = []
        for path, layer in layers:
            if path[-1] in self._origins:
                _take_rows(layer, dict(offered)[path], self._origins[path[-1]])
            elif not _take(path, layer, offered):
                left.append((path, layer))
        # A stored model without weights supplies only its architecture, which is not an error.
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
        """Copies the stored weights into the model. Returns whether any layer took some."""
        if self._gives_all:
            self._give_all(model)
            return True
        # If a stored model has exactly the same architecture, only that one is used.
        source_models = [source for own, source in self._models if own == architecture]
        source_models = source_models[:1] or [source for _, source in self._models]
        offered = [pair for source in source_models for pair in _layers(source)]
        wanting = list(_unlearnable(model)) if source_models else []
        for path, layer in wanting:
            if not _take(path, layer, offered):
                raise _unmatched(path, "frozen_weights")
        return bool(wanting)
