"""A workload that uses CUDA's driver alone, so that it runs on the stand-in."""

from dataclasses import dataclass

from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.workload import Workload

WORKLOAD = Workload()


@dataclass(frozen=True)
class UseCuda(WorkerRequest):
    # The worker goes on for as long as this file exists.
    while_exists: str = ""
    # The text of an error that the worker then raises, as a user's own bug would.
    bug: str = ""
    # Whether an error ends the whole process, as many do in TensorFlow.
    aborts: bool = False
