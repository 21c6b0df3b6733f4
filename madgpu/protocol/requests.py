"""Every operation of a segment or a worker. Its base class says who may send it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from madgpu.protocol import replies
from madgpu.protocol.framing import PIECE_BYTES, Header
from madgpu.protocol.replies import Done, Layout, Tally, Verdict
from madgpu.protocol.typed import Answer, Reply, Request

Purpose = Literal["train", "evaluate", "predict"]
# What becomes of a row with a NULL. With "keep" it gets no prediction.
Nulls = Literal["error", "skip", "keep"]
# Which of a model's state is left in a buffer: its weights, or the optimizer's state too.
Send = Literal["nothing", "weights", "all"]

# Names of a worker's buffers.
INCOMING, OUTGOING, MERGED = "in", "out", "merged"


def lent_state(number: int) -> str:
    return f"lent {number}"


class Loan(NamedTuple):
    """Ahead of a request, its worker is lent a buffer of another worker on the same host."""

    lender: int
    buffer: str
    into: str = INCOMING


@dataclass(frozen=True)
class SegmentRequest(Request[Answer]):
    """Served by the segment itself."""


@dataclass(frozen=True)
class WorkerRequest(Request[Answer]):
    """Passed on to the worker. These are all that a user of SQL can send to one."""


@dataclass(frozen=True)
class ControlRequest(Request[Answer]):
    """Carries open files or decides a worker's life, so only the worker's own segment makes one."""


# Hosts and the life of workers


@dataclass(frozen=True)
class Inventory(SegmentRequest[replies.HostReport]):
    hostname: str
    cores_only: bool = False
    cpu_percent: bool = False


@dataclass(frozen=True)
class Loads(SegmentRequest[replies.GpuLoads]):
    pass


@dataclass(frozen=True)
class Examine(SegmentRequest[replies.Checks]):
    backend: str
    # None for a coordinator that has no segments, whose GPUs no job uses.
    hostname: str | None
    # By package: a stored model that needs it.
    needed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Preload(SegmentRequest[Done]):
    """Has the host import the framework, so that `Start` need not wait for that."""

    backend: str
    real_gpu: bool = False
    wait: bool = True


@dataclass(frozen=True)
class Start(SegmentRequest[Verdict]):
    """The verdict is no if another job has taken the GPU."""

    hostname: str
    backend: str | None
    threads: int = 1
    # A waiting worker with this many threads will do too.
    or_threads: int | None = None
    gpu_uuid: str | None = None
    fraction: float | None = None
    memory_limit_mb: int | None = None
    job_id: int | None = None
    # The process that coordinates the job.
    pid: int | None = None


@dataclass(frozen=True)
class Stop(SegmentRequest[Done]):
    # Whether a worker without a GPU may wait for the next job.
    keep: bool


@dataclass(frozen=True)
class Share(SegmentRequest[Done]):
    """Gives the worker the same rows as another one of its host has."""

    lender: int
    dataset: str


@dataclass(frozen=True)
class OfferModel(SegmentRequest[Verdict]):
    """Has the host score this version of a model for the role. The verdict is no if it lacks it."""

    hostname: str
    ticket: str
    digest: str


@dataclass(frozen=True)
class SendModel(SegmentRequest[Done]):
    """A piece of the file that the next `OfferModel` names."""

    offset: int
    payload: bytes = b""


@dataclass(frozen=True)
class OpenScorer(ControlRequest[replies.Scorer]):
    """For a host's scoring service. Rows follow on the same connection: see `scoring.py`."""

    digest: str
    # Each feature's. Those of an imported model depend on the rows.
    shapes: list[list[int]]
    layout: Layout
    scoring_mb: int
    idle_seconds: float
    # The columns in which an imported model meets pictures.
    pictures: Sequence[str] = ()
    # The features in which it meets arrays of varying length, each with its number of steps.
    sequences: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Fork(ControlRequest[replies.Forked]):
    """For a fork server. The descriptors are the worker's listener, its log and any lease."""

    launch: Header
    environment: dict[str, str]
    # The database process that asks.
    pid: int
    descriptors: Sequence[int]


@dataclass(frozen=True)
class Claim(ControlRequest[Verdict]):
    """Takes a waiting worker for a job. It exits if any of the descriptors then hangs up."""

    launch: Header
    descriptors: Sequence[int] = ()


@dataclass(frozen=True)
class Release(ControlRequest[Verdict]):
    """Ends the job. The verdict says whether the worker may wait for the next."""


@dataclass(frozen=True)
class Quit(ControlRequest[Done]):
    pass


@dataclass(frozen=True)
class Device(WorkerRequest[replies.OpenedDevice]):
    pass


@dataclass(frozen=True)
class SelfTest(ControlRequest[replies.Tested]):
    """For doctor(): computes on the GPU or, without a framework, looks at the packages."""


@dataclass(frozen=True)
class Post(WorkerRequest[Done]):
    """Starts another request, whose reply `Collect` fetches."""

    request: Header
    payload: bytes = b""

    @classmethod
    def of(cls, request: WorkerRequest[Reply]) -> Post:
        return cls(request.to_message().header)


@dataclass(frozen=True)
class Collect(WorkerRequest[Reply]):
    """Gives the posted request's reply, `Failed`, or `Pending` after so many seconds."""

    seconds: float


# Large values. A request's own payload is the last piece of what was put into `INCOMING`.


@dataclass(frozen=True)
class Put(WorkerRequest[Done]):
    payload: bytes = b""


@dataclass(frozen=True)
class Get(WorkerRequest[replies.Piece]):
    offset: int
    buffer: str = OUTGOING
    piece: int = PIECE_BYTES


@dataclass(frozen=True)
class Keep(WorkerRequest[Done]):
    """Makes a buffer of the payload."""

    buffer: str
    payload: bytes = b""


@dataclass(frozen=True)
class Forget(WorkerRequest[Done]):
    buffer: str


@dataclass(frozen=True)
class LendBuffer(ControlRequest[replies.LentBuffer]):
    buffer: str


@dataclass(frozen=True)
class AdoptBuffer(ControlRequest[Done]):
    buffer: str
    descriptors: Sequence[int]


@dataclass(frozen=True)
class SendBuffer(WorkerRequest[replies.Outbox]):
    buffer: str
    to: list[int]
    into: str


@dataclass(frozen=True)
class Deliver(WorkerRequest[Done]):
    """A parcel, for a buffer that will have `size` bytes."""

    to: int
    buffer: str
    size: int
    offset: int
    payload: bytes


@dataclass(frozen=True)
class MergeStep(WorkerRequest[replies.Outbox]):
    # A worker of each host.
    mergers: list[int]
    # See `worker.merging.WeightedMean`.
    layout: Header
    size: int
    # The merger that is asked.
    own: int


@dataclass(frozen=True)
class Scatter(MergeStep):
    """Merges the states that it was lent, and sends each other merger a slice of the result."""

    # Behind each of those states.
    rows: Sequence[float]


@dataclass(frozen=True)
class Reduce(MergeStep):
    """Merges its slices, and sends the result to the buffer `MERGED` of some mergers."""

    # Behind each merger's slice.
    rows: Sequence[float]
    to: list[int]


# Rows


@dataclass(frozen=True)
class Adapt(WorkerRequest[replies.Piece]):
    """Completes a `Raw` encoder from a sample of its column, and returns its JSON."""

    encoder: Header
    # Those of the sample's values, which the payload joins.
    lengths: list[int]
    own_network: bool
    # The shape of the input that takes it, and the size of the Embedding behind that.
    declared: list[int | None] | None
    ids: int | None
    image_size: list[int] | None
    standardizes: bool
    payload: bytes = b""


@dataclass(frozen=True)
class Open(WorkerRequest[Done]):
    dataset: str
    purpose: Purpose
    nulls: Nulls
    encoding: Header
    layout: Layout
    # In hexadecimal. See `row_buffer`.
    marker: str
    # By wire: the shape of the array in which a row's values travel.
    shapes: dict[str, list[int]]
    # By column: texts that SQL takes for one of the model's values, with that value's code.
    spellings: dict[str, dict[str, int]] = field(default_factory=dict)
    # The features in which a missing value leaves a row complete.
    optional: Sequence[str] = ()
    # A label whose unseen classes are told apart, by codes from -2 down.
    names_unseen: str | None = None


@dataclass(frozen=True)
class Stream(ControlRequest[replies.RowChannel]):
    pass


@dataclass(frozen=True)
class Drain(WorkerRequest[Done]):
    """Empties the row buffer. The payload is a further batch."""

    payload: bytes = b""


@dataclass(frozen=True)
class Seal(WorkerRequest[replies.RowCounts]):
    """Ends the scan."""

    # Whether the rows will be shuffled, so that the order of the scan does not matter.
    shuffle: bool = False


@dataclass(frozen=True)
class CountBelow(WorkerRequest[replies.ClassCounts]):
    """Counts each class's rows whose key is below its threshold: see `model/holdout.py`."""

    seed: int
    # None: all rows are of one class.
    label: str | None
    thresholds: list[int]


@dataclass(frozen=True)
class Describe(WorkerRequest[replies.Statistics]):
    """Measures these columns' training rows, after it has held out those that `holdout` counts."""

    columns: Sequence[str]
    # The fields of a `CountBelow`.
    holdout: Header | None = None


@dataclass(frozen=True)
class FindLeaks(WorkerRequest[replies.Leaks]):
    """Looks for features that tell a training row's label by themselves."""


@dataclass(frozen=True)
class Lend(ControlRequest[replies.LentShard]):
    dataset: str


@dataclass(frozen=True)
class Adopt(ControlRequest[Done]):
    dataset: str
    layout: Layout
    spilled: bool
    descriptors: Sequence[int]


# Models. A recipe replaces the worker's model, and a payload replaces that model's state.


@dataclass(frozen=True)
class Build(WorkerRequest[replies.Built]):
    recipe: Header | None = None
    # Traces the training step ahead of the rows, with or without weights for them.
    rehearse: Literal["plain", "weighted"] | None = None
    send: Send = "nothing"
    payload: bytes = b""


@dataclass(frozen=True)
class Donate(WorkerRequest[Done]):
    """A stored model's weights, for the frozen and adapted layers of the job's fresh models."""

    architecture: Header
    shapes: list[list[int | None]]
    # Whether they are for all other layers too, but for these.
    gives_all: bool = False
    fresh: Sequence[str] = ()
    payload: bytes = b""


@dataclass(frozen=True)
class Train(WorkerRequest[replies.Passed]):
    """Trains on one of the `parts` that the epoch's rows are cut into."""

    epoch: int
    seed: int
    batch_size: int
    shuffle: bool = True
    class_weights: list[float] | None = None
    # With the seed and the epoch, it decides the shuffle.
    shard: int = 0
    even_batches: bool = False
    part: int = 0
    parts: int = 1
    # In place of the recipe's.
    learning_rate: float | None = None
    recipe: Header | None = None
    # The tallies of the shards that the model has visited before this one.
    earlier: list[Tally] | None = None
    send: Send = "nothing"
    buffer: str = OUTGOING
    payload: bytes = b""


@dataclass(frozen=True)
class Evaluate(WorkerRequest[replies.Passed]):
    dataset: str
    recipe: Header | None = None
    earlier: list[Tally] | None = None
    payload: bytes = b""
    class_weights: list[float] | None = None
    # These features are taken from other rows, which the seed chooses.
    shuffled: Sequence[str] = ()
    seed: Sequence[int] = ()


@dataclass(frozen=True)
class Classify(WorkerRequest[replies.Confusion]):
    """Also leaves in `OUTGOING` each row's class, with the probability that it was given."""

    output: int


@dataclass(frozen=True)
class Rank(WorkerRequest[replies.Wins]):
    """The payload is what `Classify` left on all the workers."""

    output: int
    payload: bytes = b""


@dataclass(frozen=True)
class CountFlagged(WorkerRequest[replies.Flagged]):
    output: int
    positive: int
    # In rising order.
    thresholds: list[float]


@dataclass(frozen=True)
class Score(WorkerRequest[replies.Scores]):
    tallies: list[Tally]


@dataclass(frozen=True)
class KeepScores(WorkerRequest[Done]):
    """Has `Evaluate` keep every score of each curve, such as AUC's, besides the curve's tally."""


@dataclass(frozen=True)
class PlanCurves(WorkerRequest[replies.Stretches]):
    """Prepares one worker to follow the curves that have too many scores for an exact tally."""

    tallies: list[Tally]


@dataclass(frozen=True)
class CutCurve(WorkerRequest[Done]):
    """Leaves in `OUTGOING` a curve's points from `low` up to, but not including, `high`."""

    metric: str
    # None is no bound.
    low: float | None
    high: float | None


@dataclass(frozen=True)
class FollowCurve(WorkerRequest[replies.Scores]):
    """Gives the metric so far. The payload is what that `CutCurve` left on the other workers."""

    metric: str
    low: float | None
    high: float | None
    payload: bytes = b""


@dataclass(frozen=True)
class Remember(WorkerRequest[Done]):
    payload: bytes = b""


@dataclass(frozen=True)
class Recall(WorkerRequest[Done]):
    """Leaves the remembered state in `OUTGOING` if there is one, else the current state."""

    payload: bytes = b""


@dataclass(frozen=True)
class Predict(WorkerRequest[replies.Lines]):
    # Whether the rows came with columns to keep.
    keeps: bool


@dataclass(frozen=True)
class Embed(WorkerRequest[replies.Embedding]):
    """From here on, `Predict` gives a layer's output."""

    # None: what the last layer is given.
    layer: str | None
    as_vector: bool


@dataclass(frozen=True)
class CountUnanswered(WorkerRequest[replies.Unanswered]):
    pass


@dataclass(frozen=True)
class Export(WorkerRequest[replies.Piece]):
    notes: Header
    # The model's architecture, if the file is to leave the same axes of its inputs open.
    open_architecture: Header | None = None


@dataclass(frozen=True)
class ExportOnnx(WorkerRequest[replies.Piece]):
    notes: Header
    # As in `Export`.
    open_architecture: Header | None = None


@dataclass(frozen=True)
class ImportKeras(WorkerRequest[replies.Imported]):
    payload: bytes = b""


@dataclass(frozen=True)
class ImportMadlib(WorkerRequest[replies.Imported]):
    architecture: Header
    payload: bytes = b""


# The coordinator's helper


@dataclass(frozen=True)
class Study(WorkerRequest[Done]):
    dimensions: Header
    method: str
    trials: int
    epochs: int
    seed: int


@dataclass(frozen=True)
class Suggest(WorkerRequest[replies.Sample]):
    trial: int


@dataclass(frozen=True)
class Prune(WorkerRequest[Verdict]):
    trial: int
    epoch: int
    score: float


@dataclass(frozen=True)
class Conclude(WorkerRequest[Done]):
    trial: int
    state: str
    score: float
