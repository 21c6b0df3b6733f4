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


@dataclass(frozen=True)
class Placement:
    device: str = "auto"
    gpu_fraction: float = 1.0
    max_gpus: int | None = None
    same_gpu_model: bool = False
    wait_seconds: float | None = None
    workers: int = 1
    backend: str = "tensorflow"
    # No option, but the role's setting.
    role_max_gpus: int | None = None

    @property
    def gpu_limit(self) -> int | None:
        return min((n for n in (self.max_gpus, self.role_max_gpus) if n is not None), default=None)

    @classmethod
    def from_options(cls, parsed: Mapping[str, Any]) -> Placement:
        return cls(**{key: parsed[key] for key in PLACEMENT_RULES if key in parsed})
