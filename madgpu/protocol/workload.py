"""The seam between giving out devices and the work that runs on them.

A workload is a folder of `worker/workloads/`, and is known by that folder's name. It has two parts:

- `__init__.py` has `WORKLOAD`, a `Workload`. Database processes import it and the workload's
  messages, so those use the standard library alone.
- `runtime.py` has `RUNTIME`, a subclass of `worker.runtime.Runtime`. Only workers import it.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from madgpu.common.errors import MadgpuError
from madgpu.common.options import choice

PACKAGE = "madgpu.worker.workloads"

# What `madgpu install --allow-package` has recorded, by package.
Packages = Mapping[str, Mapping[str, str]]


class Workload:
    """What a database process must know of a kind of work to start its workers."""

    # The frameworks that it can run on. It is empty if there is nothing to choose.
    backends: ClassVar[tuple[str, ...]] = ()

    def environment(
        self, backend: str | None, real_gpu: bool, packages: Packages
    ) -> dict[str, str]:
        """The variables that must be set before the workload's libraries are imported."""
        return {}


@functools.cache
def _names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)]


def _find(name: str | None) -> Workload:
    if name is None:
        return Workload()
    folder = choice(*_names())("workload", name)
    found: Workload = importlib.import_module(f"{PACKAGE}.{folder}").WORKLOAD
    return found


class Program(NamedTuple):
    """What a worker runs. Without a workload it serves only the requests that all workers share."""

    workload: str | None = None
    backend: str | None = None

    def checked(self) -> Program:
        """Any user can send a request by hand, so its names may be anything."""
        if backends := _find(self.workload).backends:
            choice(*backends)("backend", self.backend)
        elif self.backend is not None:
            raise MadgpuError('"backend" must be left out, because this workload has none')
        return self

    def environment(self, real_gpu: bool, packages: Packages) -> dict[str, str]:
        return _find(self.workload).environment(self.backend, real_gpu, packages)
