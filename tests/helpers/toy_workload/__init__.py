from dataclasses import dataclass

from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.workload import Workload

WORKLOAD = Workload()


@dataclass(frozen=True)
class OpenNumbers(WorkerRequest):
    marker: str


@dataclass(frozen=True)
class SumNumbers(WorkerRequest):
    pass
