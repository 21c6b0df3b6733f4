"""The global `task` of a user's function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Task:
    # This is "cuda", or "cpu" without a real GPU.
    device: str
    gpu_uuid: str | None
    # What the framework may allocate on the GPU. It is None without one.
    memory_mb: int | None
    threads: int
    hostname: str
    segment_id: int
    rank: int
    world_size: int
    notice: Callable[[object], None] = field(repr=False)
    # The values that the group's rows share, by column. It is empty without `group_by`.
    group: dict[str, Any] = field(default_factory=dict)
