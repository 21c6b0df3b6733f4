"""The options that every call that uses a device takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from madgpu.model import limits
from madgpu.model.options import Rule, boolean, choice, integer, number

PLACEMENT_RULES: dict[str, Rule] = {
    "device": choice("auto", "gpu", "cpu"),
    "gpu_fraction": number(0, 1, above_low=True),
    "max_gpus": integer(1, 1_000_000),
    "same_gpu_model": boolean,
    "wait_seconds": number(0, 1_000_000_000),
    "workers": integer(1, limits.WORKERS),
    "backend": choice("tensorflow", "jax", "torch"),
}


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
    backend: str = "tensorflow"
    # These are no options, but the settings of the role that is charged for the job, and of the
    # role that it runs as, if that is another.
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
