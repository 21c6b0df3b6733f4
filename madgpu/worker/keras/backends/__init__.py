"""A module for each of Keras's backends. Importing one does not import its framework."""

from __future__ import annotations

from typing import Any, Protocol

from madgpu.protocol import Launch
from madgpu.worker.keras.backends import jax, tensorflow, torch
from madgpu.worker.keras.steps import Objective, Steps


class Backend(Protocol):
    def open_framework(self, launch: Launch, use_gpu: bool) -> bool:
        """Imports it, and says whether it computes on the GPU."""

    def steps_for(self, model: Any, optimizer: Any, objective: Objective) -> Steps: ...


BACKENDS: dict[str, Backend] = {"tensorflow": tensorflow, "jax": jax, "torch": torch}
