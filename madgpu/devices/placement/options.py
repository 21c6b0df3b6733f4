"""What a job asks of the devices: its options, and the limits of its roles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from madgpu.common.placement_options import PLACEMENT_RULES


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


@dataclass(frozen=True)
class Placement:
    device: str = "auto"
    gpu_fraction: float = 1.0
    max_gpus: int | None = None
    same_gpu_model: bool = False
    wait_seconds: float | None = None
    workers: int = 1
    # These two are not options of the job. They are the max_gpus settings of the role that is
    # charged for it, and of the role that it runs as, if that is another role.
    role_max_gpus: int | None = None
    acting_max_gpus: int | None = None

    @property
    def roles_gpu_limit(self) -> int | None:
        return _least(self.role_max_gpus, self.acting_max_gpus)

    @property
    def gpu_limit(self) -> int | None:
        return _least(self.max_gpus, self.roles_gpu_limit)

    @classmethod
    def from_options(cls, parsed: Mapping[str, Any]) -> Placement:
        return cls(**{key: parsed[key] for key in PLACEMENT_RULES if key in parsed})
