"""What segments and workers answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from madgpu.protocol.framing import Header
from madgpu.protocol.typed import Reply

# What the loss and the metrics over some rows are worked out from. Only workers look inside.
Tally = dict[str, Any]
# The JSON of a `RowLayout`.
Layout = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Done(Reply):
    pass


@dataclass(frozen=True)
class Verdict(Reply):
    yes: bool


@dataclass(frozen=True)
class HostReport(Reply):
    host: Header
    leases: list[Header]
    cpu_percent: float | None = None


@dataclass(frozen=True)
class GpuLoads(Reply):
    by_uuid: dict[str, float]


@dataclass(frozen=True)
class Checks(Reply):
    checks: list[Header]


@dataclass(frozen=True)
class Scorer(Reply):
    # That of each label's numbers: see `scoring.py`.
    shapes: list[list[int]]
    runtime: str
    # Why Keras runs the network. None if ONNX Runtime does.
    refusal: str | None = None


@dataclass(frozen=True)
class Forked(Reply):
    pid: int


@dataclass(frozen=True)
class Exited(Reply):
    # Negative for a signal.
    status: int


@dataclass(frozen=True)
class OpenedDevice(Reply):
    gpu_uuid: str | None
    # Why the assigned GPU is not used.
    problem: str | None
    versions: str
    device: str


@dataclass(frozen=True)
class Tested(Reply):
    versions: str
    problem: str | None
    # What is wrong with each allowed package.
    packages: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class RowChannel(Reply):
    """The descriptor is the row buffer's."""

    descriptors: Sequence[int]


@dataclass(frozen=True)
class RowCounts(Reply):
    rows: int
    incomplete: int
    # By column: the rows with a category or a class that the model does not have.
    unseen: dict[str, int]
    spilled: bool
    # By column: the rows whose value was too long, and those whose value could not be decoded.
    cut: dict[str, int]
    unreadable: dict[str, int]
    # A few of the latter: the column, what the value is, its length and its MD5.
    examples: list[tuple[str, str, int, str]]


@dataclass(frozen=True)
class ClassCounts(Reply):
    counts: list[int]


@dataclass(frozen=True)
class Statistics(Reply):
    rows: int
    held_out: int
    # By column: see `worker/data/statistics.py`.
    columns: dict[str, Header]
    # The class labels alone.
    held_out_columns: dict[str, Header]


@dataclass(frozen=True)
class Leaks(Reply):
    features: list[str]


@dataclass(frozen=True)
class Confusion(Reply):
    # The actual class's text, the predicted class's position, and their rows.
    cells: list[tuple[str | None, int, int]]


@dataclass(frozen=True)
class Wins(Reply):
    """Over the pairs of a row of the class, anywhere, and a row here of another class."""

    # By class: 2 for each pair in which the first has the higher probability, and 1 for a tie.
    doubled: list[int]


@dataclass(frozen=True)
class Flagged(Reply):
    """All rows, and then those at or above each threshold."""

    positives: list[int]
    negatives: list[int]


@dataclass(frozen=True)
class LentShard(Reply):
    """The descriptors are those of its rows and of its positions."""

    layout: Layout
    spilled: bool
    descriptors: Sequence[int]


@dataclass(frozen=True)
class Piece(Reply):
    """Part of a value of `size` bytes. In any reply but that to `Get`, it is the first part."""

    size: int
    payload: bytes


@dataclass(frozen=True)
class LentBuffer(Reply):
    descriptors: Sequence[int]


class Parcel(NamedTuple):
    """`length` bytes of a buffer from `start`, which belong `at` a place in another worker's."""

    to: int
    buffer: str
    start: int
    length: int
    into: str
    at: int
    # That of the whole buffer `into`.
    size: int


@dataclass(frozen=True)
class Outbox(Reply):
    parcels: list[Parcel]


@dataclass(frozen=True)
class Built(Reply):
    weights_bytes: int
    # With the optimizer's state.
    state_bytes: int
    # See `worker.merging.WeightedMean`.
    layout: Header
    # The layers with weights that initial_weights had none for.
    fresh: Sequence[str] = ()


@dataclass(frozen=True)
class Embedding(Reply):
    size: int


@dataclass(frozen=True)
class Passed(Reply):
    """A pass over a shard, to train or to evaluate."""

    rows: int
    tally: Tally
    seconds: float
    weights_bytes: int
    # Only if the request had `earlier`, which the tally then includes.
    loss: float | None
    metrics: Header


@dataclass(frozen=True)
class Scores(Reply):
    loss: float | None
    metrics: Header


@dataclass(frozen=True)
class Stretches(Reply):
    # By metric: the scores that cut its curve into stretches of a bounded size, highest first.
    cuts: dict[str, list[float]]


@dataclass(frozen=True)
class Imported(Piece):
    output_shapes: list[list[int | None]]
    architecture: Header
    compile: Header | None
    notes: object
    # What the file has and the model does not keep.
    dropped: list[str]


@dataclass(frozen=True)
class Lines(Reply):
    """Literals of the output table's rows, with zero bytes between them. Empty after the last."""

    payload: bytes


@dataclass(frozen=True)
class Unanswered(Reply):
    """Complete rows that got no prediction."""

    # By column: how many had an id outside its embedding, and one such id in words.
    bad_ids: dict[str, tuple[int, str]]
    not_finite: int
    # How many pieces of predictions have been fetched, and whether they were all.
    pieces: int
    finished: bool


@dataclass(frozen=True)
class Sample(Reply):
    point: Header


@dataclass(frozen=True)
class Pending(Reply):
    pass


@dataclass(frozen=True)
class Failed(Reply):
    """A posted request's failure is a value, because a search outlives its trials."""

    cause: str
