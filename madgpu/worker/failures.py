"""Turns whatever a request raised into an error that names the remedy."""

from __future__ import annotations

import errno
import re

from madgpu import errors
from madgpu.errors import MadgpuError


def explain(error: BaseException) -> MadgpuError:
    if isinstance(error, MadgpuError):
        return error
    text = " ".join(re.sub(r"\x1b\[\d+m|\0", "", str(error)).split())
    if len(text) > 900:
        text = f"{text[:300]} ... {text[-600:]}"
    kind = type(error).__name__
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return MadgpuError(
            f"the worker's cache disk is full ({error.strerror}); free some space, "
            "raise cache_mb, or give madgpu install another --cache-dir",
            errors.DISK_FULL,
        )
    if isinstance(error, MemoryError) or re.search(
        "ResourceExhausted|RESOURCE_EXHAUSTED|OutOfMemory|can't allocate memory", kind + text
    ):
        return MadgpuError(
            "the worker ran out of memory; lower batch_size or the size of the model, "
            f"or raise gpu_fraction ({text[-200:]})",
            errors.OUT_OF_MEMORY,
        )
    return MadgpuError(f"the worker failed with {kind}: {text}", errors.WORKER_FAILED)
