"""autofit's network: several perceptrons side by side, behind one gate for each input.

A gate is a learned factor. A penalty closes the gates of the inputs that do not help, so that the
network ignores noise as decision trees do. The answer is the mean of the members' answers, but each
member is trained on its own error. See `Losses` in the Keras workload's `framework/objective.py`.

On a small table each member holds out another fold of the rows. So every row is learnt, and every
row helps to choose the epoch. The members must then share no weight, not even the gates. On a wide
table of pure noise, shared gates tell each member enough to get all its held-out rows right.
"""

from __future__ import annotations

import copy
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
FOLDS = 8
# Validating on all rows makes an epoch a third longer. A larger table has rows to spare instead.
MOST_ROWS_FOR_FOLDS = 50_000
# The equations of the members' own gates, and of the layer behind them. In both kernels the first
# axis is that of the inputs, along which a warm start adds rows.
OWN_GATES, FIRST_BEHIND_OWN_GATES = "ac,cb->abc", "abc,cbd->abd"
_EACH_MEMBER = "abc,bcd->abd"
_DROPOUT = 0.1
# A gate's weight is this much smaller than its effect, so it learns this much faster.
_GATE_SPEED = 10
# The noise in a gate's gradient falls with the square root of the number of rows, so this penalty
# is divided by that root.
_GATE_PENALTY = 0.04
# On a small table a member's own gates are noisier than shared ones, and need a higher penalty.
_OWN_GATE_PENALTY = 0.12
# The penalty on embeddings acts like a prior on each id's effect, so it is divided by the number of
# rows.
_EMBEDDING_PENALTY = 1.0
_GAIN = 1.4


def _uniform(fan_in: int, gain: float = _GAIN) -> Json:
    bound = gain / math.sqrt(fan_in)
    return named("RandomUniform", minval=-bound, maxval=bound)


def with_member_count(architecture: Json, members: int) -> Json:
    """Returns an ensemble whose members have their own gates, as it would be with this many."""
    changed = copy.deepcopy(architecture)
    for config in (each["config"] for each in changed["config"]["layers"]):
        equation = config.get("equation")
        if equation == OWN_GATES:
            config["kernel_regularizer"]["config"]["l1"] *= config["output_shape"][0] / members
        if equation in (OWN_GATES, FIRST_BEHIND_OWN_GATES, _EACH_MEMBER):
            config["output_shape"][0] = members
    return changed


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
    # Whether each member has gates of its own, as it must to train apart from the others.
    own_gates: bool = False

    @classmethod
    def from_architecture(cls, architecture: Json, rows: int) -> tuple[Ensemble, list[Head]] | None:
        """Returns the ensemble and the heads that would build this network again for `rows` rows.

        Returns None if the network does not look like one of autofit's.
        """
        configs = {each.get("name"): each["config"] for each in architecture["config"]["layers"]}
        answers = [own for name, own in configs.items() if str(name).startswith("answers_")]
        if not {"gates", "hidden_2", f"{ENSEMBLE_MEAN}_1"} <= configs.keys():
            return None
        heads = [Head(each["output_shape"][-1], each["activation"]) for each in answers]
        regression = all(each.activation == "linear" for each in heads)
        members, units = configs["hidden_2"]["output_shape"]
        *gates_axes, columns = configs["gates"]["output_shape"]
        return cls(members, rows, columns, regression, units, bool(gates_axes)), heads

    @property
    def _strength(self) -> float:
        return 0.5 if self.regression else 1

    def _each_member(
        self, name: str, units: int, equation: str = _EACH_MEMBER, **config: object
    ) -> Json:
        shape = {"output_shape": [self.members, units], "bias_axes": "bd"}
        return layer("EinsumDense", name, equation=equation, **shape, **config)

    def _gates(self, equation: str, shape: list[int], penalty: float) -> Json:
        return layer(
            "EinsumDense",
            "gates",
            equation=equation,
            output_shape=shape,
            kernel_initializer=named("Constant", value=1 / _GATE_SPEED),
            kernel_regularizer=named(
                "L1", l1=self._strength * _GATE_SPEED * penalty / math.sqrt(self.rows)
            ),
        )

    def _gated_first_layer(self, width: int) -> list[Json]:
        first: Json = {"activation": "relu", "kernel_initializer": _uniform(self.columns)}
        speeding = layer("Rescaling", "gated", scale=_GATE_SPEED)
        if self.own_gates:
            penalty = _OWN_GATE_PENALTY if self.rows < MOST_ROWS_FOR_FOLDS else _GATE_PENALTY
            return [
                speeding,
                self._gates(OWN_GATES, [self.members, width], penalty / self.members),
                self._each_member("hidden_1", self.units, FIRST_BEHIND_OWN_GATES, **first),
            ]
        return [
            self._gates("ab,b->ab", [width], _GATE_PENALTY),
            speeding,
            layer("Dense", "hidden_1", units=self.members * self.units, **first),
            layer("Reshape", "members", target_shape=[self.members, self.units]),
        ]

    def architecture(
        self, inputs: int, outputs: Sequence[Head], branches: Sequence[Branch]
    ) -> Json:
        wiring = Wiring(inputs, branches)
        shrink = named("L2", l2=_EMBEDDING_PENALTY / self.rows)
        last, width = wiring.joined(embeddings_regularizer=shrink), width_after(inputs, branches)
        trunk = self._gated_first_layer(width)
        for number in range(1, DEPTH + 1):
            if number > 1:
                hidden: Json = {"activation": "relu", "kernel_initializer": _uniform(self.units)}
                trunk.append(self._each_member(f"hidden_{number}", self.units, **hidden))
            # All members share one dropout mask, because drawing random numbers takes a large part
            # of a small training step.
            trunk.append(
                layer(
                    "Dropout",
                    f"dropout_{number}",
                    rate=self._strength * _DROPOUT,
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
