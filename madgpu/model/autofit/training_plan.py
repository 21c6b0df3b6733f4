"""How autofit plans its training.

The plan depends on the table's size alone, so that a seed gives the same result on any machine.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from madgpu.model.architecture.ensemble import DEPTH, FOLDS, MOST_ROWS_FOR_FOLDS, WIDTH
from madgpu.model.architecture.wiring import Branch

PEAK_RATE = 2e-3
# A warm start uses this learning rate, which is too low to undo what the model has learnt.
LATER_RATE = 2e-4
FEWEST_ROWS = 10
# Folds measure single members, which overfit sooner than their mean does. So a later epoch is kept
# even if its loss is higher by this share.
SLACK_ON_FOLDS = 0.02

# The budget for rows times epochs times weights, which is about a minute on two cores. A large
# table exceeds it, since it still gets the fewest epochs.
_BUDGET = 6e11
_FEWEST_EPOCHS, _USUAL_EPOCHS, _MOST_EPOCHS = 8, 40, 200
_FEWEST_STEPS = 640
# On a small table, a numeric label with little noise is still being learnt when the usual schedule
# ends. So a regression on folds multiplies the peak rate and the fewest steps by this factor. If
# the label is noisy, the folds choose an early epoch anyway.
_FOR_REGRESSION_ON_FOLDS = 2
_LEAST_SHARE_AGAIN = 0.2
# A network with branches gets smaller batches and fewer epochs. A picture's activations take far
# more memory than those of a row of numbers, and each picture has more to teach.
_BRANCHES_BATCH, _BRANCHES_EPOCHS = 64, 12
# A round has at most this many steps. Then the rate changes, and shared layers are averaged.
_STEPS_IN_A_ROUND = 256
# Several workers divide the ensemble's members among them. A GPU takes about as long for a step
# however many members it has, so a second one helps only if the rows are too many for the first
# one's memory. On CPUs, more workers help once a round outlasts the moving of the members.
_ROWS_FOR_A_GPU = 4_000_000
_FEWEST_ROWS_EACH, _ROWS_FOR_A_CPU, _MOST_ROWS_FOR_A_CPU = 256, 32_768, 1_000_000
_USUAL_CPUS, _MOST_WORKERS = 4, 8
_BINNED_INPUTS, _MOST_BINS = 2048, 16


def held_out_share(rows: int) -> float:
    return 0.15 if rows < 1000 else min(0.1, 50_000 / rows)


def _weights(inputs: int, outputs: int) -> int:
    return WIDTH * (inputs + (DEPTH - 1) * WIDTH + outputs)


def _affords_all_members(rows: int, weights: int) -> bool:
    return FOLDS * weights * rows * _USUAL_EPOCHS // 2 <= _BUDGET and weights < 2**19


def suits_folds(rows: int, features: int, values: int) -> bool:
    """Whether a table is small enough for the members to hold out folds.

    `values` is the size of a row before its numbers get their bins.
    """
    inputs = values + min(_MOST_BINS * features, _BINNED_INPUTS)
    return rows < MOST_ROWS_FOR_FOLDS and _affords_all_members(rows, _weights(inputs, 1))


def bins_for(numbers: int) -> int:
    bins = min(_MOST_BINS, _BINNED_INPUTS // max(1, numbers))
    return bins if bins > 2 else 0


def possible_workers(rows: int) -> int:
    return max(1, min(rows // _FEWEST_ROWS_EACH, _MOST_WORKERS))


def useful_workers(rows: int, decodes: bool) -> tuple[int, int]:
    """Returns how many workers make training faster on GPUs, and how many do on CPUs.

    `decodes` says that the rows have pictures, texts or sequences. Most of the work is then in the
    shared layers, which every worker must compute.
    """
    usual = 1 if decodes else min(rows // _ROWS_FOR_A_CPU, _USUAL_CPUS)
    gpus, cpus = math.ceil(rows / _ROWS_FOR_A_GPU), max(1, usual, rows // _MOST_ROWS_FOR_A_CPU)
    return min(gpus, _MOST_WORKERS), min(cpus, _MOST_WORKERS)


@dataclass(frozen=True)
class TrainingPlan:
    members: int
    batch_size: int
    epochs: int
    # The number of rounds in each epoch. The learning rate is set anew for each round.
    rounds: int
    peak_rate: float

    @classmethod
    def of(
        cls,
        rows: int,
        inputs: int,
        outputs: int,
        branches: Sequence[Branch] = (),
        folds: bool = False,
        regression: bool = False,
    ) -> TrainingPlan:
        """`branches` are the network's branches for pictures, texts and sequences."""
        weights = _weights(inputs, outputs)
        # A large table or network gets fewer members. Many rows leave less for an ensemble to
        # smooth out.
        members = FOLDS if folds or _affords_all_members(rows, weights) else FOLDS // 2
        # An epoch has 16 steps for a small table, and about 512 for a large one.
        batch_size = min(max(32, rows // 16), 256 * max(1, min(16, rows // (512 * 256))))
        usual = _USUAL_EPOCHS
        if branches:
            batch_size, usual = min(batch_size, _BRANCHES_BATCH), _BRANCHES_EPOCHS
        steps = math.ceil(rows / batch_size)
        factor = _FOR_REGRESSION_ON_FOLDS if folds and regression else 1
        wanted = min(_MOST_EPOCHS, max(usual, factor * _FEWEST_STEPS // steps))
        products = members * weights + sum(each.products for each in branches)
        epochs = max(_FEWEST_EPOCHS, min(wanted, int(_BUDGET / (rows * products))))
        rounds = math.ceil(steps / _STEPS_IN_A_ROUND)
        return cls(members, batch_size, epochs, rounds, factor * PEAK_RATE)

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

    def describe(self) -> str:
        return (
            f"{self.members} gated perceptrons of {DEPTH} x {WIDTH} units; batches of "
            f"{self.batch_size}; up to {self.epochs} epochs at a falling rate, of which the best "
            "is kept"
        )


def learning_rate(progress: float, peak: float = PEAK_RATE) -> float:
    return peak * (1 + math.cos(math.pi * progress)) / 2
