"""The planner's view of a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

# A segment may have several workers in one job. The first has the segment's id, and each further
# one has an id that is this much higher.
WORKER_ID_STEP = 100_000

# The states of a GPU. A drained one is called draining for as long as jobs still hold it.
OK, DRAINING, DRAINED, FAULTY = "ok", "draining", "drained", "faulty"


def segment_of(worker: int) -> int:
    return worker if worker < 0 else worker % WORKER_ID_STEP


def fits(load: float, fraction: float) -> bool:
    """Whether a GPU has room for one more share. Ten tenths must fit, whatever the rounding."""
    return load + fraction <= 1 + 1e-9


@dataclass(frozen=True)
class Segment:
    """A primary segment, or a local worker that stands in for one on PostgreSQL.

    The planner gives each one a device. So a further worker of a segment is listed as a segment of
    its own, with the worker's id as `content`.
    """

    content: int
    hostname: str

    def worker(self, number: int) -> Segment:
        """This segment's worker of this number. The first is number 0."""
        return Segment(self.content + number * WORKER_ID_STEP, self.hostname)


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
    # The reason why the GPU is unusable, or what is special about it.
    reason: str = ""
    # The part of memory_mb that the driver keeps for itself.
    reserved_mb: int = 0
    # The major compute capability. It is 0 for a GPU that is simulated or only described.
    capability: int = 0
    # Whether the GPU uses the host's memory, having none of its own.
    shares_memory: bool = False
    # The UUID of a MIG instance's card. It is empty for a whole card.
    card_uuid: str = ""
    state: str = OK
    # When the GPU was drained or found faulty, in seconds since 1970.
    taken_out_at: float | None = None
    # The remaining fields are what NVML says of the card's health. The temperature is in Celsius.
    temperature: int | None = None
    power_watts: float | None = None
    # The uncorrected memory errors since the driver was loaded, and the rows that have ever been
    # remapped because of such errors.
    ecc_errors: int | None = None
    remapped_rows: int = 0
    # What slows the card down, in words.
    throttling: str = ""
    # A fault that the card reports now.
    fault: str = ""

    @property
    def card(self) -> str:
        """The UUID of the physical GPU."""
        return self.card_uuid or self.uuid


@dataclass(frozen=True)
class Host:
    cores: int
    gpus: tuple[Gpu, ...] = ()
    reserve_cores: int = 0
    # The reason why the host lists no GPU.
    reason: str = ""
    # The NVIDIA driver's version, if one answered.
    driver: str = ""
    max_cpu_workers: int | None = None
    # The number of workers, with or without a GPU, that fit in the host's memory.
    max_workers: int | None = None
    memory_mb: int | None = None
    # The memory for each worker's rows.
    cache_mb: int | None = None
    # A text that changes whenever one of the host's GPUs leaves service or returns to it.
    outages: str = ""

    def with_loads(self, loads: Mapping[str, float]) -> Host:
        """A copy of this host whose GPUs have the given loads, which are keyed by UUID."""
        gpus = tuple(replace(gpu, load=loads.get(gpu.uuid, 0.0)) for gpu in self.gpus)
        return replace(self, gpus=gpus)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "gpus": [dict(vars(gpu)) for gpu in self.gpus]}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Host:
        return cls(**{**fields, "gpus": tuple(Gpu(**gpu) for gpu in fields["gpus"])})
