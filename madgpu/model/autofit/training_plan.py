"""How autofit trains, from a table's size alone, so that a seed gives one result on any machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.model.architecture.ensemble import DEPTH, WIDTH
from madgpu.model.architecture.wiring import Branch

PEAK_RATE = 2e-3
# A warm start goes on at this rate, which does not undo what the model has learnt.
LATER_RATE = 2e-4
FEWEST_ROWS = 10

# Rows times epochs times weights: about a minute on two cores. A large table gets more.
_BUDGET = 6e11
_FEWEST_EPOCHS, _USUAL_EPOCHS, _MOST_EPOCHS = 8, 40, 200
_FEWEST_STEPS = 640
# A picture's activations take far more memory than a row of numbers', and it has more to teach.
_BRANCHES_BATCH, _BRANCHES_EPOCHS = 64, 12
_STEPS_BETWEEN_RATES = 256
# Workers take turns, because averaging their weights cost 9% even on a large table. That is no
# faster than one worker, so only the rows' memory calls for many.
_FEWEST_ROWS_EACH, _USUAL_WORKERS, _MOST_ROWS_EACH = 512, 4, 1_000_000
_BINNED_INPUTS, _MOST_BINS = 2048, 16


def held_out_share(rows: int) -> float:
    return 0.15 if rows < 1000 else min(0.1, 50_000 / rows)


def bins_for(numbers: int) -> int:
    bins = min(_MOST_BINS, _BINNED_INPUTS // max(1, numbers))
    return bins if bins > 2 else 0


def useful_workers(rows: int) -> int:
    return max(1, min(rows // _FEWEST_ROWS_EACH, _USUAL_WORKERS), rows // _MOST_ROWS_EACH)


@dataclass(frozen=True)
class Regimen:
    members: int
    batch_size: int
    epochs: int
    # In each epoch.
    rounds: int

    @classmethod
    def of(cls, rows: int, inputs: int, outputs: int, branches: Sequence[Branch] = ()) -> Regimen:
        """`branches` are those for pictures, texts and sequences."""
        weights = WIDTH * (inputs + (DEPTH - 1) * WIDTH + outputs)
        # Many rows leave less for an ensemble to smooth out.
        members = 8 if 8 * weights * rows * _USUAL_EPOCHS // 2 <= _BUDGET and weights < 2**19 else 4
        # Sixteen steps an epoch for a small table, and about 512 for a large one.
        batch_size = min(max(32, rows // 16), 256 * max(1, min(16, rows // (512 * 256))))
        usual = _USUAL_EPOCHS
        if branches:
            batch_size, usual = min(batch_size, _BRANCHES_BATCH), _BRANCHES_EPOCHS
        steps = math.ceil(rows / batch_size)
        wanted = min(_MOST_EPOCHS, max(usual, _FEWEST_STEPS // steps))
        products = members * weights + sum(each.products for each in branches)
        epochs = max(_FEWEST_EPOCHS, min(wanted, int(_BUDGET / (rows * products))))
        return cls(members, batch_size, epochs, math.ceil(steps / _STEPS_BETWEEN_RATES))

    @property
    def patience(self) -> int:
        """Long enough for the falling rate to have its effect."""
        return max(5, round(0.4 * self.epochs))

    def describe(self, workers: int) -> str:
        return (
            f"{self.members} gated perceptrons of {DEPTH} x {WIDTH} units; batches of "
            f"{self.batch_size}; up to {self.epochs} epochs at a falling rate, of which the best "
            "is kept" + f"; {workers} workers take turns" * (workers > 1)
        )


def learning_rate(progress: float) -> float:
    return PEAK_RATE * (1 + math.cos(math.pi * progress)) / 2
