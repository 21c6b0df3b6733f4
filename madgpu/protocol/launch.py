"""The settings of a worker that are fixed for its whole life."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.protocol.workload import Program


@dataclass(frozen=True)
class Launch:
    workload: str | None = None
    backend: str | None = None
    threads: int = 1
    gpu_uuid: str = ""
    simulated: bool = False
    # Whether the GPU uses the host's memory, having none of its own.
    shares_memory: bool = False
    memory_mb: int = 0
    # The worker's share of the GPU's memory, and what its framework's allocator may take of that.
    share_mb: int = 0
    memory_limit_mb: int = 0
    cache_dir: str = ""
    cache_mb: int = 0
    idle_seconds: float = 0

    @property
    def program(self) -> Program:
        return Program(self.workload, self.backend)
