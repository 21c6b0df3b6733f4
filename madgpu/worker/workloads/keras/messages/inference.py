"""Messages for predictions, embeddings and the reports on a model."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.replies import Done
from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.typed import Reply
from madgpu.worker.workloads.keras.messages.training import Scores, Tally


@dataclass(frozen=True)
class Embedding(Reply):
    size: int


@dataclass(frozen=True)
class Unanswered(Reply):
    """Counts the complete rows that got no prediction."""

    # For each column, how many rows had an id outside its embedding, and a description of one.
    bad_ids: dict[str, tuple[int, str]]
    not_finite: int


@dataclass(frozen=True)
class Confusion(Reply):
    # Each cell has the actual class's text, the predicted class's index, and the number of rows.
    cells: list[tuple[str | None, int, int]]


@dataclass(frozen=True)
class Wins(Reply):
    """The counts from which each class's AUC is computed.

    They cover every pair of a row of that class, on any worker, and a row of another class on this
    worker.
    """

    # For each class, a pair adds 2 if its first row has the higher probability, and 1 for a tie.
    doubled: list[int]


@dataclass(frozen=True)
class Flagged(Reply):
    """Each list starts with the count of all rows, followed by those at or above each threshold."""

    positives: list[int]
    negatives: list[int]


@dataclass(frozen=True)
class Stretches(Reply):
    # For each metric, the scores that cut its curve into stretches of bounded size, highest first.
    cuts: dict[str, list[float]]


@dataclass(frozen=True)
class Embed(WorkerRequest[Embedding]):
    """Makes later `Predict` requests return a layer's output."""

    # None means the input of the last layer.
    layer: str | None
    as_vector: bool


@dataclass(frozen=True)
class Predict(WorkerRequest[Done]):
    """Makes the predictions the worker's result rows."""

    # Whether the rows came with columns to keep.
    keeps: bool


@dataclass(frozen=True)
class CountUnanswered(WorkerRequest[Unanswered]):
    pass


@dataclass(frozen=True)
class Classify(WorkerRequest[Confusion]):
    """Counts the confusion matrix.

    It also leaves in `OUTGOING` each row's actual class, with the probability that the model gave
    to that class.
    """

    output: int


@dataclass(frozen=True)
class Rank(WorkerRequest[Wins]):
    """Counts `Wins`. The payload is what `Classify` left on all the workers, concatenated."""

    output: int
    payload: bytes = b""


@dataclass(frozen=True)
class CountFlagged(WorkerRequest[Flagged]):
    output: int
    positive: int
    # In rising order.
    thresholds: list[float]


@dataclass(frozen=True)
class KeepScores(WorkerRequest[Done]):
    """Has `Evaluate` keep every score of each curve, such as AUC's, besides the curve's tally."""


@dataclass(frozen=True)
class PlanCurves(WorkerRequest[Stretches]):
    """Prepares one worker to follow the curves that have too many scores for an exact tally."""

    tallies: list[Tally]


@dataclass(frozen=True)
class CutCurve(WorkerRequest[Done]):
    """Leaves in `OUTGOING` a curve's points from `low` up to, but not including, `high`."""

    metric: str
    # None means that there is no bound.
    low: float | None
    high: float | None


@dataclass(frozen=True)
class FollowCurve(WorkerRequest[Scores]):
    """Adds the next stretch of a curve, and returns the metric so far.

    The payload is what `CutCurve` left on the other workers for the same bounds.
    """

    metric: str
    low: float | None
    high: float | None
    payload: bytes = b""
