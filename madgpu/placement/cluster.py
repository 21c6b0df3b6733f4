"""The planner's view of a cluster."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """An acting primary, or a local worker that plays the part of one."""

    content: int
    hostname: str


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory_mb: int
    memory_used_mb: int = 0
    utilization: int | None = None
    # The sum of the fractions that jobs have leased.
    load: float = 0.0
    # Memory that programs outside the database hold.
    outside_mb: int = 0
    usable: bool = True
    exclusive: bool = False
    simulated: bool = False
    # Why it is unusable, or what is special about it.
    reason: str = ""


@dataclass(frozen=True)
class Host:
    cores: int
    gpus: tuple[Gpu, ...] = ()
    reserve_cores: int = 0
    # Why the host lists no GPU.
    reason: str = ""
