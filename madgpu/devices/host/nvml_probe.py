"""A child process that asks NVML about each GPU, from the index given as its argument.

It writes one JSON object a line as it goes, so that the parent knows which GPU it hung or died on:

    {"failure": reason}                  NVML did not start; nothing follows
    {"count": n, "driver": version}
    {"identity": {uuid, name}}           the GPU now being read
    {"devices": [fields, ...]}           that GPU, or its MIG instances
"""

from __future__ import annotations

import json
import os
import resource
import sys
import threading
from typing import Any, Callable

import pynvml

from madgpu.devices.host import nvml_health

_MB = 2**20
# This is `placement.cluster.FAULTY`. Importing that module would slow every probe down.
_FAULTY = "faulty"
# If the driver does not report a compute capability, assume the one that needs the most memory.
_NEWEST = 9
_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "the NVIDIA driver is not loaded; load its kernel module, and check with nvidia-smi"
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "version mismatch between the loaded NVIDIA driver and its library, as after an upgrade;"
        " reload the driver or reboot"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "the server's user has no permission to use the NVIDIA driver; check /dev/nvidia*"
    ),
}
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def main(first_index: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        _report(failure=_START_FAILURES.get(error.value, f"NVML failed ({error}); run nvidia-smi"))
        return
    _report(count=count, driver=driver)
    for index in range(first_index, count):
        try:
            devices = _devices(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            devices = [_failed(error)]
        _report(devices=devices)


def _devices(handle: Any) -> list[dict[str, Any]]:
    identity = _identity(handle)
    _report(identity=identity)
    mode = _if_offered(pynvml.nvmlDeviceGetComputeMode, handle)
    mig = _if_offered(pynvml.nvmlDeviceGetMigMode, handle)
    if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        devices = _instances(handle, identity["uuid"])
        if not devices:
            return [_unusable("MIG mode is on but it has no instance; create one or turn MIG off")]
    else:
        devices = [{**_memory(handle), "utilization": _utilization(handle)}]
    capability = _if_offered(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    of_card = {"capability": (capability or [_NEWEST])[0], **nvml_health.read(handle)}
    devices = [{**each, **of_card} for each in devices]
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        state = _unusable("its compute mode is prohibited; change it with nvidia-smi -c DEFAULT")
    elif mode in (None, pynvml.NVML_COMPUTEMODE_DEFAULT):
        state = {}
    else:
        state = {"exclusive": True, "reason": "exclusive compute mode: it is never shared"}
    return [{**device, **state} if device.get("usable", True) else device for device in devices]


def _instances(parent: Any, parent_uuid: str) -> list[dict[str, Any]]:
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
            instance = {**_identity(handle), **_memory(handle)}
        except pynvml.NVMLError as error:
            # An empty slot, or an instance that belongs to another container.
            if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                continue
            raise
        reason = f"MIG instance {slot} of {parent_uuid}"
        instances.append({**instance, "card_uuid": parent_uuid, "reason": reason})
    return instances


def _identity(handle: Any) -> dict[str, Any]:
    return {"uuid": pynvml.nvmlDeviceGetUUID(handle), "name": pynvml.nvmlDeviceGetName(handle)}


def _utilization(handle: Any) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        # On WSL2 this fails on a healthy GPU.
        return None


def _host_memory() -> dict[str, Any]:
    """The memory of a GPU that shares the host's. Half of it is left to the database."""
    with open("/proc/meminfo") as lines:
        host = {words[0]: int(words[1]) // 1024 for words in map(str.split, lines)}
    half = host["MemTotal:"] // 2
    return {
        "memory_mb": 2 * half,
        "memory_used_mb": max(0, half - host["MemAvailable:"]),
        "reserved_mb": half,
        "shares_memory": True,
        "reason": "it shares the host's memory, of which jobs may take half",
    }


def _memory(handle: Any) -> dict[str, Any]:
    # Only version 2 of this call separates the driver's reserved memory from what programs use.
    # Older drivers have only version 1.
    memory = _if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if memory is None and "GB10" in pynvml.nvmlDeviceGetName(handle).split():
        return _host_memory()
    if memory is None:
        return _unusable("the driver does not report its memory, so a worker cannot be capped")
    reserved = getattr(memory, "reserved", 0)
    return {
        "memory_mb": memory.total // _MB,
        "memory_used_mb": max(0, memory.total - memory.free - reserved) // _MB,
        "reserved_mb": reserved // _MB,
    }


def _if_offered(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _failed(error: Any) -> dict[str, Any]:
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return _unusable(
            "the server's user has no permission to use it; "
            "check /dev/nvidia* and the device cgroup"
        )
    # After any other error than these, the card counts as faulty only until it answers again.
    fault = nvml_health.FAULTS.get(error.value, "")
    reason = fault or f"lost: NVML cannot read it ({error}); check it with nvidia-smi"
    return {**_unusable(reason), "state": _FAULTY, "fault": fault}


def _unusable(reason: str) -> dict[str, Any]:
    return {"usable": False, "reason": reason}


def _report(**message: Any) -> None:
    try:
        # The leading newline ends any unfinished line that the library has printed.
        print("\n" + json.dumps(message), flush=True)
    except BrokenPipeError:
        os._exit(0)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    # The status is 0, because a postmaster that is process 1 restarts when an orphan fails.
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
