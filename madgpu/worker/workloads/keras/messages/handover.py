"""Messages that copy a dataset from one worker to another, a part at a time."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.replies import Done, Layout
from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.typed import Reply

# The buffer that has the part, in both workers.
PART = "rows to hand over"


@dataclass(frozen=True)
class PackedRows(Reply):
    layout: Layout
    # The row at which the next part starts, or None if this part is the last.
    next_start: int | None


@dataclass(frozen=True)
class PackRows(WorkerRequest[PackedRows]):
    """Leaves the dataset's rows from `start` on in `PART`, as many as make one part."""

    dataset: str
    start: int


@dataclass(frozen=True)
class TakeRows(WorkerRequest[Done]):
    """Appends the rows in `PART` to a new dataset, which is complete after the last part."""

    dataset: str
    layout: Layout
    is_last: bool
