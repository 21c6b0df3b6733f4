"""How autofit plans its training.

The plan depends on the table's size alone, so that a seed gives the same result on any machine.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from madgpu.model.architecture.ensemble import DEPTH, WIDTH
from madgpu.model.architecture.wiring import Branch

PEAK_RATE = 2e-3
# A warm start uses this learning rate, which is too low to undo what the model has learnt.
LATER_RATE = 2e-4
FEWEST_ROWS = 10

# The budget for rows times epochs times weights, which is about a minute on two cores. A large
# table exceeds it, since it still gets the fewest epochs.
_BUDGET = 6e11
_FEWEST_EPOCHS, _USUAL_EPOCHS, _MOST_EPOCHS = 8, 40, 200
_FEWEST_STEPS = 640
_LEAST_SHARE_AGAIN = 0.2
# A network with branches gets smaller batches and fewer epochs. A picture's activations take far
# more memory than those of a row of numbers, and each picture has more to teach.
_BRANCHES_BATCH, _BRANCHES_EPOCHS = 64, 12
_STEPS_BETWEEN_RATES = 256
# Workers take turns, because averaging their weights cost 9% even on a large table. Taking turns is
# no faster than one worker, so many workers are used only if the rows need their memory.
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
class TrainingPlan:
    members: int
    batch_size: int
    epochs: int
    # The number of rounds in each epoch. The learning rate is set anew for each round.
    rounds: int

    @classmethod
    def of(
        cls, rows: int, inputs: int, outputs: int, branches: Sequence[Branch] = ()
    ) -> TrainingPlan:
        """`branches` are the network's branches for pictures, texts and sequences."""
        weights = WIDTH * (inputs + (DEPTH - 1) * WIDTH + outputs)
        # A large table or network gets fewer members. Many rows leave less for an ensemble to
        # smooth out.
        members = 8 if 8 * weights * rows * _USUAL_EPOCHS // 2 <= _BUDGET and weights < 2**19 else 4
        # An epoch has 16 steps for a small table, and about 512 for a large one.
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
        """The epochs to wait for an improvement: enough for the falling rate to take effect."""
        return max(5, round(0.4 * self.epochs))

    def as_far_as(self, progress: float) -> TrainingPlan:
        """Returns a shorter plan, for a second pass over the rows.

        Its learning rates add up to as much as this plan's do up to `progress`, a share of its
        epochs. It keeps at least `_LEAST_SHARE_AGAIN` of the epochs.
        """
        share = max(progress + math.sin(math.pi * progress) / math.pi, _LEAST_SHARE_AGAIN)
        return replace(self, epochs=math.ceil(share * self.epochs - 1e-9))

    def describe(self, workers: int) -> str:
        return (
            f"{self.members} gated perceptrons of {DEPTH} x {WIDTH} units; batches of "
            f"{self.batch_size}; up to {self.epochs} epochs at a falling rate, of which the best "
            "is kept" + (f"; {workers} workers take turns" if workers > 1 else "")
        )


def learning_rate(progress: float) -> float:
    return PEAK_RATE * (1 + math.cos(math.pi * progress)) / 2
