"""Works out how much of a GPU's memory one worker may have."""

from __future__ import annotations

import math

from madgpu.devices.placement.cluster import Gpu, fits

# A memory cap covers the framework's allocator only. Each process's CUDA context comes on top.
CONTEXT_MB = 600
SMALLEST_LIMIT_MB = 128
# The memory that cuBLAS and cuDNN allocate is outside the cap too. These are TensorFlow's
# allowances for it, by compute capability.
_LIBRARIES_MB = {9: 1800, 8: 1536, 7: 1050, 1: 675, 0: 0}
# Outside use below this is taken for a display server or a monitoring tool, and is ignored.
NOTABLE_OUTSIDE_MB = 256


def leased_fraction(gpu: Gpu, wanted: float) -> float:
    return 1.0 if gpu.exclusive else wanted


def used_outside(gpu: Gpu) -> bool:
    return gpu.outside_mb >= NOTABLE_OUTSIDE_MB


def memory_limit(gpu: Gpu, wanted: float, load: float) -> int | None:
    """A worker's cap in MB when other leases add up to `load`, or None if there is no room."""
    fraction = leased_fraction(gpu, wanted)
    if not fits(load, fraction) or (gpu.exclusive and used_outside(gpu)):
        return None
    total = gpu.memory_mb - gpu.reserved_mb
    share = fraction * total
    granted = round(min(share, total * (1 - load) - gpu.outside_mb), 3)
    room = int(granted) - CONTEXT_MB
    if granted < share / 2 or room < SMALLEST_LIMIT_MB:
        return None
    libraries = next(mb for least, mb in _LIBRARIES_MB.items() if gpu.capability >= least)
    # The libraries' allowance takes at most half the room, or a small share would be unusable.
    return max(room - libraries, room // 2, SMALLEST_LIMIT_MB)


def obstacle(gpu: Gpu, wanted: float) -> str:
    """Why a worker could not use this GPU even if no job held it; empty if it could."""
    if gpu.taken_out_at is not None:
        return f"GPU {gpu.index} is {gpu.reason}"
    if not gpu.usable:
        return f"GPU {gpu.index} is unusable" + (f" ({gpu.reason})" if gpu.reason else "")
    if memory_limit(gpu, wanted, 0.0) is not None:
        return ""
    total = gpu.memory_mb - gpu.reserved_mb
    share = leased_fraction(gpu, wanted) * total
    needed = CONTEXT_MB + SMALLEST_LIMIT_MB
    if total < needed:
        return f"GPU {gpu.index} has {total} MB, and a worker needs {needed} MB"
    if share < needed:
        return (
            f"gpu_fraction {wanted:g} is {share:.0f} MB of GPU {gpu.index}, too little for a CUDA"
            f" context; raise it to {math.ceil(1000 * needed / total) / 1000:g} or more"
        )
    if gpu.exclusive and used_outside(gpu):
        return f"GPU {gpu.index} is in exclusive mode and a program outside the database holds it"
    return (
        f"programs outside the database hold {gpu.outside_mb} of the {gpu.memory_mb} MB of"
        f" GPU {gpu.index}, which leaves too little; stop them or lower gpu_fraction"
    )
