"""Messages that build, train, evaluate and merge a model.

In any of them, a recipe replaces the worker's model, and a payload replaces that model's state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from madgpu.protocol.framing import Header
from madgpu.protocol.replies import Done, Outbox
from madgpu.protocol.requests import OUTGOING, WorkerRequest
from madgpu.protocol.typed import Reply

# The totals over some rows, from which the loss and the metrics are computed. Only workers read its
# contents.
Tally = dict[str, Any]
# How much of a model's state to leave in a buffer. "all" includes the optimizer's state.
Send = Literal["nothing", "weights", "all"]
# The first of some members of an ensemble, the one after the last, and how many workers train
# members of it at this time.
Members = tuple[int, int, int]

# The buffer that has the mean of all the workers' states.
MERGED = "merged"


def lent_state(number: int) -> str:
    return f"lent {number}"


@dataclass(frozen=True)
class Built(Reply):
    weights_bytes: int
    # The size of the weights and the optimizer's state together.
    state_bytes: int
    # See `WeightedMean` in `../merging.py`.
    layout: Header
    # The layers that keep fresh weights, because initial_weights had none for them.
    fresh: Sequence[str] = ()


@dataclass(frozen=True)
class PassResult(Reply):
    """The result of a pass over a shard, to train or to evaluate."""

    rows: int
    tally: Tally
    seconds: float
    weights_bytes: int
    # These are filled in only if the request had `earlier`. The tally then includes those tallies.
    loss: float | None
    metrics: Header


@dataclass(frozen=True)
class Scores(Reply):
    loss: float | None
    metrics: Header


@dataclass(frozen=True)
class Build(WorkerRequest[Built]):
    recipe: Header | None = None
    # If set, the training step is traced before the rows arrive, with or without row weights.
    rehearse: Literal["plain", "weighted"] | None = None
    send: Send = "nothing"
    payload: bytes = b""


@dataclass(frozen=True)
class SetInitialWeights(WorkerRequest[Done]):
    """A stored model's weights, for the frozen and adapted layers of the job's fresh models."""

    architecture: Header
    shapes: list[list[int | None]]
    # Whether the weights are for all other layers too, except those named in `fresh`.
    gives_all: bool = False
    fresh: Sequence[str] = ()
    # For each layer that has grown, the stored row that each row of its weights comes from. A new
    # row has -1.
    origins: dict[str, list[int]] = field(default_factory=dict)
    payload: bytes = b""


@dataclass(frozen=True)
class Train(WorkerRequest[PassResult]):
    """Trains on one of the `parts` that the epoch's rows are cut into."""

    epoch: int
    seed: int
    batch_size: int
    shuffle: bool = True
    class_weights: list[float] | None = None
    # The shard's number. Together with the seed and the epoch, it decides the shuffle.
    shard: int = 0
    dataset: str = "train"
    even_batches: bool = False
    part: int = 0
    parts: int = 1
    # If set, this replaces the recipe's learning rate.
    learning_rate: float | None = None
    # If set, only these members are trained. See `../framework/member_states.py` for what is sent.
    members: Members | None = None
    recipe: Header | None = None
    # The tallies of the shards that the model has visited before this one.
    earlier: list[Tally] | None = None
    send: Send = "nothing"
    buffer: str = OUTGOING
    payload: bytes = b""


@dataclass(frozen=True)
class Evaluate(WorkerRequest[PassResult]):
    dataset: str
    recipe: Header | None = None
    earlier: list[Tally] | None = None
    payload: bytes = b""
    class_weights: list[float] | None = None
    # The values of these features are shuffled among the rows, with this seed.
    shuffled: Sequence[str] = ()
    seed: Sequence[int] = ()


@dataclass(frozen=True)
class Score(WorkerRequest[Scores]):
    tallies: list[Tally]


@dataclass(frozen=True)
class Remember(WorkerRequest[Done]):
    payload: bytes = b""


@dataclass(frozen=True)
class Recall(WorkerRequest[Done]):
    """Leaves the remembered state in `OUTGOING` if there is one, else the current state."""

    payload: bytes = b""


@dataclass(frozen=True)
class MergeStep(WorkerRequest[Outbox]):
    # The workers that merge, one for each host.
    mergers: list[int]
    # See `WeightedMean` in `../merging.py`.
    layout: Header
    size: int
    # The merger that receives this request.
    own: int


@dataclass(frozen=True)
class Scatter(MergeStep):
    """Merges the states that it was lent, and sends each other merger a slice of the result."""

    # The number of rows that each of those states was trained on.
    rows: Sequence[float]


@dataclass(frozen=True)
class Reduce(MergeStep):
    """Merges the slices that it received, and sends the result to `MERGED` on the mergers `to`."""

    # The number of rows that each merger's slice was trained on.
    rows: Sequence[float]
    to: list[int]
