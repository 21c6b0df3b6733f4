"""The replies that all workloads share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from madgpu.protocol.framing import Header
from madgpu.protocol.typed import Reply

# How a workload has laid out its rows. Only that workload looks inside.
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
    # The host's inventory is out of date if this differs from its `outages`.
    outages: str


@dataclass(frozen=True)
class Holders(Reply):
    """The devices that a request has named, and the leases on them."""

    uuids: list[str]
    leases: list[Header]


@dataclass(frozen=True)
class Faults(Reply):
    by_uuid: dict[str, str]
    # Whether a card is still being checked.
    is_pending: bool


@dataclass(frozen=True)
class OutageList(Reply):
    outages: list[Header]


@dataclass(frozen=True)
class Checks(Reply):
    checks: list[Header]


@dataclass(frozen=True)
class Forked(Reply):
    pid: int


@dataclass(frozen=True)
class Exited(Reply):
    # This is negative if a signal ended the worker.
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
    # For each allowed package, what is wrong with it, or None.
    packages: dict[str, str | None] = field(default_factory=dict)
    # What was computed on the GPU, as the end of a sentence.
    computed: str = ""


@dataclass(frozen=True)
class RowChannel(Reply):
    """Carries the descriptor of the row buffer."""

    descriptors: Sequence[int]


@dataclass(frozen=True)
class LentShard(Reply):
    """Carries two descriptors: the file of the shard's rows, and the file of their order."""

    layout: Layout
    spilled: bool
    descriptors: Sequence[int]


@dataclass(frozen=True)
class Piece(Reply):
    """Part of a value of `size` bytes. It is the first part, unless it answers a `Get`."""

    size: int
    payload: bytes


@dataclass(frozen=True)
class LentBuffer(Reply):
    descriptors: Sequence[int]


class Packet(NamedTuple):
    """A range of one worker's buffer, on its way to the offset `at` of another worker's buffer."""

    to: int
    buffer: str
    start: int
    length: int
    into: str
    at: int
    # The size of the whole buffer `into`.
    size: int


@dataclass(frozen=True)
class Outbox(Reply):
    packets: list[Packet]


@dataclass(frozen=True)
class Lines(Reply):
    """Result rows as literals, with zero bytes between them. It is empty when none are left."""

    payload: bytes


@dataclass(frozen=True)
class Fetched(Reply):
    """How many pieces of the results have been fetched, and whether there are no more."""

    pieces: int
    finished: bool


@dataclass(frozen=True)
class Pending(Reply):
    pass


@dataclass(frozen=True)
class Failed(Reply):
    """A posted request's failure. It is not raised, because a search goes on when a trial fails."""

    cause: str
