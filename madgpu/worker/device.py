"""Loads the framework on the assigned device, and finds out what it really got."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import sys
import uuid

from madgpu.errors import NOT_READY, MadgpuError
from madgpu.protocol import Header, Launch
from madgpu.worker.keras import imports


def open_device(launch: Launch) -> Header:
    """`problem` says why an assigned GPU is not used; the framework is then on the CPU."""
    if launch.backend is None:
        return _opened(None, None, f"Python {platform.python_version()} at {sys.executable}")
    if importlib.util.find_spec(launch.backend) is None:
        raise MadgpuError(
            f"the {launch.backend} backend is not installed for the workers; pip install "
            f"{launch.backend} on every host, or choose another backend",
            NOT_READY,
        )
    wanted = bool(launch.gpu_uuid) and not launch.simulated
    problem = _driver_problem(launch.gpu_uuid) if wanted else None
    if problem:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    use_gpu = wanted and not problem
    with imports.only(launch.backend):
        opened = _OPENERS[launch.backend](launch, use_gpu)
        importlib.import_module("keras")
    if use_gpu and not opened:
        problem = (
            f"the driver lists it, but {launch.backend} cannot open it; install the framework's "
            "CUDA libraries (for TensorFlow, madgpu's cuda extra)"
        )
    versions = ", ".join(f"{m} {sys.modules[m].__version__}" for m in ("keras", launch.backend))
    return _opened(None if problem else launch.gpu_uuid or None, problem, versions)


def _opened(gpu_uuid: str | None, problem: str | None, versions: str) -> Header:
    device = "gpu" if gpu_uuid else "cpu"
    return {"device": device, "gpu_uuid": gpu_uuid, "problem": problem, "versions": versions}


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


def _open_tensorflow(launch: Launch, use_gpu: bool) -> bool:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(launch.threads)
    tf.config.threading.set_inter_op_parallelism_threads(min(2, launch.threads))
    gpus = tf.config.list_physical_devices("GPU") if use_gpu else []
    if len(gpus) != 1:
        tf.config.set_visible_devices([], "GPU")
        return False
    cap = tf.config.LogicalDeviceConfiguration(memory_limit=launch.memory_limit_mb)
    tf.config.set_logical_device_configuration(gpus[0], [cap])
    return "GPU" in (tf.ones(2) + 1).device


def _open_jax(launch: Launch, use_gpu: bool) -> bool:
    if use_gpu:
        share = launch.memory_limit_mb / launch.memory_mb
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        os.environ.pop("XLA_PYTHON_CLIENT_ALLOCATOR", None)
    # Empty lets JAX choose, and fall back to the CPU.
    os.environ["JAX_PLATFORMS"] = "" if use_gpu else "cpu"
    import jax

    return [device.platform for device in jax.devices()] == ["gpu"]


def _open_torch(launch: Launch, use_gpu: bool) -> bool:
    import torch

    torch.set_num_threads(launch.threads)
    opened = use_gpu and torch.cuda.is_available() and torch.cuda.device_count() == 1
    os.environ["KERAS_TORCH_DEVICE"] = "cuda" if opened else "cpu"
    if opened:
        torch.cuda.set_per_process_memory_fraction(launch.memory_limit_mb / launch.memory_mb)
        torch.ones(2, device="cuda")
    return bool(opened)


_OPENERS = {"tensorflow": _open_tensorflow, "jax": _open_jax, "torch": _open_torch}
