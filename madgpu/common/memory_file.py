"""A file that lives in memory and has no name, so nothing is left of it after a crash."""

from __future__ import annotations

import ctypes
import os
import platform

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError

_SYSTEM_CALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_CLOSE_ON_EXEC = 1


def create(purpose: str) -> int:
    """Returns the new file's descriptor. `purpose` is the name that /proc shows."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(purpose)
    # A Python built for an old C library lacks that function: conda's, and those of RHEL 7.
    if platform.machine() not in _SYSTEM_CALLS:
        raise MadgpuError(
            "this Python has no os.memfd_create; use one built against glibc 2.27 or later",
            NOT_SUPPORTED,
        )
    number = ctypes.c_long(_SYSTEM_CALLS[platform.machine()])
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(number, purpose.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)
