"""How autofit's model makes room, in a warm start, for new categories and for a later period.

Every input keeps its weights, wherever it moves to, and a new input starts without any effect.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from madgpu.model.architecture.ensemble import Ensemble
from madgpu.model.architecture.frozen import frozen_layers
from madgpu.model.assembly.assembler import branches_for
from madgpu.model.description import Json, Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoding import Encoding


def _network(model: Model, encoding: Encoding, rows: int) -> Json | None:
    if not (found := Ensemble.from_architecture(model.architecture, rows)):
        return None
    ensemble, heads = found
    return ensemble.architecture(encoding.input_size, heads, branches_for(encoding))


def can_grow(model: Model) -> bool:
    """Whether the network is exactly what autofit makes, and has no frozen layers."""

    def names(architecture: Json) -> list[str]:
        return [each["name"] for each in architecture["config"]["layers"]]

    if model.fixed.get("scale") != "robust" or frozen_layers(model.architecture):
        return False
    again = _network(model, model.encoding, 1)
    return again is not None and names(again) == names(model.architecture)


def _meanings(feature: Encoder) -> list[Hashable]:
    """Names each of the feature's inputs. A name stays the same as the feature grows."""
    named = feature.input_meanings()
    named += [("other", n) for n in range(feature.encoded_size - len(named))]
    return [(feature.name, each) for each in named]


def _gates(encoding: Encoding) -> list[Hashable]:
    """Returns a name for each value that reaches the layer of gates.

    Those values are the branches' outputs, joined with the inputs that have no branch.
    """
    meanings = [each for feature in encoding.features for each in _meanings(feature)]
    for branch in reversed(branches_for(encoding)):
        start = branch.position
        outputs = [(meanings[start], n) for n in range(branch.width)]
        meanings[start : start + math.prod(branch.shape)] = outputs
    return meanings


def _origins(before: Sequence[Hashable], after: Sequence[Hashable]) -> list[int]:
    places = {meaning: place for place, meaning in enumerate(before)}
    return [places.get(meaning, -1) for meaning in after]


@dataclass(frozen=True)
class Growth:
    architecture: Json
    # For each layer that has grown: which stored row each row of its weights comes from, or -1 for
    # a new row. The worker gets this in `SetInitialWeights`.
    origins: dict[str, list[int]]

    @classmethod
    def of(cls, model: Model, encoding: Encoding, rows: int) -> Growth | None:
        """Plans the growth of the stored model to this encoding.

        Returns None if the model already has the same inputs.
        """
        if branches_for(encoding) == branches_for(model.encoding) and (
            encoding.input_size == model.encoding.input_size
        ):
            return None
        gates = _origins(_gates(model.encoding), _gates(encoding))
        origins = {"gates": gates, "hidden_1": gates}
        number = 0
        for before, after in zip(model.encoding.features, encoding.features):
            number += any(each.width for each in branches_for(replace(encoding, features=[after])))
            if rows_now := after.embedding_rows():
                origins[f"embedding_{number}"] = _origins(before.embedding_rows(), rows_now)
        architecture = _network(model, encoding, rows)
        assert architecture
        return cls(architecture, origins)
