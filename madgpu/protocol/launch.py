"""What is fixed for the life of a worker."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    # None: a helper that samples trials, and loads no framework.
    backend: str | None
    threads: int = 1
    gpu_uuid: str = ""
    simulated: bool = False
    # The GPU has no memory of its own.
    shares_memory: bool = False
    memory_mb: int = 0
    memory_limit_mb: int = 0
    cache_dir: str = ""
    cache_mb: int = 0
    idle_seconds: float = 0
