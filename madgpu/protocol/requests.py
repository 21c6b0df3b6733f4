"""The requests that all workloads share. A request's base class says who may send it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from madgpu.protocol import replies
from madgpu.protocol.framing import PIECE_BYTES, Header
from madgpu.protocol.replies import Done, Layout, Verdict
from madgpu.protocol.typed import Answer, Reply, Request

# Names of a worker's buffers.
INCOMING, OUTGOING = "in", "out"


class Loan(NamedTuple):
    """A buffer that one worker lends to another on the same host, just before a request."""

    lender: int
    buffer: str
    into: str = INCOMING


@dataclass(frozen=True)
class SegmentRequest(Request[Answer]):
    """A request that the segment's database process answers itself."""


@dataclass(frozen=True)
class GpuRequest(SegmentRequest[Answer]):
    """A request about the host's GPUs, which involves no worker of the caller's."""


@dataclass(frozen=True)
class SuperuserRequest(GpuRequest[Answer]):
    """A request that the segment refuses unless the caller is a superuser."""


@dataclass(frozen=True)
class WorkerRequest(Request[Answer]):
    """A request that the segment passes on to its worker. A user of SQL can send any of these."""


@dataclass(frozen=True)
class ControlRequest(Request[Answer]):
    """A request that carries open files, or starts or ends a worker.

    Only the worker's own segment makes one. It is never passed on from SQL.
    """


# A host's GPUs


@dataclass(frozen=True)
class Inventory(GpuRequest[replies.HostReport]):
    hostname: str
    cores_only: bool = False
    cpu_percent: bool = False


@dataclass(frozen=True)
class Loads(GpuRequest[replies.GpuLoads]):
    pass


@dataclass(frozen=True)
class TrySettings(GpuRequest[replies.HostReport]):
    """Asks for the inventory that the host would have with these settings, which are JSON."""

    hostname: str
    settings: str


@dataclass(frozen=True)
class TakeOut(SuperuserRequest[replies.Holders]):
    """Drains the GPU that has this index or UUID, or all the host's GPUs if it is None."""

    hostname: str
    gpu: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class PutBack(SuperuserRequest[replies.Holders]):
    hostname: str
    gpu: str | None = None


@dataclass(frozen=True)
class EndWorkers(SuperuserRequest[replies.Holders]):
    """Kills the workers on these GPUs, except those of the jobs whose ids are `spared`."""

    uuids: list[str]
    spared: list[int]


@dataclass(frozen=True)
class AskFaults(GpuRequest[replies.Faults]):
    """Asks whether any of the cards that a failed job held is faulty."""

    job_id: int
    uuids: list[str]


@dataclass(frozen=True)
class ListOutages(GpuRequest[replies.OutageList]):
    pass


# The life of workers


@dataclass(frozen=True)
class Examine(SegmentRequest[replies.Checks]):
    workload: str | None
    backend: str | None
    # This is None for a coordinator that has no segments, because no job uses its GPUs.
    hostname: str | None
    # For each package that stored models need, the name of one such model.
    needed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Preload(SegmentRequest[Verdict]):
    """Has the host import the framework, so that `Start` need not wait for that.

    The verdict is no if the import has only just begun.
    """

    workload: str | None
    backend: str | None
    real_gpu: bool = False
    wait: bool = True


@dataclass(frozen=True)
class Start(SegmentRequest[Verdict]):
    """Starts a worker. The verdict is no if the GPU has been taken or is out of service."""

    hostname: str
    workload: str | None = None
    backend: str | None = None
    threads: int = 1
    # An idle worker that has this many threads may be reused too.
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
class Hold(SegmentRequest[Done]):
    """Keeps the worker, and so its lease, until the transaction ends."""

    # Whether the worker stays after a commit, until it is stopped or the connection ends.
    past_commit: bool


@dataclass(frozen=True)
class Share(SegmentRequest[Done]):
    """Gives the worker the same rows as another one of its host has."""

    lender: int
    dataset: str


@dataclass(frozen=True)
class OfferModel(SegmentRequest[Verdict]):
    """Lets the role score with this version of a model on the host.

    The verdict is no if the host does not have that version yet.
    """

    hostname: str
    ticket: str
    digest: str


@dataclass(frozen=True)
class SendModel(SegmentRequest[Done]):
    """A piece of the file that the next `OfferModel` names."""

    offset: int
    payload: bytes = b""


@dataclass(frozen=True)
class Fork(ControlRequest[replies.Forked]):
    """Asks a fork server for a worker.

    The descriptors are the worker's listening socket, its log, and its lease if it has one.
    """

    launch: Header
    environment: dict[str, str]
    # The database process that asks.
    pid: int
    descriptors: Sequence[int]


@dataclass(frozen=True)
class Claim(ControlRequest[Verdict]):
    """Takes an idle worker for a job. From then on it exits if any of the descriptors hangs up."""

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
    """Has the worker test its device or its libraries, for doctor()."""


@dataclass(frozen=True)
class Post(WorkerRequest[Done]):
    """Starts another request without waiting for it. `Collect` fetches its reply."""

    request: Header
    payload: bytes = b""

    @classmethod
    def of(cls, request: WorkerRequest[Reply]) -> Post:
        return cls(request.to_message().header)


@dataclass(frozen=True)
class Collect(WorkerRequest[Reply]):
    """Gives the posted request's reply or `Failed`. It gives `Pending` if that takes longer."""

    seconds: float


# Values that are too large for one message. `Put` sends all but the last piece, which is the
# payload of the request that uses the value.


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
    """Stores the payload as a buffer of this name."""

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
    """Writes one packet into a buffer, which will have `size` bytes when it is complete."""

    to: int
    buffer: str
    size: int
    offset: int
    payload: bytes


# Rows


@dataclass(frozen=True)
class Stream(ControlRequest[replies.RowChannel]):
    """Asks for the row buffer. One of the workload's own requests has opened the scan."""


@dataclass(frozen=True)
class Drain(WorkerRequest[Done]):
    """Empties the row buffer. The payload is a further batch."""

    payload: bytes = b""


@dataclass(frozen=True)
class FetchRows(WorkerRequest[replies.Lines]):
    """Asks for the next piece of the results. One of the workload's own requests has begun them."""


@dataclass(frozen=True)
class CountFetched(WorkerRequest[replies.Fetched]):
    pass


@dataclass(frozen=True)
class Lend(ControlRequest[replies.LentShard]):
    dataset: str


@dataclass(frozen=True)
class Adopt(ControlRequest[Done]):
    dataset: str
    layout: Layout
    spilled: bool
    descriptors: Sequence[int]
