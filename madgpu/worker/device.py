"""Has the workload open the assigned device, and finds out what it really got."""

from __future__ import annotations

import ctypes
import uuid
from dataclasses import replace
from pathlib import Path

from madgpu.protocol import Launch
from madgpu.protocol.replies import OpenedDevice, Tested
from madgpu.worker import compile_cache, cuda_libraries
from madgpu.worker.runtime import runtime_of


def open_device(launch: Launch) -> OpenedDevice:
    """Opens the worker's device. The reply's `problem` says why an assigned GPU is not used.

    Such a worker cannot compute at all, because a framework chooses its device only once.
    """
    cache_root = compile_cache.prepare(launch.cache_dir) if launch.gpu_uuid else None
    # A worker without a workload only holds its lease, and leaves the GPU to another program.
    use_gpu = bool(launch.gpu_uuid and launch.workload) and not launch.simulated
    versions, problem = "", _driver_problem(launch.gpu_uuid) if use_gpu else None
    if not problem:
        versions, problem = runtime_of(launch.workload).open_device(launch, use_gpu, cache_root)
    gpu_uuid = None if problem else launch.gpu_uuid or None
    return OpenedDevice(gpu_uuid, problem, versions, "gpu" if gpu_uuid else "cpu")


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
    if opened.problem:
        return Tested(opened.versions, opened.problem)
    tested = runtime_of(launch.workload).self_test(opened)
    clash = opened.gpu_uuid and cuda_libraries.loaded_clash(Path("/proc/self/maps").read_text())
    return replace(tested, problem=clash) if clash else tested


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
