"""Loads the framework on the assigned device, and finds out what it really got."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import sys
import uuid
from pathlib import Path

from madgpu.errors import NOT_READY, MadgpuError
from madgpu.protocol import Launch
from madgpu.protocol.replies import OpenedDevice, Tested
from madgpu.worker import compile_cache, cuda_libraries, failures
from madgpu.worker.keras import imports
from madgpu.worker.keras.backends import BACKENDS


def open_device(launch: Launch) -> OpenedDevice:
    """`problem` says why an assigned GPU is not used; the framework is then on the CPU."""
    if launch.backend is None:
        return _opened(None, None, f"Python {platform.python_version()} at {sys.executable}")
    if importlib.util.find_spec(launch.backend) is None:
        raise MadgpuError(
            f"the {launch.backend} backend is not installed for the workers; pip install "
            f"{launch.backend} on every host, or choose another backend",
            NOT_READY,
        )
    root = compile_cache.prepare(launch.cache_dir) if launch.gpu_uuid else None
    wanted = bool(launch.gpu_uuid) and not launch.simulated
    problem = _driver_problem(launch.gpu_uuid) if wanted else None
    if problem:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    use_gpu = wanted and not problem
    backend, why = BACKENDS[launch.backend], ""
    with imports.only(launch.backend):
        version = importlib.import_module(launch.backend).__version__
        identity = launch.backend, version, launch.gpu_uuid
        cache = compile_cache.for_framework(root, *identity) if root else None
        try:
            opened = backend.open_framework(launch, use_gpu, cache)
        except RuntimeError as error:
            if not use_gpu:
                raise
            opened, why = False, f" ({failures.summary(error)})"
            backend.open_framework(launch, False, None)
        importlib.import_module("keras")
    if use_gpu and not opened:
        problem = (
            f"the driver lists it, but {launch.backend} cannot open it{why}; install the "
            "framework's CUDA libraries (for TensorFlow, madgpu's cuda extra)"
        )
    versions = ", ".join(f"{m} {sys.modules[m].__version__}" for m in ("keras", launch.backend))
    return _opened(None if problem else launch.gpu_uuid or None, problem, versions)


def self_test(launch: Launch, opened: OpenedDevice) -> Tested:
    problem = opened.problem
    if launch.backend is None:
        problem = cuda_libraries.installed_clash()
    elif opened.gpu_uuid:
        from madgpu.worker.keras.self_test import first_problem

        problem = first_problem()
        problem = cuda_libraries.loaded_clash(Path("/proc/self/maps").read_text()) or problem
    else:
        from madgpu.worker.keras import custom

        return Tested(opened.versions, problem, custom.problems())
    return Tested(opened.versions, problem)


def _opened(gpu_uuid: str | None, problem: str | None, versions: str) -> OpenedDevice:
    return OpenedDevice(gpu_uuid, problem, versions, "gpu" if gpu_uuid else "cpu")


def _driver_problem(gpu_uuid: str) -> str | None:
    """Checks that CUDA shows this process one GPU, and that it is the assigned one."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the CUDA driver library (libcuda.so.1) is missing; install the NVIDIA driver"
    count, handle = ctypes.c_int(), ctypes.c_int()
    identity = ctypes.create_string_buffer(16)
    # Only the second version tells a MIG instance from its parent.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGetCount(ctypes.byref(count))
        or cuda.cuDeviceGet(ctypes.byref(handle), 0)
        or get_uuid(identity, handle)
    )
    if status:
        return f"CUDA failed with error {status}; check nvidia-smi as the server's user"
    seen = str(uuid.UUID(bytes=identity.raw))
    # Old drivers name a MIG instance by its parent and two numbers.
    if count.value != 1 or not (gpu_uuid.endswith(seen) or "/" in gpu_uuid):
        return (
            f"CUDA shows {count.value} GPUs, the first being {seen}; check what overrides "
            "CUDA_VISIBLE_DEVICES for the server's user"
        )
    return None
