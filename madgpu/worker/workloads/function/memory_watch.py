"""Ends a function that takes much more of its GPU's memory than its share, as NVML reports it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

import pynvml

from madgpu.common.errors import OUT_OF_MEMORY, MadgpuError
from madgpu.protocol import Launch
from madgpu.worker.lifetime import descendants

_SECONDS = 0.5
# A framework's libraries allocate outside its cap, so a worker may exceed its share by this factor.
_TOLERANCE = 1.25


def _watch(launch: Launch, fail: Callable[[MadgpuError], None]) -> None:
    # A card that does not report its processes cannot be watched.
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(launch.gpu_uuid)
        while True:
            own = {os.getpid(), *descendants(os.getpid())}
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            used_mb = sum(each.usedGpuMemory or 0 for each in processes if each.pid in own) >> 20
            if used_mb > _TOLERANCE * launch.share_mb:
                message = (
                    f"the function took {used_mb} MB of {launch.gpu_uuid}, but its share is "
                    f"{launch.share_mb} MB; raise gpu_fraction, or lower batch_rows"
                )
                return fail(MadgpuError(message, OUT_OF_MEMORY))
            time.sleep(_SECONDS)


def start(launch: Launch, fail: Callable[[MadgpuError], None]) -> None:
    if _TOLERANCE * launch.share_mb < launch.memory_mb:
        threading.Thread(target=_watch, args=(launch, fail), daemon=True).start()
