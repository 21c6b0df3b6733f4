"""Holds the frameworks to the worker's share of its GPU, whichever of them a function imports."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from madgpu.protocol import Launch


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with a module, as soon as that module has first been imported."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions
        self._is_finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._actions[name](sys.modules[name])

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def apply(launch: Launch) -> None:
    limit_mb = launch.memory_limit_mb
    fraction = min(1.0, limit_mb / launch.memory_mb)

    def cap_torch(torch: Any) -> None:
        # This waits until CUDA starts, so a function can still fork after importing PyTorch.
        torch.cuda._lazy_call(lambda: torch._C._cuda_setMemoryFraction(fraction, 0))

    def cap_tensorflow(tf: Any) -> None:
        for gpu in tf.config.list_physical_devices("GPU"):
            capped = tf.config.LogicalDeviceConfiguration(memory_limit=limit_mb)
            tf.config.set_logical_device_configuration(gpu, [capped])

    os.environ.update(
        XLA_PYTHON_CLIENT_MEM_FRACTION=f"{fraction:.6f}",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        CUPY_GPU_MEMORY_LIMIT=str(limit_mb * 2**20),
    )
    sys.meta_path.insert(0, _AfterImport({"torch": cap_torch, "tensorflow": cap_tensorflow}))
