"""Turns whatever a request raised into an error that names the remedy."""

from __future__ import annotations

import contextlib
import errno
import os
import re

from madgpu.common import errors
from madgpu.common.cuda_errors import find_cuda_error
from madgpu.common.errors import MadgpuError

_OUT_OF_MEMORY = re.compile(
    "MemoryError|ResourceExhausted|RESOURCE_EXHAUSTED|OutOfMemory|OUT_OF_MEMORY|_ALLOC_FAILED"
    "|can't allocate memory|[Oo]ut of memory|Dst tensor is not initialized"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MadgpuError):
        return error.sqlstate == errors.OUT_OF_MEMORY
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return bool(_OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"))


def log_cuda_error(failure: BaseException | str | None) -> bool:
    """Returns whether the failure is a CUDA error, and if so writes it to the worker's output.

    The GPU's monitor looks for it there, and then tests the card.
    """
    line = find_cuda_error(f"{failure}\n{getattr(failure, '__cause__', None)}")
    if line:
        with contextlib.suppress(OSError):
            os.write(2, f"\n{line}\n".encode(errors="replace"))
    return line is not None


def summary(error: BaseException) -> str:
    text = " ".join(re.sub(r"\x1b\[\d+m|\0", "", str(error)).split())
    return text if len(text) <= 900 else f"{text[:300]} ... {text[-600:]}"


def explain(error: BaseException) -> MadgpuError:
    if isinstance(error, MadgpuError):
        return error
    kind, text = type(error).__name__, summary(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return MadgpuError(
            f"the worker's cache disk is full ({error.strerror}); free some space, "
            "raise cache_mb, or give madgpu install another --cache-dir",
            errors.DISK_FULL,
        )
    if is_out_of_memory(error):
        return MadgpuError(
            "the worker ran out of memory; lower batch_size or the size of the model, "
            f"or raise gpu_fraction ({text[-200:]})",
            errors.OUT_OF_MEMORY,
        )
    return MadgpuError(f"the worker failed with {kind}: {text}", errors.WORKER_FAILED)
