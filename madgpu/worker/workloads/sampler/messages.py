"""The messages that a search sends to the sampler."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.framing import Header
from madgpu.protocol.replies import Done, Verdict
from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.typed import Reply


@dataclass(frozen=True)
class Sample(Reply):
    point: Header


@dataclass(frozen=True)
class Study(WorkerRequest[Done]):
    dimensions: Header
    method: str
    trials: int
    epochs: int
    seed: int


@dataclass(frozen=True)
class Suggest(WorkerRequest[Sample]):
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
