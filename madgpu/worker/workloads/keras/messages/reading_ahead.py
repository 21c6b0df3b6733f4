"""How a worker gets the rows that a reader took in while the framework was being imported."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.framing import Header
from madgpu.protocol.replies import Done
from madgpu.protocol.requests import WorkerRequest


@dataclass(frozen=True)
class TakeOver(WorkerRequest[Done]):
    """Treats a dataset that `Share` has brought as if the worker had read and sealed it itself."""

    dataset: str
    encoding: Header
