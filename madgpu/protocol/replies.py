"""What segments and workers answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.protocol.framing import Header
from madgpu.protocol.typed import Reply

# The counters behind the loss and the metrics, which add up over chunks and shards. The first two
# are the sum of the rows' losses, and the number of rows.
Tally = list[float]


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
class OpenedDevice(Reply):
    gpu_uuid: str | None
    # Why the assigned GPU is not used.
    problem: str | None
    versions: str
    device: str


@dataclass(frozen=True)
class RowChannel(Reply):
    """What a scan needs to write rows. The descriptor is the row buffer's."""

    width: int
    vocabularies: list[list[str | None]]
    has_text: bool
    descriptors: Sequence[int]


@dataclass(frozen=True)
class RowCounts(Reply):
    rows: int
    held_out: int
    incomplete: int
    # Rows of a class that the model does not have.
    unseen: int
    spilled: bool
    # By column: `counts` of its classes, or its `mean` and `variance`.
    columns: dict[str, Header]


@dataclass(frozen=True)
class LentShard(Reply):
    """The descriptors are those of its rows and of its positions."""

    width: int
    spilled: bool
    descriptors: Sequence[int]


@dataclass(frozen=True)
class Piece(Reply):
    """Part of a value of `size` bytes. In any reply but that to `Get`, it is the first part."""

    size: int
    payload: bytes


@dataclass(frozen=True)
class Built(Piece):
    weights_bytes: int
    # See `worker.merging.WeightedMean`.
    layout: Header


@dataclass(frozen=True)
class Passed(Piece):
    """A pass over a shard, to train or to evaluate."""

    tally: Tally
    seconds: float
    weights_bytes: int
    # Only if the request had `earlier`: the sum of both tallies, and its scores.
    total: Tally
    loss: float | None
    metrics: Header


@dataclass(frozen=True)
class Scores(Reply):
    loss: float | None
    metrics: Header


@dataclass(frozen=True)
class Imported(Piece):
    output_shapes: list[list[int | None]]
    architecture: Header
    compile: Header | None
    notes: object


@dataclass(frozen=True)
class Lines(Reply):
    """Literals of the output table's rows, with zero bytes between them. Empty after the last."""

    payload: bytes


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
