"""A module for each of Keras's backends. Importing one does not import its framework."""

from __future__ import annotations

from typing import Protocol

from madgpu.protocol import Launch
from madgpu.worker.workloads.keras.framework.backends import jax, tensorflow, torch
from madgpu.worker.workloads.keras.framework.steps import Steps


class Backend(Protocol):
    def open_framework(self, launch: Launch, use_gpu: bool, cache: str | None) -> bool:
        """Imports the framework, and returns whether it computes on the GPU.

        `cache` is the directory for compiled code.
        """

    @property
    def STEPS(self) -> type[Steps]: ...


BACKENDS: dict[str, Backend] = {"tensorflow": tensorflow, "jax": jax, "torch": torch}
