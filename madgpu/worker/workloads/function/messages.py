"""What the database asks of a worker that runs a function, in the order in which it asks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.protocol.replies import Done
from madgpu.protocol.requests import ControlRequest, WorkerRequest
from madgpu.protocol.typed import Reply
from madgpu.worker.workloads.function.fields import Extent, Field


@dataclass(frozen=True)
class DefineFunction(ControlRequest[Done]):
    """The only message that carries code. The worker's own segment reads it from the catalog."""

    name: str
    body: str
    # The first parameter takes the batches.
    parameters: list[str]
    # The address at which the coordinator reaches this segment, if it does so over a network.
    address: str | None


@dataclass(frozen=True)
class OpenBatches(WorkerRequest[Done]):
    """Opens the scan. A row's fields are a record of `keys`, if there are any, and of `columns`."""

    marker: str
    columns: Sequence[Field]
    keys: Sequence[Field]


@dataclass(frozen=True)
class Received(Reply):
    rows: int
    groups: int
    extents: Sequence[Extent]


@dataclass(frozen=True)
class CloseBatches(WorkerRequest[Received]):
    pass


@dataclass(frozen=True)
class Rendezvous(Reply):
    address: str
    port: int


@dataclass(frozen=True)
class ChooseRendezvous(WorkerRequest[Rendezvous]):
    """Asks the first rank of a distributed program where the others can meet it."""

    # This is None if all workers share a host.
    hostname: str | None


@dataclass(frozen=True)
class RunFunction(WorkerRequest[Done]):
    """Calls the function for each group that the worker has, or gets later. It must be posted.

    Without `group_by`, all of a worker's rows are one group.
    """

    # Each argument after the batches, as a field and a record of that one field in hexadecimal.
    arguments: Sequence[tuple[Field, str]]
    results: Sequence[Field]
    extents: Sequence[Extent]
    batch_rows: int | None
    skips_errors: bool
    hostname: str
    segment_id: int
    rank: int
    world_size: int
    # The address and the port, for a distributed program.
    rendezvous: Sequence[Any] | None


@dataclass(frozen=True)
class Activity(Reply):
    # Whether the worker is in a call of the function, or has groups that wait for one.
    is_busy: bool
    queued: int
    # The groups that have ended, including those that were skipped.
    done: int
    # The results that wait to be fetched, and how many pieces have been fetched.
    result_bytes: int
    fetched: int
    # These are new since the last report.
    notices: list[str]
    skipped: list[str]


@dataclass(frozen=True)
class ReportActivity(WorkerRequest[Activity]):
    """The reply comes once the coordinator has something to do, or after this many seconds.

    If the function has failed, the reply is its error.
    """

    seconds: float


@dataclass(frozen=True)
class GivenGroups(Reply):
    groups: int
    is_last: bool


@dataclass(frozen=True)
class GiveGroups(WorkerRequest[GivenGroups]):
    """Takes groups out of the queue, and puts the next part of their rows in the outgoing buffer.

    It is repeated with a count of zero until the last part has gone.
    """

    count: int


@dataclass(frozen=True)
class TakeGroups(WorkerRequest[Done]):
    """The payload is such a part. The groups join the queue with the last one."""

    is_last: bool
    payload: bytes = b""


# A worker's results are fetched once they have this size, or the worker has nothing more to do.
FETCHED_BYTES = 2 * 2**20
