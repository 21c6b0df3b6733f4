"""The workload that runs a user's own function over rows, for `madgpu.apply`."""

from __future__ import annotations

from madgpu.protocol.workload import Packages, Program, Workload


class Function(Workload):
    def environment(
        self, backend: str | None, real_gpu: bool, packages: Packages
    ) -> dict[str, str]:
        # Arrow's allocator would start a thread on import, and the fork server could not be forked.
        return {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


WORKLOAD = Function()
PROGRAM = Program("function")
