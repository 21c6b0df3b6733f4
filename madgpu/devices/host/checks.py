"""The checks that doctor() makes on one host. They try the framework in real workers."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from madgpu.common.errors import MadgpuError, package_not_allowed
from madgpu.common.version import VERSION
from madgpu.devices.host import workers
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.leases import Lease, Leases
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.cluster import FAULTY, Gpu, Host
from madgpu.protocol import Launch, Program
from madgpu.protocol.replies import Tested


@dataclass(frozen=True)
class Check:
    check_name: str
    # This is None if the check cannot be made now.
    ok: bool | None
    detail: str
    hint: str | None = None


def _failed(name: str, message: str) -> Check:
    """Splits an error message into the cause and the remedy, which follows its last semicolon."""
    cause, _, remedy = message.rpartition("; ")
    return Check(name, False, cause or remedy, remedy if cause else None)


async def examine(
    installation: Installation,
    host: Host | None,
    program: Program,
    needed: Mapping[str, str],
    try_worker: Callable[[Launch, Lease | None], Awaitable[Tested]],
    pause: Callable[[], Awaitable[None]],
    **holder: object,
) -> list[Check]:
    """Runs all the checks.

    `host` is None on a coordinator whose host has no segments, because no job uses its GPUs.
    `needed` maps each package that stored models need to the name of one such model.
    """

    rehearsed: list[str | None] = []

    async def test(launch: Launch, lease: Lease | None) -> Tested:
        try:
            return await try_worker(launch, lease)
        except MadgpuError as error:
            return Tested("", str(error))

    async def try_gpu(gpu: Gpu) -> Check:
        name = f"gpu {gpu.index}"
        obstacle = gpu_memory.obstacle(gpu, 1.0)
        if gpu.taken_out_at is not None:
            hint = "no new job will use it until a superuser calls madgpu.undrain"
            return Check(name, False if gpu.state == FAULTY else None, obstacle, hint)
        if obstacle:
            # A card is not faulty just because a setting excludes it or other programs fill it.
            busy = not gpu_memory.obstacle(replace(gpu, outside_mb=0), 1.0)
            excluded = gpu.reason.startswith("left out")
            return Check(name, None if busy or excluded else False, obstacle, "no job will use it")
        launch = Launch(
            *program,
            gpu_uuid=gpu.uuid,
            simulated=gpu.simulated,
            memory_mb=gpu.memory_mb,
            memory_limit_mb=gpu_memory.memory_limit(gpu, 1.0, 0.0) or 0,
            cache_dir=installation.cache_dir,
        )
        if gpu.simulated:
            # All simulated GPUs run on the same CPU, so one test covers them all.
            if not rehearsed:
                rehearsed.append((await test(launch, None)).problem)
            problem, hint = rehearsed[0], "for tests and rehearsals only"
            passed = Check(name, True, f"{gpu.uuid} is {gpu.reason}", hint)
        else:
            # Start the fork server before taking the lease, so that the GPU is not held while the
            # framework is imported.
            with contextlib.suppress(MadgpuError):
                (await workers.fork_server(installation, program, True).reach(pause)).close()
            lease = Leases.of(installation).take_of(gpu, 1.0, 0, **holder)
            if lease is None:
                return Check(name, None, f"a job holds {gpu.uuid}", "check again when it is free")
            with contextlib.closing(lease):
                tested = await test(launch, lease)
            opens = f"{program.backend or program.workload} opens {gpu.name} ({gpu.uuid})"
            problem, passed = tested.problem, Check(name, True, f"{opens}, and {tested.computed}")
        return _failed(name, f"{gpu.uuid}: {problem}") if problem else passed

    python = "{}.{}.{}".format(*sys.version_info)
    checks = [Check("version", True, f"madgpu {VERSION}, server's Python {python}")]
    for name, launch in (("interpreter", Launch()), ("framework", Launch(*program))):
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
        _failed(f"package {name}", f"model {model} needs it, but {package_not_allowed(name)}")
        for name, model in sorted(needed.items())
        if name not in installation.packages
    ]
    cache = installation.cache_dir
    if os.access(cache, os.W_OK | os.X_OK):
        checks.append(Check("cache", True, f"rows that exceed cache_mb go to {cache}"))
    else:
        checks.append(
            _failed("cache", f"cannot write to {cache}; install with another --cache-dir")
        )
    if host is not None:
        checks.append(_driver(host))
        checks += [_with_throttling(await try_gpu(gpu), gpu) for gpu in host.gpus]
    return checks


def _with_throttling(check: Check, gpu: Gpu) -> Check:
    if not gpu.throttling:
        return check
    detail = f"{check.detail}; it is throttled ({gpu.throttling})"
    return replace(check, detail=detail, hint=check.hint or "check its cooling and its power limit")


def _package(name: str, problem: str | None) -> Check:
    passed = Check(f"package {name}", True, "it is allowed, and workers can import it")
    return _failed(passed.check_name, problem) if problem else passed


def _driver(host: Host) -> Check:
    if host.gpus:
        return Check("driver", True, f"NVIDIA driver {host.driver}" if host.driver else "simulated")
    # A host without a driver simply uses its CPU. Only a driver that fails is a fault.
    fine = host.reason.startswith(("no NVIDIA driver", 'its "simulated_gpus"'))
    return Check("driver", fine, host.reason, "this host's segments use the CPU")
