"""The options that every call that uses a device takes."""

from __future__ import annotations

from madgpu.common import limits
from madgpu.common.options import Rule, boolean, choice, integer, number

PLACEMENT_RULES: dict[str, Rule] = {
    "device": choice("auto", "gpu", "cpu"),
    "gpu_fraction": number(0, 1, above_low=True),
    "max_gpus": integer(1, 1_000_000),
    "same_gpu_model": boolean,
    "wait_seconds": number(0, 1_000_000_000),
    "workers": integer(1, limits.WORKERS),
}
