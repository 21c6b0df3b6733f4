"""How autofit plans its training.

The plan depends only on the table's size and the number of workers, and never on the machine's
speed, so that a seed always gives the same result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from madgpu.model.architecture.ensemble import DEPTH, FOLDS, WIDTH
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
_LEAST_SHARE_AGAIN = 0.2
# A network with branches gets smaller batches and fewer epochs. A picture's activations take far
# more memory than those of a row of numbers, and each picture has more to teach.
_BRANCHES_BATCH, _BRANCHES_EPOCHS = 64, 12
# A round has at most this many steps. Then the rate changes, and the workers' weights are averaged.
_STEPS_IN_A_ROUND = 256
_LARGEST_BATCH = 4096
# A GPU takes about as long for a step whatever the batch's size, so a second one helps only if the
# rows are too many for the first one's memory. A CPU's step takes as long as its rows do, so more
# workers help once a round outlasts the averaging of their weights.
_ROWS_FOR_A_GPU = 4_000_000
_ROWS_FOR_A_CPU, _DECODED_ROWS_FOR_A_CPU, _USUAL_CPUS, _MOST_ROWS_FOR_A_CPU = 32_768, 1024, 4, 10**6
FEWEST_ROWS_FOR_A_WORKER = 256
# Beyond this factor, the workers' copies would drift too far apart within a round.
_LARGEST_RATE_FACTOR = 3
_BINNED_INPUTS, _MOST_BINS = 2048, 16
# Validating on all rows makes an epoch a third longer. A larger table has rows to spare instead.
_MOST_ROWS_FOR_FOLDS = 50_000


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
    return rows < _MOST_ROWS_FOR_FOLDS and _affords_all_members(rows, _weights(inputs, 1))


def bins_for(numbers: int) -> int:
    bins = min(_MOST_BINS, _BINNED_INPUTS // max(1, numbers))
    return bins if bins > 2 else 0


def useful_workers(rows: int, decodes: bool) -> tuple[int, int]:
    """Returns how many workers make training faster on GPUs, and how many do on CPUs.

    `decodes` says that the rows have pictures, texts or sequences, which take far longer.
    """
    usual = min(rows // (_DECODED_ROWS_FOR_A_CPU if decodes else _ROWS_FOR_A_CPU), _USUAL_CPUS)
    return max(1, math.ceil(rows / _ROWS_FOR_A_GPU)), max(1, usual, rows // _MOST_ROWS_FOR_A_CPU)


@dataclass(frozen=True)
class TrainingPlan:
    members: int
    workers: int
    # The rows in one worker's step.
    batch_size: int
    epochs: int
    # The number of rounds in each epoch. The learning rate is set anew for each round.
    rounds: int

    @classmethod
    def of(
        cls,
        rows: int,
        inputs: int,
        outputs: int,
        branches: Sequence[Branch] = (),
        workers: int = 1,
        folds: bool = False,
    ) -> TrainingPlan:
        """`branches` are the network's branches for pictures, texts and sequences.

        Several workers divide each batch among them. So each takes as many steps as a single worker
        would, and the mean of their weights learns as much.
        """
        weights = _weights(inputs, outputs)
        # A large table or network gets fewer members. Many rows leave less for an ensemble to
        # smooth out.
        members = FOLDS if folds or _affords_all_members(rows, weights) else FOLDS // 2
        # An epoch has 16 steps for a small table, and about 512 for a large one.
        batch_size = min(max(32, rows // 16), 256 * max(1, rows // (512 * 256)))
        usual = _USUAL_EPOCHS
        if branches:
            batch_size, usual = min(batch_size, _BRANCHES_BATCH), _BRANCHES_EPOCHS
        batch_size = min(math.ceil(batch_size / workers), _LARGEST_BATCH)
        steps = math.ceil(rows / (workers * batch_size))
        wanted = min(_MOST_EPOCHS, max(usual, _FEWEST_STEPS // steps))
        products = members * weights + sum(each.products for each in branches)
        epochs = max(_FEWEST_EPOCHS, min(wanted, int(_BUDGET / (rows * products))))
        return cls(members, workers, batch_size, epochs, math.ceil(steps / _STEPS_IN_A_ROUND))

    def learning_rate(self, progress: float) -> float:
        """Adam's steps shrink with the square root of a batch's share. The rate makes that up."""
        return learning_rate(progress) * min(math.sqrt(self.workers), _LARGEST_RATE_FACTOR)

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
        together = f"; {self.workers} workers train at once, and average their weights"
        return (
            f"{self.members} gated perceptrons of {DEPTH} x {WIDTH} units; batches of "
            f"{self.batch_size}; up to {self.epochs} epochs at a falling rate, of which the best "
            "is kept" + (together if self.workers > 1 else "")
        )


def learning_rate(progress: float) -> float:
    return PEAK_RATE * (1 + math.cos(math.pi * progress)) / 2
