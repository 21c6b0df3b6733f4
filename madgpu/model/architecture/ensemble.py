"""autofit's network: several perceptrons side by side, behind one gate for each input.

A gate is a learned factor. A penalty closes the gates of the inputs that do not help, so that the
network ignores noise as decision trees do. The answer is the mean of the members' answers, but each
member is trained on its own error. See `Losses` in the Keras workload's `framework/objective.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.model.architecture.heads import ENSEMBLE_MEAN, TREND
from madgpu.model.architecture.wiring import (
    Branch,
    Head,
    Json,
    Trend,
    Wiring,
    layer,
    named,
    width_after,
)

DEPTH, WIDTH = 3, 128
_DROPOUT = 0.1
# A gate's weight is this much smaller than its effect, so it learns this much faster.
_GATE_SPEED = 10
# The noise in a gate's gradient falls with the square root of the number of rows, so this penalty
# is divided by that root.
_GATE_PENALTY = 0.04
# The penalty on embeddings acts like a prior on each id's effect, so it is divided by the number of
# rows.
_EMBEDDING_PENALTY = 1.0
_GAIN = 1.4


def _uniform(fan_in: int, gain: float = _GAIN) -> Json:
    bound = gain / math.sqrt(fan_in)
    return named("RandomUniform", minval=-bound, maxval=bound)


@dataclass(frozen=True)
class Ensemble:
    members: int
    rows: int
    # The number of values that a row has before encoding. It serves as the first layer's fan-in,
    # because all the inputs made from one column together vary about as much as one input.
    columns: int
    # A numeric label carries more information in each row than a class does, so regression needs
    # only half the dropout and half the penalty on the gates.
    regression: bool
    # The number of units in each hidden layer of each member.
    units: int = WIDTH

    @classmethod
    def from_architecture(cls, architecture: Json, rows: int) -> tuple[Ensemble, list[Head]] | None:
        """Returns the ensemble and the heads that would build this network again for `rows` rows.

        Returns None if the network does not look like one of autofit's.
        """
        configs = {each.get("name"): each["config"] for each in architecture["config"]["layers"]}
        answers = [own for name, own in configs.items() if str(name).startswith("answers_")]
        if not {"gates", "members", f"{ENSEMBLE_MEAN}_1"} <= configs.keys():
            return None
        heads = [Head(each["output_shape"][-1], each["activation"]) for each in answers]
        regression = all(each.activation == "linear" for each in heads)
        members, units = configs["members"]["target_shape"]
        return cls(members, rows, configs["gates"]["output_shape"][0], regression, units), heads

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
            layer("Dense", "hidden_1", units=self.members * self.units, **first),
            layer("Reshape", "members", target_shape=[self.members, self.units]),
        ]
        for number in range(1, DEPTH + 1):
            if number > 1:
                hidden = {"activation": "relu", "kernel_initializer": _uniform(self.units)}
                trunk.append(self._each_member(f"hidden_{number}", self.units, **hidden))
            # All members share one dropout mask, because drawing random numbers takes a large part
            # of a small training step.
            trunk.append(
                layer(
                    "Dropout",
                    f"dropout_{number}",
                    rate=strength * _DROPOUT,
                    noise_shape=[None, 1, self.units],
                )
            )
        last, means = wiring.chain(last, *trunk), []
        for number, head in enumerate(outputs, 1):
            own = self._each_member(
                f"answers_{number}",
                head.units,
                kernel_initializer=_uniform(self.units, 1),
                **head.config,
            )
            mean = layer("GlobalAveragePooling1D", f"{ENSEMBLE_MEAN}_{number}")
            answers = wiring.add(own, last)
            for each in branches:
                if isinstance(each, Trend) and each.output == number - 1:
                    added = [answers, each.wire(wiring, number)]
                    answers = wiring.add(layer("Add", f"{TREND}_{number}"), added)
            means.append(wiring.add(mean, answers))
        return wiring.finish("ensemble", means)
