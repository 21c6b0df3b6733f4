"""A workload's part of a worker. `protocol/workload.py` describes the other part."""

from __future__ import annotations

import importlib
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from madgpu.protocol import Launch, workload
from madgpu.protocol.replies import OpenedDevice, Tested
from madgpu.worker import cuda_libraries
from madgpu.worker.handlers import Handler
from madgpu.worker.job import Job


class Framework(NamedTuple):
    """What came of opening a device."""

    versions: str
    # Why the framework cannot use the GPU that it was given.
    problem: str | None = None


class Runtime:
    """The class prepares the process. An instance holds the workload's state for one job."""

    # Whether its workers may leave processes behind, which the fork server must then find and end.
    leaves_children: ClassVar[bool] = False

    @classmethod
    def preload(cls, backend: str | None) -> None:
        """Imports libraries in the fork server. It must open no device, and start no thread."""

    @classmethod
    def open_device(cls, launch: Launch, use_gpu: bool, cache_root: Path | None) -> Framework:
        """With `use_gpu`, CUDA shows the process its one GPU. `cache_root` is for compiled code."""
        return Framework(f"Python {platform.python_version()} at {sys.executable}")

    @classmethod
    def self_test(cls, opened: OpenedDevice) -> Tested:
        """For doctor(). It is called only if the device has opened."""
        return Tested(opened.versions, cuda_libraries.installed_clash())

    def __init__(self, job: Job) -> None:
        self.job = job

    def handlers(self) -> Sequence[Handler]:
        """There is one for each of the workload's own requests."""
        return ()


def runtime_of(name: str | None) -> type[Runtime]:
    if name is None:
        return Runtime
    found: type[Runtime] = importlib.import_module(f"{workload.PACKAGE}.{name}.runtime").RUNTIME
    return found
