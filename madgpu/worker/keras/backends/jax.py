"""JAX: its device, and Keras's own loops."""

from __future__ import annotations

import os
from typing import Any

from madgpu.protocol import Launch
from madgpu.worker.keras.steps import KerasSteps

STEPS_PER_EXECUTION = 32


def open_framework(launch: Launch, use_gpu: bool) -> bool:
    if use_gpu:
        share = launch.memory_limit_mb / launch.memory_mb
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        os.environ.pop("XLA_PYTHON_CLIENT_ALLOCATOR", None)
    # Empty lets JAX choose, and fall back to the CPU.
    os.environ["JAX_PLATFORMS"] = "" if use_gpu else "cpu"
    import jax

    return [device.platform for device in jax.devices()] == ["gpu"]


def steps_for(model: Any) -> KerasSteps:
    return KerasSteps(model)
