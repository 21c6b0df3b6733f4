"""Loads the framework on the assigned device, and finds out what it really got."""

from __future__ import annotations

import ctypes
import importlib.util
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
    """`problem` says why an assigned GPU is not used.

    Such a worker cannot compute at all, because a framework chooses its device only once.
    """
    if launch.backend is None:
        return _opened(None, None, f"Python {platform.python_version()} at {sys.executable}")
    if importlib.util.find_spec(launch.backend) is None:
        raise MadgpuError(
            f"the {launch.backend} backend is not installed for the workers; pip install "
            f"{launch.backend} on every host, or choose another backend",
            NOT_READY,
        )
    root = compile_cache.prepare(launch.cache_dir) if launch.gpu_uuid else None
    use_gpu = bool(launch.gpu_uuid) and not launch.simulated
    problem = _driver_problem(launch.gpu_uuid) if use_gpu else None
    with imports.only(launch.backend):
        version = importlib.import_module(launch.backend).__version__
        identity = launch.backend, version, launch.gpu_uuid
        cache = compile_cache.for_framework(root, *identity) if root else None
        if use_gpu:
            problem = problem or _framework_problem(launch.backend, launch, cache)
        else:
            BACKENDS[launch.backend].open_framework(launch, False, cache)
        if problem:
            return _opened(None, problem, f"{launch.backend} {version}")
        versions = (
            f"keras {importlib.import_module('keras').__version__}, {launch.backend} {version}"
        )
    return _opened(launch.gpu_uuid or None, None, versions)


def _framework_problem(backend: str, launch: Launch, cache: str | None) -> str | None:
    try:
        if BACKENDS[backend].open_framework(launch, True, cache):
            return None
        why = ""
    except Exception as error:  # Each framework has its own classes.
        why = f" ({type(error).__name__}: {failures.summary(error)})"
    return (
        f"the driver lists it, but {backend} cannot open it{why}; install the framework's CUDA "
        "libraries: madgpu's cuda extra for TensorFlow, or its jax-cuda extra for JAX"
    )


def inherited_driver_fails(launch: Launch) -> bool:
    """Whether a forked worker needs a new interpreter to use its GPU.

    Some frameworks load CUDA's driver when they are imported, which does no harm. But a driver
    that the fork server has also started refuses to start again in a fork.
    """
    if launch.simulated or not launch.gpu_uuid:
        return False
    if b"/libcuda.so" not in Path("/proc/self/maps").read_bytes():
        return False
    compile_cache.prepare(launch.cache_dir)
    return _driver_problem(launch.gpu_uuid) is not None


def self_test(launch: Launch, opened: OpenedDevice) -> Tested:
    problem = opened.problem
    if launch.backend is None:
        problem = cuda_libraries.installed_clash()
    elif opened.gpu_uuid:
        from madgpu.worker.keras.self_test import first_problem

        problem = first_problem()
        problem = cuda_libraries.loaded_clash(Path("/proc/self/maps").read_text()) or problem
    elif not problem:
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
