"""doctor()'s checks of one host. The framework is tried in real workers."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

import madgpu
from madgpu.errors import MadgpuError
from madgpu.host import workers
from madgpu.host.installation import Installation
from madgpu.host.leases import Lease, Leases
from madgpu.host.ledger import run_directory
from madgpu.model import packages
from madgpu.placement import shares
from madgpu.placement.cluster import Gpu, Host
from madgpu.protocol import Launch
from madgpu.protocol.replies import Tested


@dataclass(frozen=True)
class Check:
    check_name: str
    # None: it could not be checked now.
    ok: bool | None
    detail: str
    hint: str | None = None


def _failed(name: str, message: str) -> Check:
    """An error's message ends with its remedy."""
    cause, _, remedy = message.rpartition("; ")
    return Check(name, False, cause or remedy, remedy if cause else None)


async def examine(
    installation: Installation,
    host: Host | None,
    backend: str,
    needed: Mapping[str, str],
    try_worker: Callable[[Launch, Lease | None], Awaitable[Tested]],
    pause: Callable[[], Awaitable[None]],
    **holder: object,
) -> list[Check]:
    """`host` is None for a coordinator that has no segments, whose GPUs no job uses.

    `needed` has, by package, a model that needs it.
    """

    rehearsed: list[str | None] = []

    async def problem_of(launch: Launch, lease: Lease | None) -> str | None:
        try:
            return (await try_worker(launch, lease)).problem
        except MadgpuError as error:
            return str(error)

    async def try_gpu(gpu: Gpu) -> Check:
        name = f"gpu {gpu.index}"
        obstacle = shares.obstacle(gpu, 1.0)
        if obstacle:
            # A card that is left out, or that other programs fill, is not at fault.
            busy = not shares.obstacle(replace(gpu, outside_mb=0), 1.0)
            excluded = gpu.reason.startswith("left out")
            return Check(name, None if busy or excluded else False, obstacle, "no job will use it")
        launch = Launch(
            backend,
            gpu_uuid=gpu.uuid,
            simulated=gpu.simulated,
            memory_mb=gpu.memory_mb,
            memory_limit_mb=shares.memory_limit(gpu, 1.0, 0.0) or 0,
            cache_dir=installation.cache_dir,
        )
        if gpu.simulated:
            # They are all the one CPU.
            if not rehearsed:
                rehearsed.append(await problem_of(launch, None))
            problem, hint = rehearsed[0], "for tests and rehearsals only"
            passed = Check(name, True, f"{gpu.uuid} is {gpu.reason}", hint)
        else:
            # Ahead of the lease, so that the GPU is not held during the import.
            with contextlib.suppress(MadgpuError):
                (await workers.fork_server(installation, backend, True).reach(pause)).close()
            lease = Leases(run_directory(installation)).take_of(gpu, 1.0, 0, **holder)
            if lease is None:
                return Check(name, None, f"a job holds {gpu.uuid}", "check again when it is free")
            with contextlib.closing(lease):
                problem = await problem_of(launch, lease)
            ran = "and runs a matrix product, a convolution and a compiled step"
            passed = Check(name, True, f"{backend} opens {gpu.name} ({gpu.uuid}), {ran}")
        return _failed(name, f"{gpu.uuid}: {problem}") if problem else passed

    python = "{}.{}.{}".format(*sys.version_info)
    checks = [Check("version", True, f"madgpu {madgpu.__version__}, server's Python {python}")]
    for name, launch in (("interpreter", Launch(None)), ("framework", Launch(backend))):
        try:
            tested = await try_worker(launch, None)
        except MadgpuError as error:
            checks.append(_failed(name, str(error)))
            continue
        checks.append(Check(name, True, tested.versions))
        if tested.problem:
            checks.append(_failed("cuda libraries", tested.problem))
        checks += [_package(*each) for each in tested.packages.items()]
    checks += [
        _failed(f"package {name}", f"model {model} needs it, but {packages.lacking(name)}")
        for name, model in sorted(needed.items())
        if name not in installation.packages
    ]
    cache = installation.cache_dir
    if os.access(cache, os.W_OK | os.X_OK):
        checks.append(Check("cache", True, f"rows beyond cache_mb go to {cache}"))
    else:
        checks.append(
            _failed("cache", f"cannot write to {cache}; install with another --cache-dir")
        )
    if host is not None:
        checks.append(_driver(host))
        checks += [await try_gpu(gpu) for gpu in host.gpus]
    return checks


def _package(name: str, problem: str | None) -> Check:
    passed = Check(f"package {name}", True, "allowed, and the workers import it")
    return _failed(passed.check_name, problem) if problem else passed


def _driver(host: Host) -> Check:
    if host.gpus:
        return Check("driver", True, f"NVIDIA driver {host.driver}" if host.driver else "simulated")
    # A host without a driver is a CPU host, which is no fault. A driver that fails is one.
    fine = host.reason.startswith(("no NVIDIA driver", 'its "simulated_gpus"'))
    return Check("driver", fine, host.reason, "this host's segments use the CPU")
