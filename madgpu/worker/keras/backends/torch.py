"""PyTorch: its device, and Keras's own loops."""

from __future__ import annotations

import os
from typing import Any

from madgpu.protocol import Launch
from madgpu.worker.keras.steps import KerasSteps

STEPS_PER_EXECUTION = 1


def open_framework(launch: Launch, use_gpu: bool) -> bool:
    import torch

    torch.set_num_threads(launch.threads)
    opened = use_gpu and torch.cuda.is_available() and torch.cuda.device_count() == 1
    os.environ["KERAS_TORCH_DEVICE"] = "cuda" if opened else "cpu"
    if opened:
        torch.cuda.set_per_process_memory_fraction(launch.memory_limit_mb / launch.memory_mb)
        torch.ones(2, device="cuda")
    return bool(opened)


def steps_for(model: Any) -> KerasSteps:
    return KerasSteps(model)
