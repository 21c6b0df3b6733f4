"""autofit's network: several perceptrons side by side, behind one gate for each input.

A penalty closes the gates of the inputs that do not help, which is what lets trees ignore noise.
The members' mean is the answer, but each member is trained on its own error: see `Losses`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.model.architecture.heads import ENSEMBLE_MEAN
from madgpu.model.architecture.wiring import Branch, Head, Json, Wiring, layer, named, width_after

DEPTH, WIDTH = 3, 128
_DROPOUT = 0.1
# A gate's weight is this much smaller than its effect, so it learns this much faster.
_GATE_SPEED = 10
# Noise in a gate's gradient falls with the square root of the rows, and so does this penalty.
_GATE_PENALTY = 0.04
# Like a prior on each id's effect, this one falls with the rows.
_EMBEDDING_PENALTY = 1.0
_GAIN = 1.4


def _uniform(fan_in: int, gain: float = _GAIN) -> Json:
    bound = gain / math.sqrt(fan_in)
    return named("RandomUniform", minval=-bound, maxval=bound)


@dataclass(frozen=True)
class Ensemble:
    members: int
    rows: int
    # The values that a row has before encoding. A column's inputs together vary about like one.
    columns: int
    # A quantity tells more in each row than a class, and needs half the dropout and the penalty.
    regression: bool

    def _each_member(self, name: str, units: int, **config: object) -> Json:
        shape = {"output_shape": [self.members, units], "bias_axes": "bd"}
        return layer("EinsumDense", name, equation="abc,bcd->abd", **shape, **config)

    def architecture(
        self, inputs: int, outputs: Sequence[Head], branches: Sequence[Branch]
    ) -> Json:
        wiring, strength = Wiring(inputs, branches), 0.5 if self.regression else 1
        shrink = named("L2", l2=_EMBEDDING_PENALTY / self.rows)
        last, width = wiring.joined(embeddings_regularizer=shrink), width_after(inputs, branches)
        gates = layer(
            "EinsumDense",
            "gates",
            equation="ab,b->ab",
            output_shape=[width],
            kernel_initializer=named("Constant", value=1 / _GATE_SPEED),
            kernel_regularizer=named(
                "L1", l1=strength * _GATE_SPEED * _GATE_PENALTY / math.sqrt(self.rows)
            ),
        )
        first = {"activation": "relu", "kernel_initializer": _uniform(self.columns)}
        trunk = [
            gates,
            layer("Rescaling", "gated", scale=_GATE_SPEED),
            layer("Dense", "hidden_1", units=self.members * WIDTH, **first),
            layer("Reshape", "members", target_shape=[self.members, WIDTH]),
        ]
        for number in range(1, DEPTH + 1):
            if number > 1:
                hidden = {"activation": "relu", "kernel_initializer": _uniform(WIDTH)}
                trunk.append(self._each_member(f"hidden_{number}", WIDTH, **hidden))
            # One mask for all members: drawing random numbers is a large part of a small step.
            trunk.append(
                layer(
                    "Dropout",
                    f"dropout_{number}",
                    rate=strength * _DROPOUT,
                    noise_shape=[None, 1, WIDTH],
                )
            )
        last, means = wiring.chain(last, *trunk), []
        for number, head in enumerate(outputs, 1):
            own = self._each_member(
                f"answers_{number}",
                head.units,
                kernel_initializer=_uniform(WIDTH, 1),
                **head.config,
            )
            mean = layer("GlobalAveragePooling1D", f"{ENSEMBLE_MEAN}_{number}")
            means.append(wiring.add(mean, wiring.add(own, last)))
        return wiring.finish("ensemble", means)
